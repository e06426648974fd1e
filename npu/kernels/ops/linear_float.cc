// Products with unquantised weights, which are widened to float32 as they are read.
#include "npu/kernels/ops/linear.h"

namespace treadle {
namespace {

template <typename T>
struct FloatProduct {
  static constexpr int kStep = 16;  // Inputs between two bursts of prefetches.
  // One panel would be one chain of additions, which is slower than memory.
  static constexpr int kStreamPanels = kBlockPanels, kLoneRowPanels = kBlockPanels;

  const float* x;
  int64_t stride, depth;

  const float* Row(int64_t row) const { return x + row * stride; }
  int64_t RowBytes() const { return depth * sizeof(float); }
  int64_t PanelBytes() const { return depth * kPanel * sizeof(T); }
  int64_t Steps() const { return CeilDiv(depth, kStep); }

  void MultiplyMany(const Block& block, const LinearOutput& output) const { MultiplyTiles(*this, block, output); }

  template <bool kStreams, int kRows, int kPanels>
  __attribute__((noinline)) void Tile(const float* const (&rows)[kRows], const char* weights, Lookahead& ahead,
                                      Vec (&out)[kRows][kPanels * kPanelVectors]) const {
    Vec sums[kRows][kPanels * kPanelVectors];
    Clear(sums);
    for (int64_t k = 0; k < depth; k += kStep) {
      if (!kStreams) ahead.Step();
      const int64_t distance = FetchDistance<T[kStep][kPanel], kPanels>(k / kStep, depth / kStep, PanelBytes());
      const T *panels[kPanels], *later[kPanels];
      for (int p = 0; p < kPanels; ++p) {
        panels[p] = reinterpret_cast<const T*>(weights) + (p * depth + k) * kPanel;
        later[p] = panels[p] + distance / sizeof(T);
      }
      Accumulate<kStreams>(rows, k, std::min(k + kStep, depth), panels, later, sums);
    }
    TREADLE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      TREADLE_UNROLL
      for (int v = 0; v < kPanels * kPanelVectors; ++v) out[r][v] = sums[r][v];
    }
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
    using Product = FloatProduct<std::remove_pointer_t<decltype(weight)>>;
    Multiply(Product{args.x, args.depth, args.depth}, weight, args, team);
  });
}

void LinearHeads(const LinearHeadsArgs& args, Team& team) {
  const int64_t rows = *args.rows, blocks = args.panels / kBlockPanels;
  if (rows == 0) return;
  args.weight.Visit([&](auto* weight) {
    using Product = FloatProduct<std::remove_pointer_t<decltype(weight)>>;
    team.ForEach(args.heads * blocks, [&](int64_t task) {
      const int64_t head = task / blocks, panel = task % blocks * kBlockPanels;
      const Product product = {args.x + head * args.head_dim, args.heads * args.head_dim, args.depth};
      const char* panels = reinterpret_cast<const char*>(weight) + (head * args.panels + panel) * product.PanelBytes();
      const LinearOutput output = {
          nullptr, 1, Epilogue::kStore, args.out + head * args.width, args.width, args.heads * args.width};
      MultiplyBlock(product, {0, rows, panel, nullptr, panels}, output);
    });
  });
}

}  // namespace treadle
