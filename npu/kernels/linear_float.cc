// Products with unquantised weights, which are widened to float32 as they are read.
#include "npu/kernels/float_tile.h"

namespace treadle {
namespace {

template <typename T>
struct FloatFormat {
  static constexpr int kGroupLines = kGroup * kPanel * sizeof(T) / kCacheLine;

  const float* x;
  const T* weight;
  int64_t stride, depth, groups = CeilDiv(depth, kGroup);

  int64_t RowBytes() const { return depth * sizeof(float); }
  const char* Panel(int64_t panel) const { return reinterpret_cast<const char*>(weight + panel * depth * kPanel); }

  template <int kRows, int kPanels>
  __attribute__((noinline)) void Tile(int64_t row, int64_t panel, Lookahead ahead,
                                      F8 (&out)[kRows][kPanels * kPanelVectors]) const {
    constexpr int kStretch = kGroup / 4;  // Prefetch in bursts that the cache can have in flight.
    const int lines = CeilDiv(ahead.lines, 4);
    const float* rows[kRows];
    for (int r = 0; r < kRows; ++r) rows[r] = x + (row + r) * stride;
    F8 sums[kRows][kPanels * kPanelVectors] = {};
    for (int64_t k = 0; k < depth; k += kStretch) {
      for (int line = 0; kPanels == 1 && line < lines; ++line, ahead.next += kCacheLine) {
        __builtin_prefetch(ahead.next, 0, 2);
      }
      const int64_t distance =
          FetchDistance<T[kStretch][kPanel]>(k / kStretch, depth / kStretch, depth * kPanel * sizeof(T));
      const T *panels[kPanels], *later[kPanels];
      for (int p = 0; p < kPanels; ++p) {
        panels[p] = weight + ((panel + p) * depth + k) * kPanel;
        later[p] = panels[p] + distance / sizeof(T);
      }
      Accumulate<kRows, kPanels>(rows, k, panels, later, std::min<int64_t>(kStretch, depth - k), sums);
    }
    Copy(sums, out);
  }
};

}  // namespace

void PackFloat(const PackFloatArgs& args, Team& team) {
  args.source.Visit([&](auto* source) {
    const auto out = static_cast<decltype(source)>(args.out.data);
    team.ForEach(CeilDiv(args.count, kPanel), [&](int64_t task) {
      for (int64_t row = task * kPanel; row < std::min(args.count, (task + 1) * kPanel); ++row) {
        const int64_t packed = PackedRow(row, args.first_row, args.interleave);
        auto* to = out + packed / kPanel * args.width * kPanel + packed % kPanel;
        for (int64_t k = 0; k < args.width; ++k) to[k * kPanel] = source[row * args.width + k];
      }
    });
  });
}

void LinearFloat(const LinearFloatArgs& args, Team& team) {
  args.weight.Visit([&](auto* weight) {
    using Format = FloatFormat<std::remove_pointer_t<decltype(weight)>>;
    Multiply(Format{args.x, weight, args.depth, args.depth}, args, team);
  });
}

void LinearHeads(const LinearHeadsArgs& args, Team& team) {
  const int64_t rows = *args.rows, blocks = args.panels / kBlockPanels;
  if (rows == 0) return;
  args.weight.Visit([&](auto* weight) {
    using Format = FloatFormat<std::remove_pointer_t<decltype(weight)>>;
    team.ForEach(args.heads * blocks, [&](int64_t task) {
      const int64_t head = task / blocks;
      const Format format = {args.x + head * args.head_dim, weight + head * args.panels * args.depth * kPanel,
                             args.heads * args.head_dim, args.depth};
      const LinearOutput output = {
          nullptr, 1, Epilogue::kStore, args.out + head * args.width, args.width, args.heads * args.width};
      MultiplyBlock(format, 0, rows, task % blocks * kBlockPanels, output);
    });
  });
}

}  // namespace treadle
