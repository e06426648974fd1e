// What the matrix products share, whatever the number format: the division into tiles, and the epilogue.
#pragma once

#include "npu/kernels/ops.h"
#include "npu/kernels/simd.h"
#include "npu/kernels/team.h"

namespace treadle {

constexpr int kPanelVectors = kPanel / kLanes;

// With a panel's two vectors for each, six rows fill 12 of AVX2's 16 registers.
constexpr int kTileRows = 6;

// Where the pack kernels put a source row.
inline int64_t PackedRow(int64_t row, int64_t first_row, bool interleave) {
  return first_row + (interleave ? row / kLanes * kPanel + row % kLanes : row);
}

// Weights that a tile asks for as it works, because a later tile will need them.
struct Lookahead {
  const char* next;
  int lines;  // For each panel, in each stretch of kGroup inputs.

  TREADLE_INLINE void FetchGroup(int group_bytes) {
    for (int line = 0; line < lines; ++line) __builtin_prefetch(next + line * kCacheLine, 0, 2);
    next += std::min(lines * kCacheLine, group_bytes);
  }
};

// A tile that is bound by memory fetches a line for each line that it uses, this many bytes on: a kilobyte ahead in
// the same panel or, near its end, in the panel that takes its place in the next block.
template <typename Weights>
TREADLE_INLINE int64_t FetchDistance(int64_t group, int64_t groups, int64_t panel_bytes) {
  constexpr int64_t kBytes = sizeof(Weights), kGroupsAhead = CeilDiv(16 * kCacheLine, kBytes);
  return kGroupsAhead * kBytes + (group + kGroupsAhead < groups ? 0 : kBlockPanels * panel_bytes - groups * kBytes);
}

TREADLE_INLINE void Fetch(const void* near, int64_t distance) {
  __builtin_prefetch(static_cast<const char*>(near) + distance);
}

// For weights that a step reads once. They then push nothing else out of the second-level cache.
TREADLE_INLINE void FetchOnce(const void* near, int64_t distance) {
  __builtin_prefetch(static_cast<const char*>(near) + distance, 0, 0);
}

struct LinearOutput {
  const float* bias;
  float scale;
  Epilogue epilogue;
  float* out;
  int64_t width, stride;

  TREADLE_INLINE void Write(int64_t row, int64_t panel, F8 low, F8 high) const {
    if (bias) {
      low += Load(bias + panel * kPanel);
      high += Load(bias + panel * kPanel + kLanes);
    }
    low *= scale;
    high *= scale;
    const bool gated = epilogue == Epilogue::kSiluGated || epilogue == Epilogue::kGeluGated;
    const int64_t column = panel * (gated ? kLanes : kPanel), left = width - column;
    float* to = out + row * stride + column;
    if (gated) {
      // GELU's tanh form is also x * sigmoid(something).
      const F8 exponent = epilogue == Epilogue::kSiluGated ? low : low * (1.5957691f + 0.0713548f * low * low);
      return Store(to, low / (1.f + Exp(-exponent)) * high, left);
    }
    if (epilogue == Epilogue::kAdd) {
      low += Load(to, left);
      high += Load(to + kLanes, left - kLanes);
    }
    Store(to, low, left);
    Store(to + kLanes, high, left - kLanes);
  }
};

// Multiplies rows [begin, end) by the block of panels that starts at `first_panel`.
//
// Format::Tile<rows, panels> adds up each output in the order of its inputs, so the tile's shape never shows in the
// bits.
template <typename Format>
void MultiplyBlock(const Format& format, int64_t begin, int64_t end, int64_t first_panel, const LinearOutput& output) {
  const auto run_tile = [&](auto rows, auto panels, int64_t row, int64_t panel, Lookahead lookahead) {
    F8 sums[rows][panels * kPanelVectors];
    format.template Tile<rows, panels>(row, panel, lookahead, sums);
    for (int r = 0; r < rows; ++r) {
      for (int p = 0; p < panels; ++p) output.Write(row + r, panel + p, sums[r][2 * p], sums[r][2 * p + 1]);
    }
  };
  const int64_t count = end - begin;
  if (count <= kTileRows / kBlockPanels) {
    // Bound by memory: walk the panels side by side, and fetch just ahead in each.
    return WithConstant<kTileRows / kBlockPanels>(count, [&](auto rows) {
      run_tile(rows, std::integral_constant<int, kBlockPanels>{}, begin, first_panel, Lookahead{});
    });
  }
  // Tiles of near-equal size, each of which fetches its share of the next panel.
  const int tiles = CeilDiv(count, kTileRows), lines = CeilDiv(Format::kGroupLines, tiles);
  const int small = count / tiles, larger_tiles = count % tiles;
  for (int64_t panel = first_panel; panel < first_panel + kBlockPanels; ++panel) {
    int64_t row = begin;
    for (int tile = 0; tile < tiles; ++tile) {
      const int64_t fetched = tile * lines * format.groups * kCacheLine;
      const Lookahead lookahead = {format.Panel(panel + 1) + fetched, tile * lines < Format::kGroupLines ? lines : 0};
      const int size = small + (tile < larger_tiles);
      WithConstant<kTileRows>(
          size, [&](auto rows) { run_tile(rows, std::integral_constant<int, 1>{}, row, panel, lookahead); });
      row += size;
    }
  }
}

// The body of the linear kernels. `format` is set to the first matrix.
template <typename Format, typename Args>
void Multiply(const Format& format, const Args& args, Team& team) {
  const LinearOutput output = {args.bias, args.scale, args.epilogue, args.out, args.width, args.width};
  const int64_t rows = *args.rows, blocks = args.panels / kBlockPanels;
  if (args.bands) {
    return team.ForEach(args.bands[0] * blocks, [&](int64_t task) {
      const int32_t* band = args.bands + 3 * (1 + task / blocks);
      Format expert = format;
      expert.weight = reinterpret_cast<decltype(format.weight)>(format.Panel(band[0] * args.panels));
      LinearOutput own = output;
      if (own.bias) own.bias += band[0] * args.panels * kPanel;
      MultiplyBlock(expert, band[1], band[2], task % blocks * kBlockPanels, own);
    });
  }
  // A band of inputs stays in the second-level cache while the weights stream past it.
  constexpr int64_t kBandBytes = 192 << 10;
  const int64_t band_tiles = std::clamp<int64_t>(kBandBytes / (format.RowBytes() * kTileRows), 4, 24);
  const int64_t tiles = CeilDiv(rows, kTileRows), bands = CeilDiv(tiles, band_tiles);
  team.ForEach(bands * blocks, [&](int64_t task) {
    const int64_t band = task / blocks;
    const int64_t begin = tiles * band / bands * kTileRows, end = tiles * (band + 1) / bands * kTileRows;
    MultiplyBlock(format, begin, std::min(end, rows), task % blocks * kBlockPanels, output);
  });
}

}  // namespace treadle
