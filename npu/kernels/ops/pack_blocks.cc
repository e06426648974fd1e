// Other programs' weights into panels, and the rows of an embedding back out of them.
#include "npu/kernels/formats/blocks.h"
#include "npu/kernels/threads/team.h"

namespace treadle {

void PackBlocks(const PackBlocksArgs& args, Team& team) {
  WithSpan(args.format, [&](auto tag) {
    using Weights = typename decltype(tag)::Type;
    team.ForEach(CeilDiv(args.count, kPanel), [&](int64_t task) {
      for (int64_t row = task * kPanel; row < std::min(args.count, (task + 1) * kPanel); ++row) {
        const int64_t packed = PackedRow(row, args.first_row, args.interleave), spans = args.spans;
        Weights* out = reinterpret_cast<Weights*>(args.out) + packed / kPanel * spans;
        const uint8_t* from = args.source + row * spans * Weights::kSourceBytes;
        for (int64_t span = 0; span < spans; ++span)
          out[span].Set(packed % kPanel, from + span * Weights::kSourceBytes);
      }
    });
  });
}

void GatherBlocks(const GatherBlocksArgs& args, Team& team) {
  WithSpan(args.format, [&](auto tag) {
    using Weights = typename decltype(tag)::Type;
    team.ForRows(*args.rows, [&](int64_t row) {
      const int index = args.indices[row], v = index % kPanel / kLanes, lane = index % kLanes;
      const Weights* spans = reinterpret_cast<const Weights*>(args.table) + index / kPanel * args.spans;
      for (int64_t column = 0; column < args.width; column += kQuad) {
        const Weights& span = spans[column / kBlock / Weights::kBlocks];
        const int block = column / kBlock % Weights::kBlocks, quad = column % kBlock / kQuad;
        const uint32_t levels = span.Quad(block, quad, v)[lane];
        float scale = span.Scale(block, quad / kRunQuads, v)[lane], min = 0;
        if constexpr (Weights::kHasMins) min = span.Min(block, v)[lane];
        for (int i = 0; i < kQuad; ++i) {
          const int level = static_cast<int>(levels >> 8 * i & 255) - Weights::kBias;
          args.out[row * args.width + column + i] = (level * scale - min) * args.scale;
        }
      }
    });
  });
}

}  // namespace treadle
