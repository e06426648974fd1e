// Products with the weights of other programs, from their own levels and scales, and the inputs that meet them.
#include <vector>

#include "npu/kernels/formats/blocks.h"
#include "npu/kernels/formats/rotation.h"
#include "npu/kernels/ops/linear.h"
#include "npu/kernels/ops/norm.h"

namespace treadle {
namespace {

// A block, spread out once for many rows. Where sums are wide, all formats become one of two.
template <int kLevelBits, int kLevelBias, bool kMins>
struct UnpackedBlock {
  static constexpr int kBlocks = 1, kBits = kLevelBits, kBias = kLevelBias;
  static constexpr bool kHasMins = kMins;

  BitVec quads[kBlockQuads][kPanelVectors];
  Vec floats[kBlockRuns + kHasMins][kPanelVectors];

  template <typename Packed>
  TREADLE_INLINE void Set(const Packed* __restrict from, int block) {
    for (int v = 0; v < kPanelVectors; ++v) {
      TREADLE_UNROLL
      for (int quad = 0; quad < kBlockQuads; ++quad) {
        quads[quad][v] = from->Quad(block, quad, v) + (kBias - Packed::kBias) * kEachByte;
      }
      TREADLE_UNROLL
      for (int run = 0; run < kBlockRuns; ++run) floats[run][v] = from->Scale(block, run, v);
      if constexpr (kHasMins) floats[kBlockRuns][v] = from->Min(block, v);
    }
  }

  TREADLE_INLINE BitVec Quad(int, int quad, int v) const { return quads[quad][v]; }
  TREADLE_INLINE Vec Scale(int, int run, int v) const { return floats[run][v]; }
  TREADLE_INLINE Vec Min(int, int v) const { return floats[kBlockRuns][v]; }
};

char* Scratch(int64_t bytes) {
  struct alignas(kCacheLine) Line {
    char bytes[kCacheLine];
  };
  static thread_local std::vector<Line> lines;
  lines.resize(std::max<int64_t>(lines.size(), CeilDiv(bytes, kCacheLine)));
  return lines.data()->bytes;
}

template <typename Weights>
struct BlockProduct {
  using Share = char[sizeof(Weights) / Weights::kBlocks];  // Of a span, for each block.
  using Unpacked =
      UnpackedBlock<kWideQuads ? 8 : Weights::kBits, kWideQuads ? kWeightBias : Weights::kBias, Weights::kHasMins>;

  // In 16 bits, four quads of 5-bit levels can be added up, or two of 6-bit ones. A byte goes a nibble at a time.
  static constexpr int kPieces = !kWideQuads && Weights::kBits == 8 ? 2 : 1;
  static constexpr int kSummedQuads = !kWideQuads && Weights::kBits == 6 ? 2 : kRunQuads;
  static constexpr int kFlipped = kSignedWeights && Weights::kBits == 8 ? kWeightBias : 0;

  const InputBlock* x;
  int64_t stride, blocks;

  const InputBlock* Row(int64_t row) const { return x + row * stride; }
  int64_t RowBytes() const { return blocks * sizeof(InputBlock); }
  int64_t PanelBytes() const { return blocks * sizeof(Share); }
  int64_t Steps() const { return blocks; }

  void MultiplyMany(Block block, const LinearOutput& output) const {
    const auto* from = reinterpret_cast<const Weights*>(block.weights);
    char* scratch = Scratch(kBlockPanels * blocks * sizeof(Unpacked));
    for (uint64_t at = 0; at < uint64_t(kBlockPanels * blocks); ++at) {
      reinterpret_cast<Unpacked*>(scratch)[at].Set(from + at / Weights::kBlocks, at % Weights::kBlocks);
    }
    block.weights = scratch;
    MultiplyTiles(BlockProduct<Unpacked>{x, stride, blocks}, block, output);
  }

  template <bool kStreams, int kRows, int kPanels>
  __attribute__((noinline)) void Tile(const InputBlock* const (&inputs)[kRows], const char* panels,
                                      Lookahead& lookahead, Vec (&out)[kRows][kPanels * kPanelVectors]) const {
    constexpr int kVectors = kPanels * kPanelVectors;
    Lookahead ahead = lookahead;
    Vec sums[kRows][kVectors];
    Clear(sums);
    for (uint64_t at = 0; at < uint64_t(blocks); ++at) {
      if (!kStreams) ahead.Step();
      const Weights* weights[kPanels];
      TREADLE_UNROLL
      for (int p = 0; p < kPanels; ++p) {
        weights[p] = reinterpret_cast<const Weights*>(panels + p * PanelBytes()) + at / Weights::kBlocks;
      }
      TREADLE_UNROLL
      for (int run = 0; run < kBlockRuns; ++run) {
        if (kStreams) Fetch<kPanels>(panels, at, run);
        AddRun(inputs, at, weights, run, sums);
      }
      if constexpr (Weights::kHasMins) {
        TREADLE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          const Vec min = weights[v / kPanelVectors]->Min(at % Weights::kBlocks, v % kPanelVectors);
          TREADLE_UNROLL
          for (int r = 0; r < kRows; ++r) sums[r][v] = MulAdd(min, Splat(inputs[r][at].minus_total), sums[r][v]);
        }
      }
    }
    lookahead = ahead;
    TREADLE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      TREADLE_UNROLL
      for (int v = 0; v < kVectors; ++v) out[r][v] = sums[r][v];
    }
  }

  // A line for each line that a run uses.
  template <int kPanels>
  TREADLE_INLINE void Fetch(const char* panels, int64_t at, int run) const {
    constexpr int kLines = CeilDiv(sizeof(Share), kCacheLine);
    const char* later = panels + at * sizeof(Share) + FetchDistance<Share>(at, blocks, PanelBytes());
    TREADLE_UNROLL
    for (int line = run * kLines / kBlockRuns; line < (run + 1) * kLines / kBlockRuns; ++line) {
      TREADLE_UNROLL
      for (int p = 0; p < kPanels; ++p)
        __builtin_prefetch(later + p * PanelBytes() + line * kCacheLine, 0, kFetchLocality);
    }
  }

  // The bits of kRounder, less what the levels' bias adds to a dot product.
  static TREADLE_INLINE IntVec Start(const InputBlock& input, int run) {
    constexpr int kBias = Weights::kBias - kFlipped;
    const IntVec rounder = (IntVec)Splat(kRounder), start = (IntVec)Splat(input.starts[run]);
    if constexpr (kBias == 0 || kBias == kWeightBias) return kBias ? start : rounder;
    return (IntVec)MulAdd((Vec)start, Splat(1.f * kBias / kWeightBias),
                          Splat(kRounder - kRounder * kBias / kWeightBias));
  }

  template <int kRows, int kPanels, int kVectors>
  static TREADLE_INLINE void AddRun(const InputBlock* const (&inputs)[kRows], uint64_t at,
                                    const Weights* const (&weights)[kPanels], int run, Vec (&sums)[kRows][kVectors]) {
    constexpr int kAtOnce = kTilePanels * kPanelVectors;
    const int block = at % Weights::kBlocks;
    TREADLE_UNROLL
    for (int first = 0; first < kVectors; first += kAtOnce) {
      IntVec dots[kRows][kAtOnce], partial[kRows][kAtOnce];
      TREADLE_UNROLL
      for (int step = 0; step < kPieces * kRunQuads; ++step) {
        const int piece = step / kRunQuads, quad = run * kRunQuads + step % kRunQuads;
        BitVec levels[kAtOnce];
        TREADLE_UNROLL
        for (int v = 0; v < kAtOnce; ++v) {
          const BitVec whole = weights[(first + v) / kPanelVectors]->Quad(block, quad, v % kPanelVectors);
          levels[v] = kPieces == 1 ? whole ^ kFlipped * kEachByte : whole >> 4 * piece & kNibbles;
        }
        TREADLE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const IntVec x = SplatInt(Read<int32_t>(inputs[r][at].values + quad * kQuad));
          TREADLE_UNROLL
          for (int v = 0; v < kAtOnce; ++v) {
            if constexpr (kWideQuads) {
              dots[r][v] = AddQuads(step ? dots[r][v] : Start(inputs[r][at], run), levels[v], x);
            } else {
              partial[r][v] = AddQuads(step % kSummedQuads ? partial[r][v] : IntVec{}, levels[v], x);
              if ((step + 1) % kSummedQuads) continue;
              const IntVec before = step < kSummedQuads ? Start(inputs[r][at], run) : dots[r][v];
              dots[r][v] = AddPairs(before, partial[r][v], SplatInt(0x10001 << 4 * piece));
            }
          }
        }
      }
      TREADLE_UNROLL
      for (int v = 0; v < kAtOnce; ++v) {
        // No scale has over 22 significant bits, so this offset is exact, and one fused step converts and scales.
        const Vec scale = weights[(first + v) / kPanelVectors]->Scale(block, run, v % kPanelVectors);
        const Vec offset = scale * -kRounder;
        TREADLE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          const Vec dot = (Vec)dots[r][v], scaled = kWideQuads ? MulAdd(dot, scale, offset) : (dot - kRounder) * scale;
          sums[r][first + v] = MulAdd(scaled, Splat(inputs[r][at].scales[run]), sums[r][first + v]);
        }
      }
    }
  }
};

// Into two blocks. A run that is not finite gets a scale that is not.
TREADLE_INLINE void RoundGroup(Group& x, InputBlock* out) {
  constexpr int kRunVectors = kRun / kLanes;
  float totals[kRuns];
  TREADLE_UNROLL
  for (int run = 0; run < kRuns; ++run) {
    Vec *own = x + run * kRunVectors, peaks = Splat(1e-30f), sums = {};
    TREADLE_UNROLL
    for (int v = 0; v < kRunVectors; ++v) peaks = Max(peaks, Abs(own[v]));
    const float peak = MaxOfLanes(peaks), inverse = 127 / peak;
    TREADLE_UNROLL
    for (int v = 0; v < kRunVectors; ++v) sums += own[v] = Round(own[v] * inverse);
    const float sum = SumOfLanes(sums), scale = peak * (1.f / 127) + 0 * sum;
    out[run / kBlockRuns].scales[run % kBlockRuns] = scale;
    out[run / kBlockRuns].starts[run % kBlockRuns] = kRounder - kWeightBias * sum;
    totals[run] = sum * scale;
  }
  int8_t bytes[kGroup];
  TREADLE_UNROLL
  for (int v = 0; v < kGroupVectors; v += 4) {
    Write(bytes + v * kLanes,
          PackBytes(RoundToInt(x[v]), RoundToInt(x[v + 1]), RoundToInt(x[v + 2]), RoundToInt(x[v + 3])));
  }
  for (int block = 0; block < kGroup / kBlock; ++block) {
    std::memcpy(out[block].values, bytes + block * kBlock, kBlock);
    out[block].minus_total = -totals[kBlockRuns * block] - totals[kBlockRuns * block + 1];
  }
}

}  // namespace

void QuantizeBlocks(const QuantizeBlocksArgs& args, Team& team) {
  team.ForRows(*args.rows, [&](int64_t row) {
    const float* x = args.x + row * args.width;
    if (args.norm) {
      NormRow(x, args.norm, args.eps, args.width, false, args.normed + row * args.width);
      x = args.normed + row * args.width;
    }
    if (args.order) {
      float* ordered = reinterpret_cast<float*>(Scratch(args.width * sizeof(float)));
      for (int64_t i = 0; i < args.width; ++i) ordered[i] = x[args.order[i]];
      x = ordered;
    }
    InputBlock* out = reinterpret_cast<InputBlock*>(args.out + row * args.groups * kInputBlocksBytes);
    for (int64_t column = 0; column < args.width; column += kGroup) {
      Group group;
      LoadGroup(x + column, args.width - column, group);
      RoundGroup(group, out + column / kBlock);
    }
  });
}

void LinearBlocks(const LinearBlocksArgs& args, Team& team) {
  LinearBlocksArgs own = args;
  own.out += args.first_column;
  WithSpan(args.format, [&](auto tag) {
    using Weights = typename decltype(tag)::Type;
    const auto* x = reinterpret_cast<const InputBlock*>(args.x);
    const BlockProduct<Weights> product = {x, args.groups * kGroup / kBlock, args.spans * Weights::kBlocks};
    Multiply(product, args.weight, own, team);
  });
}

}  // namespace treadle
