// What the matrix products share, whatever the number format: the division into tasks and tiles, and the prefetches.
//
// A `Product` has the rows and the shape of its weights. Its Tile<streams, rows, panels> adds up each output in the
// order of its inputs, so the tile's shape never shows in the bits.
#pragma once

#include <vector>

#include "npu/kernels/ops/accumulate.h"
#include "npu/kernels/ops/epilogue.h"
#include "npu/kernels/threads/team.h"

namespace treadle {

// A tile has at least two vectors for each row, so that loading the rows does not hold the multipliers up.
constexpr int kTilePanels = kPanelVectors == 1 ? 2 : 1;

// So few rows are bound by memory. A tile takes them all through its panels, and fetches just ahead in each.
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

// Processors with dot products of bytes read fastest in one unbroken stream, fetched far ahead, as timed on Zen 5.
// Older ones do with a stream for each panel of a block, and short prefetches, as timed on Zen 3.
constexpr int kMemoryStreams = kWideQuads ? 1 : kBlockPanels, kLinesAhead = kWideQuads ? 64 : 16;

// For weights that are read once, and should not push anything else out of the caches.
TREADLE_INLINE void FetchForOneUse(const void* base, int64_t offset) {
  __builtin_prefetch(static_cast<const char*>(base) + offset, 0, 0);
}

// A streaming tile of kPanels fetches a line for each line that it uses, this many bytes on: kLinesAhead in the same
// panel or, near its end, in the panel that takes its place. It adds kReach steps if it reads so far ahead.
template <typename Step, int kPanels, int kReach = 0>
TREADLE_INLINE int64_t FetchDistance(int64_t step, int64_t steps, int64_t panel_bytes) {
  constexpr int64_t kBytes = sizeof(Step), kStepsAhead = CeilDiv(kLinesAhead * kCacheLine, kBytes) + kReach;
  const bool stays = kPanels == 1 || step + kStepsAhead < steps;
  return kStepsAhead * kBytes + (stays ? 0 : kPanels * panel_bytes - steps * kBytes);
}

// The thread's own, for weights that it unpacks.
inline char* Scratch(int64_t bytes) {
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };
  static thread_local std::vector<Line> lines;
  lines.resize(std::max<int64_t>(lines.size(), CeilDiv(bytes, kCacheLine)));
  return lines.data()->bytes;
}

// Rows [begin, end) of the output, and the block of panels that starts at `panel`.
struct Block {
  int64_t begin, end, panel;
  const int32_t* sources;  // Of each row's input, or null for the row itself.
  const char* weights;
  const char *next = nullptr, *next_end = nullptr;  // The weights that the thread is likely to need after these.
};

template <bool kStreams, int kRows, int kPanels, typename Product>
TREADLE_INLINE void MultiplyTile(const Product& product, const Block& block, int64_t row, int panel, Lookahead& ahead,
                                 const LinearOutput& output) {
  decltype(product.Row(0)) inputs[kRows];
  for (int r = 0; r < kRows; ++r) inputs[r] = product.Row(block.sources ? block.sources[row + r] : row + r);
  output.Fetch(row, kRows, block.panel + panel, kPanels);
  Vec sums[kRows][kPanels * kPanelVectors];
  const char* weights = block.weights + panel * product.PanelBytes();
  if constexpr (kStreams && Product::kStreamPanels == 1) {
    for (int p = 0; p < kPanels; ++p) {
      Vec own[kRows][kPanelVectors];
      product.template Tile<true, kRows, 1>(inputs, weights + p * product.PanelBytes(), ahead, own);
      for (int r = 0; r < kRows; ++r) std::memcpy(sums[r] + p * kPanelVectors, own[r], sizeof own[r]);
    }
  } else {
    product.template Tile<kStreams, kRows, kPanels>(inputs, weights, ahead, sums);
  }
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
void MultiplyBlock(const Product& product, Block block, const LinearOutput& output) {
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

// Rows [begin, end) of the output, which all meet the same matrix.
struct Band {
  int64_t matrix, begin, end;
};

// The body of the linear kernels. A task is a block of panels for a band of rows.
template <typename Product, typename Args>
void Multiply(const Product& product, const void* weight, const Args& args, Team& team) {
  // A band of inputs stays in the second-level cache while the weights stream past it. Processors with wide vectors
  // have twice as much of that.
  constexpr int64_t kBandBytes = kLanes == 16 ? 384 << 10 : 192 << 10, kMostTiles = kLanes == 16 ? 48 : 24;
  const int64_t band_tiles = std::clamp<int64_t>(kBandBytes / (product.RowBytes() * kTileRows), 4, kMostTiles);
  const int64_t rows = *args.rows, tiles = CeilDiv(rows, kTileRows);
  const int64_t bands = args.bands ? args.bands[0] : CeilDiv(tiles, band_tiles);
  const auto band_of = [&](int64_t index) -> Band {
    if (args.bands) {
      const int32_t* entry = args.bands + 3 * (1 + index);
      return {entry[0], entry[1], entry[2]};
    }
    return {0, tiles * index / bands * kTileRows, std::min(tiles * (index + 1) / bands * kTileRows, rows)};
  };

  // A lone row may take more panels at once, if that leaves every thread some tasks.
  constexpr int kLone = Product::kLoneRowPanels;
  static_assert(kLone <= 2 * kBlockPanels, "what is left over must be one block");
  const bool are_lone = bands && band_of(bands - 1).end == bands;
  const bool is_wider = kLone > kBlockPanels && are_lone && bands * args.panels >= 4 * kLone * team.size();
  const int64_t panels = is_wider ? kLone : kBlockPanels, blocks = CeilDiv(args.panels, panels), tasks = bands * blocks;

  const auto block_of = [&](const Band& band, int64_t task) {
    const int64_t panel = task % blocks * panels, offset = (band.matrix * args.panels + panel) * product.PanelBytes();
    return Block{band.begin, band.end, panel, args.sources, static_cast<const char*>(weight) + offset};
  };
  if (const int64_t first = team.FirstTask(tasks); tasks > 1 && first < tasks) {
    FetchWhileWaiting(team, block_of(band_of(first / blocks), first).weights);
  }
  team.ForEach(tasks, [&](int64_t task) {
    const Band band = band_of(task / blocks);
    const float* bias = args.bias ? args.bias + band.matrix * args.panels * kPanel : nullptr;
    const LinearOutput output = {bias, args.scale, args.epilogue, args.out, args.width, args.width};
    const Block block = block_of(band, task);
    if (!is_wider || block.panel + kLone > args.panels) return MultiplyBlock(product, block, output);
    Lookahead none = {};
    MultiplyTile<true, 1, kLone>(product, block, block.begin, 0, none, output);
  });
}

}  // namespace treadle
