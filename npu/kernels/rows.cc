// Kernels that work a row at a time.
#include "npu/kernels/norm.h"
#include "npu/kernels/ops.h"
#include "npu/kernels/team.h"

namespace treadle {

void GatherRows(const GatherRowsArgs& args, Team& team) {
  const int64_t width = args.width;
  args.table.Visit([&](const auto* table) {
    team.ForEach(*args.rows, [&](int64_t row) {
      const auto* from = table + args.indices[row] * width;
      for (int64_t i = 0; i < width; i += kLanes) {
        Store(args.out + row * width + i, Load(from + i, width - i) * args.scale, width - i);
      }
    });
  });
}

void GatherBytes(const GatherBytesArgs& args, Team& team) {
  team.ForEach(*args.rows, [&](int64_t row) {
    std::memcpy(args.out + row * args.width, args.table + args.indices[row] * args.width, args.width);
  });
}

void RmsNorm(const RmsNormArgs& args, Team& team) {
  team.ForEach(*args.rows, [&](int64_t row) {
    NormRow(args.x + row * args.width, args.weight, args.eps, args.width, args.add, args.out + row * args.width);
  });
}

}  // namespace treadle
