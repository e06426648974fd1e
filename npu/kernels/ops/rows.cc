// Kernels that work a row at a time.
#include "npu/kernels/ops.h"
#include "npu/kernels/ops/norm.h"
#include "npu/kernels/threads/team.h"

namespace treadle {

void GatherRows(const GatherRowsArgs& args, Team& team) {
  const int64_t width = args.width;
  args.table.Visit([&](const auto* table) {
    team.ForRows(*args.rows, [&](int64_t row) {
      const auto* from = table + args.indices[row] * width;
      for (int64_t i = 0; i < width; i += kLanes) {
        Store(args.out + row * width + i, Load(from + i, width - i) * args.scale, width - i);
      }
    });
  });
}

void Pool(const PoolArgs& args, Team& team) {
  team.ForEach(*args.sequences, [&](int64_t sequence) {
    const int64_t width = args.width, first = args.bounds[sequence];
    const int64_t count = args.mode == PoolingMode::kCls ? 1 : args.bounds[sequence + 1] - first;
    const bool is_max = args.mode == PoolingMode::kMax;
    for (int64_t i = 0; i < width; i += kLanes) {
      Vec pooled = Load(args.x + first * width + i, width - i);
      for (int64_t row = first + 1; row < first + count; ++row) {
        const Vec x = Load(args.x + row * width + i, width - i);
        pooled = is_max ? Max(pooled, x) : pooled + x;
      }
      Store(args.out + sequence * width + i, is_max ? pooled : pooled / Splat(count), width - i);
    }
  });
}

void RmsNorm(const RmsNormArgs& args, Team& team) {
  team.ForRows(*args.rows, [&](int64_t row) {
    NormRow(args.x + row * args.width, args.weight, args.eps, args.width, args.add, args.out + row * args.width);
  });
}

void LayerNorm(const LayerNormArgs& args, Team& team) {
  team.ForRows(*args.rows, [&](int64_t row) {
    const int64_t width = args.width;
    const float* x = args.x + row * width;
    float* out = args.out + row * width;
    Vec sums = {};
    for (int64_t i = 0; i < width; i += kLanes) sums += Load(x + i, width - i);
    const float mean = SumOfLanes(sums) / width;
    for (int64_t i = 0; i < width; i += kLanes) Store(out + i, Load(x + i, width - i) - mean, width - i);
    NormRow(out, args.weight, args.eps, width, false, out);
    for (int64_t i = 0; i < width; i += kLanes) {
      Store(out + i, Load(out + i, width - i) + Load(args.bias + i, width - i), width - i);
    }
  });
}

void NormGroups(const NormGroupsArgs& args, Team& team) {
  team.ForRows(*args.rows, [&](int64_t row) {
    for (int64_t first = 0; first < args.groups * args.size; first += args.size) {
      float* x = args.x + row * args.width + args.start + first;
      NormRow(x, args.weight + first, args.eps, args.size, false, x);
    }
  });
}

void Gate(const GateArgs& args, Team& team) {
  team.ForRows(*args.rows, [&](int64_t row) {
    for (int64_t head = row * args.heads; head < (row + 1) * args.heads; ++head) {
      const int64_t dim = args.dim;
      const float *x = args.x + head * dim, *gates = args.gates + head * dim;
      float* out = args.out + head * dim;
      if (args.norm) NormRow(x, args.norm, args.eps, dim, false, out);
      for (int64_t i = 0; i < dim; i += kLanes) {
        const Vec gate = Load(gates + i, dim - i), factor = args.silu ? gate * Sigmoid(gate) : Sigmoid(gate);
        Store(out + i, Load((args.norm ? out : x) + i, dim - i) * factor, dim - i);
      }
    }
  });
}

void SoftCap(const SoftCapArgs& args, Team& team) {
  team.ForRows(*args.rows, [&](int64_t row) {
    float* x = args.x + row * args.width;
    for (int64_t i = 0; i < args.width; i += kLanes) {
      Store(x + i, Capped(Load(x + i, args.width - i), args.cap), args.width - i);
    }
  });
}

}  // namespace treadle
