// What the matrix products share, whatever the number format: the division into tasks and tiles, and the prefetches.
//
// A `Product` has the rows and the shape of its weights. Its Tile<streams, rows, panels> adds up each output in the
// order of its inputs, so the tile's shape never shows in the bits.
#pragma once

#include "npu/kernels/ops/accumulate.h"
#include "npu/kernels/ops/epilogue.h"
#include "npu/kernels/threads/team.h"

namespace treadle {

// A tile has at least two vectors for each row, so that loading the rows does not hold the multipliers up.
constexpr int kTilePanels = kPanelVectors == 1 ? 2 : 1;

// So few rows are bound by memory. One tile takes them through a whole block, and fetches just ahead in each panel.
constexpr int kStreamingRows = kTileRows * kTilePanels / kBlockPanels;

// The next block's weights, which the tiles of this one ask for as they work.
struct Lookahead {
  const char *next, *end;
  int64_t step_bytes;

  TREADLE_INLINE void Step() {
    for (const char* stop = std::min(next + step_bytes, end); next < stop; next += kCacheLine) {
      __builtin_prefetch(next, 0, 2);
    }
  }
};

// Processors with dot products of bytes do best with long prefetches into the second-level cache, as timed on Zen 4.
// Older ones do with short ones that bypass it, as timed on Zen 3.
constexpr int kLinesAhead = kWideQuads ? 64 : 16, kFetchLocality = kWideQuads ? 2 : 0;

// A streaming tile fetches a line for each line that it uses, this many bytes on: kLinesAhead in the same panel or,
// near its end, in the panel that takes its place in the next block.
template <typename Weights>
TREADLE_INLINE int64_t FetchDistance(int64_t step, int64_t steps, int64_t panel_bytes) {
  constexpr int64_t kBytes = sizeof(Weights), kStepsAhead = CeilDiv(kLinesAhead * kCacheLine, kBytes);
  return kStepsAhead * kBytes + (step + kStepsAhead < steps ? 0 : kBlockPanels * panel_bytes - steps * kBytes);
}

// Rows [begin, end) of the output, and the block of panels that starts at `panel`.
struct Block {
  int64_t begin, end, panel;
  const int32_t* sources;  // Of each row's input, or null for the row itself.
  const char* weights;
  const char *next, *next_end;  // The weights that the thread is likely to need after these.
};

template <bool kStreams, int kRows, int kPanels, typename Product>
TREADLE_INLINE void MultiplyTile(const Product& product, const Block& block, int64_t row, int panel, Lookahead& ahead,
                                 const LinearOutput& output) {
  decltype(product.Row(0)) inputs[kRows];
  for (int r = 0; r < kRows; ++r) inputs[r] = product.Row(block.sources ? block.sources[row + r] : row + r);
  output.Fetch(row, kRows, block.panel + panel, kPanels);
  Vec sums[kRows][kPanels * kPanelVectors];
  product.template Tile<kStreams, kRows, kPanels>(inputs, block.weights + panel * product.PanelBytes(), ahead, sums);
  output.Write(row, kRows, block.panel + panel, sums);
}

// For more than kStreamingRows, in tiles of near-equal size.
template <typename Product>
void MultiplyTiles(const Product& product, const Block& block, const LinearOutput& output) {
  const int count = block.end - block.begin, tiles = CeilDiv(count, kTileRows);
  const int small = count / tiles, larger_tiles = count % tiles;
  const int64_t steps = tiles * product.Steps() * kBlockPanels / kTilePanels;
  Lookahead ahead = {block.next, block.next_end, CeilDiv(block.next_end - block.next, steps)};
  for (int panel = 0; panel < kBlockPanels; panel += kTilePanels) {
    for (int64_t tile = 0, row = block.begin; tile < tiles; ++tile) {
      const int size = small + (tile < larger_tiles);
      WithConstant<kTileRows, kTileRows / 2>(
          size, [&](auto rows) { MultiplyTile<false, rows, kTilePanels>(product, block, row, panel, ahead, output); });
      row += size;
    }
  }
}

template <typename Product>
void MultiplyBlock(const Product& product, const char* matrix, Block block, const LinearOutput& output) {
  block.weights = matrix + block.panel * product.PanelBytes();
  block.next = block.weights + kBlockPanels * product.PanelBytes();
  block.next_end = block.next + kBlockPanels * product.PanelBytes();
  if (block.end - block.begin > kStreamingRows) return product.MultiplyMany(block, output);
  Lookahead none = {};
  WithConstant<kStreamingRows>(block.end - block.begin, [&](auto rows) {
    MultiplyTile<true, rows, kBlockPanels>(product, block, block.begin, 0, none, output);
  });
}

// The inputs are not ready yet, but the weights are. A thread that has to wait spends the time on fetching them.
inline void FetchWhileWaiting(const Team& team, const char* weights) {
  constexpr int64_t kMostBytes = 256 << 10;
  for (Lookahead ahead = {weights, weights + kMostBytes, 8 * kCacheLine};
       ahead.next < ahead.end && !team.IsUpToDate();) {
    ahead.Step();
  }
}

// The body of the linear kernels.
template <typename Product, typename Args>
void Multiply(const Product& product, const void* weight, const Args& args, Team& team) {
  const LinearOutput output = {args.bias, args.scale, args.epilogue, args.out, args.width, args.width};
  const char* matrices = static_cast<const char*>(weight);
  const int64_t rows = *args.rows, blocks = args.panels / kBlockPanels;
  const auto block = [&](int64_t task, int64_t begin, int64_t end) {
    return Block{begin, end, task % blocks * kBlockPanels, args.sources, nullptr, nullptr, nullptr};
  };
  if (args.bands) {
    return team.ForEach(args.bands[0] * blocks, [&](int64_t task) {
      const int32_t* band = args.bands + 3 * (1 + task / blocks);
      LinearOutput own = output;
      if (own.bias) own.bias += band[0] * args.panels * kPanel;
      MultiplyBlock(product, matrices + band[0] * args.panels * product.PanelBytes(), block(task, band[1], band[2]),
                    own);
    });
  }
  // A band of inputs stays in the second-level cache while the weights stream past it.
  constexpr int64_t kBandBytes = 192 << 10;
  const int64_t band_tiles = std::clamp<int64_t>(kBandBytes / (product.RowBytes() * kTileRows), 4, 24);
  const int64_t tiles = CeilDiv(rows, kTileRows), bands = CeilDiv(tiles, band_tiles), tasks = bands * blocks;
  if (tasks > 1)
    FetchWhileWaiting(team, matrices + team.FirstTask(tasks) % blocks * kBlockPanels * product.PanelBytes());
  team.ForEach(tasks, [&](int64_t task) {
    const int64_t band = task / blocks;
    const int64_t begin = tiles * band / bands * kTileRows, end = tiles * (band + 1) / bands * kTileRows;
    MultiplyBlock(product, matrices, block(task, begin, std::min(end, rows)), output);
  });
}

}  // namespace treadle
