// LoRA's two thin products. Each row has its own adapter, numbered from 1, or none.
#include "npu/kernels/ops/linear.h"

namespace treadle {
namespace {

// Calls body(row, part) for each row and each of `parts`. A task's rows find its weights in the cache.
// `weights(row, part)` says where those begin.
template <typename Weights, typename Body>
void ForParts(Team& team, int64_t rows, int64_t parts, Weights weights, Body body) {
  constexpr int64_t kRows = 16;
  if (rows) FetchWhileWaiting(team, reinterpret_cast<const char*>(weights(0, team.FirstTask(parts))));
  team.ForEach(CeilDiv(rows, kRows) * parts, [&](int64_t task) {
    const int64_t first = task / parts * kRows;
    for (int64_t row = first; row < std::min(rows, first + kRows); ++row) body(row, task % parts);
  });
}

template <typename T>
void Shrink(const float* x, const T* weights, int64_t depth, float* out) {
  Vec sums[kRankStep] = {};
  for (int64_t i = 0; i < depth; i += kLanes) {
    const Vec values = Load(x + i, depth - i);
    __builtin_prefetch(weights + kRankStep * (depth + i));  // The next part's.
    TREADLE_UNROLL
    for (int k = 0; k < kRankStep; ++k) sums[k] = MulAdd(values, Load(weights + k * depth + i, depth - i), sums[k]);
  }
  TREADLE_UNROLL
  for (int k = 0; k < kRankStep; ++k) out[k] = SumOfLanes(sums[k]);
}

// A panel's outputs may belong to several layers, each of which has its own stretch of `shrunk`.
template <typename T>
void Expand(const LoraExpandArgs& args, const float* shrunk, const T* weights, int64_t panel, Vec* out) {
  const float* layers = args.layers + panel * kPanel;
  const int64_t size = args.rank * kPanel;
  for (int64_t i = 0; i < size; i += kCacheLine / sizeof(T)) __builtin_prefetch(weights + 4 * size + i);
  __builtin_prefetch(layers + 4 * kPanel);
  for (int layer = args.bounds[2 * panel]; layer <= args.bounds[2 * panel + 1]; ++layer) {
    const float* x = shrunk + layer * args.rank;
    for (int v = 0; v < kPanelVectors; ++v) {
      const Vec distances = Abs(Load(layers + v * kLanes) - Splat(layer));
      if (!AnyReaches(Vec{}, distances)) continue;
      Vec sums[kRankStep] = {};
      for (int64_t first = 0; first < args.rank; first += kRankStep) {
        TREADLE_UNROLL
        for (int k = 0; k < kRankStep; ++k) {
          sums[k] = MulAdd(Splat(x[first + k]), Load(weights + (first + k) * kPanel + v * kLanes), sums[k]);
        }
      }
      TREADLE_UNROLL
      for (int k = 1; k < kRankStep; ++k) sums[0] += sums[k];
      out[v] = distances == 0 ? out[v] + sums[0] : out[v];
    }
  }
}

}  // namespace

void LoraShrink(const LoraShrinkArgs& args, Team& team) {
  args.weight.Visit([&](const auto* weight) {
    const auto weights = [&](int64_t row, int64_t part) {
      return weight + (std::max(args.adapters[row] - 1, 0) * args.ranks + part * kRankStep) * args.depth;
    };
    ForParts(team, *args.rows, args.ranks / kRankStep, weights, [&](int64_t row, int64_t part) {
      if (!args.adapters[row]) return;
      Shrink(args.x + row * args.depth, weights(row, part), args.depth, args.out + row * args.ranks + part * kRankStep);
    });
  });
}

void LoraExpand(const LoraExpandArgs& args, Team& team) {
  constexpr int kTaskPanels = 16, kVectors = kBlockPanels * kPanelVectors;
  const LinearOutput output = {nullptr, 1, args.epilogue, args.out, args.width, args.width};
  args.weight.Visit([&](const auto* weight) {
    const auto weights = [&](int64_t row, int64_t part) {
      return weight + (std::max(args.adapters[row] - 1, 0) * args.panels + part * kTaskPanels) * args.rank * kPanel;
    };
    ForParts(team, *args.rows, CeilDiv(args.panels, kTaskPanels), weights, [&](int64_t row, int64_t part) {
      const int64_t adapter = args.adapters[row], end = std::min(args.panels, (part + 1) * kTaskPanels);
      for (int64_t panel = part * kTaskPanels; panel < end; panel += kBlockPanels) {
        Vec sums[1][kVectors];
        std::memcpy(sums, args.base + (row * args.panels + panel) * kPanel, sizeof sums);
        for (int p = 0; adapter && p < kBlockPanels; ++p) {
          const auto* own = weights(row, part) + (panel % kTaskPanels + p) * args.rank * kPanel;
          Expand(args, args.shrunk + row * args.ranks, own, panel + p, sums[0] + p * kPanelVectors);
        }
        output.Write(row, 1, panel, sums);
      }
    });
  });
}

}  // namespace treadle
