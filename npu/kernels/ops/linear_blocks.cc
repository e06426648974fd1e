// Products with the weights of other programs, from their own levels and scales, and the inputs that meet them.
#include "npu/kernels/formats/blocks.h"
#include "npu/kernels/formats/rotation.h"
#include "npu/kernels/ops/linear.h"
#include "npu/kernels/ops/norm.h"

namespace treadle {
namespace {

// How a format's levels meet the inputs. Without kWideQuads whole bytes would saturate, so they go as pairs of shorts.
template <int kBits>
struct Operands {
  static constexpr bool kInPairs = !kWideQuads && kBits == 8;
  static constexpr int kFlipped = kSignedWeights && kBits == 8 ? kWeightBias : 0;
  static constexpr int kRunSteps = kInPairs ? 2 * kRunQuads : kRunQuads, kSteps = kBlockRuns * kRunSteps;
  using Input = InputBlock<std::conditional_t<kInPairs, int16_t, int8_t>>;

  template <typename Weights>
  static TREADLE_INLINE BitVec Of(const Weights& weights, int block, int step, int v) {
    if constexpr (Weights::kIsUnpacked) {
      return weights.operands[step][v];
    } else if constexpr (kInPairs) {
      const ShortVec quad = (ShortVec)weights.Quad(block, step / 2, v);
      return (BitVec)(step % 2 ? quad >> 8 : quad & 255);
    } else {
      return weights.Quad(block, step, v) ^ kFlipped * kEachByte;
    }
  }

  // A run's dot products. In 16 bits, four quads of 5-bit levels can be added up, or two of 6-bit ones.
  template <int kRows, int kVectors, typename Operand, typename Values>
  static TREADLE_INLINE void MultiplyRun(Operand operand, Values values, int run, IntVec (&dots)[kRows][kVectors]) {
    constexpr bool kIsWide = kWideQuads || kInPairs;
    constexpr int kSummed = !kIsWide && kBits == 6 ? 2 : kRunSteps;
    IntVec partial[kRows][kVectors];
    TREADLE_UNROLL
    for (int step = 0; step < kRunSteps; ++step) {
      BitVec levels[kVectors];
      TREADLE_UNROLL
      for (int v = 0; v < kVectors; ++v) levels[v] = operand(run * kRunSteps + step, v);
      TREADLE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const IntVec x = SplatInt(Read<int32_t>(values(r) + (run * kRunSteps + step) * kBlock / kSteps));
        TREADLE_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          IntVec& sum = partial[r][v];
          if (step % kSummed == 0) sum = IntVec{};
          sum = kInPairs ? AddPairs(sum, (IntVec)levels[v], x) : AddQuads(sum, levels[v], x);
          if ((step + 1) % kSummed) continue;
          dots[r][v] = kIsWide ? sum : AddPairs(step < kSummed ? IntVec{} : dots[r][v], sum, SplatInt(0x10001));
        }
      }
    }
  }
};

// A block, spread out once for many rows. Formats that then look alike share their tiles.
template <int kLevelBits, int kLevelBias, int kScaleCount, bool kMins>
struct UnpackedBlock {
  static constexpr int kBlocks = 1, kBits = kLevelBits, kBias = kLevelBias, kScales = kScaleCount;
  static constexpr bool kHasMins = kMins, kIsUnpacked = true;

  BitVec operands[Operands<kBits>::kSteps][kPanelVectors];
  Vec floats[kScales + kHasMins][kPanelVectors];

  template <typename Packed>
  TREADLE_INLINE void Set(const Packed* __restrict from, int block) {
    for (int v = 0; v < kPanelVectors; ++v) {
      TREADLE_UNROLL
      for (int step = 0; step < Operands<kBits>::kSteps; ++step) {
        operands[step][v] = Operands<kBits>::Of(*from, block, step, v);
      }
      TREADLE_UNROLL
      for (int run = 0; run < kScales; ++run) floats[run][v] = from->Scale(block, run, v);
      if constexpr (kHasMins) floats[kScales][v] = from->Min(block, v);
    }
  }

  TREADLE_INLINE Vec Scale(int, int run, int v) const { return floats[run][v]; }
  TREADLE_INLINE Vec Min(int, int v) const { return floats[kScales][v]; }
};

template <typename Weights>
struct BlockProduct {
  using Arithmetic = Operands<Weights::kBits>;
  using Input = typename Arithmetic::Input;
  using Unpacked = UnpackedBlock<std::max(Weights::kBits, 5), Weights::kBias, Weights::kScales, Weights::kHasMins>;
  using Share = char[sizeof(Weights) / Weights::kBlocks];  // Of a span, for each block.
  static constexpr int kStreamPanels = kMemoryStreams, kLoneRowPanels = kBlockPanels;

  const uint8_t* x;
  int64_t groups, spans;

  const Input* Row(int64_t row) const {
    const auto* bytes = reinterpret_cast<const InputBlock<int8_t>*>(x + row * groups * kInputBlocksBytes);
    return reinterpret_cast<const Input*>(bytes + Arithmetic::kInPairs * groups * kGroup / kBlock);
  }
  int64_t RowBytes() const { return Steps() * sizeof(Input); }
  int64_t PanelBytes() const { return spans * sizeof(Weights); }
  int64_t Steps() const { return spans * Weights::kBlocks; }

  void MultiplyMany(Block block, const LinearOutput& output) const {
    const auto* from = reinterpret_cast<const Weights*>(block.weights);
    char* scratch = Scratch(kBlockPanels * Steps() * sizeof(Unpacked));
    for (uint64_t at = 0; at < uint64_t(kBlockPanels * Steps()); ++at) {
      reinterpret_cast<Unpacked*>(scratch)[at].Set(from + at / Weights::kBlocks, at % Weights::kBlocks);
    }
    block.weights = scratch;
    MultiplyTiles(BlockProduct<Unpacked>{x, groups, Steps()}, block, output);
  }

  template <bool kStreams, int kRows, int kPanels>
  __attribute__((noinline)) void Tile(const Input* const (&inputs)[kRows], const char* panels, Lookahead& lookahead,
                                      Vec (&out)[kRows][kPanels * kPanelVectors]) const {
    constexpr int kVectors = kPanels * kPanelVectors, kAtOnce = std::min(kPanels, kTilePanels);
    Lookahead ahead = lookahead;
    const Weights* weights[kPanels];
    for (int p = 0; p < kPanels; ++p) weights[p] = reinterpret_cast<const Weights*>(panels + p * PanelBytes());
    Vec sums[kRows][kVectors];
    Clear(sums);
    for (int64_t span = 0; span < spans; ++span) {
      for (int block = 0; block < Weights::kBlocks; ++block) {
        const int64_t at = span * Weights::kBlocks + block;
        // A span's scales lie at its end, and its first block needs them.
        const int64_t distance = FetchDistance<Share, kPanels, Weights::kBlocks - 1>(at, Steps(), PanelBytes());
        if (!kStreams) ahead.Step();
        TREADLE_UNROLL
        for (int first = 0; first < kPanels; first += kAtOnce) {
          TREADLE_UNROLL
          for (int p = first; kStreams && p < first + kAtOnce; ++p) Fetch(weights[p], block * sizeof(Share) + distance);
          AddBlock(inputs, at, weights, block, first * kPanelVectors, sums);
        }
      }
      TREADLE_UNROLL
      for (const Weights*& next : weights) ++next;
    }
    lookahead = ahead;
    TREADLE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      TREADLE_UNROLL
      for (int v = 0; v < kVectors; ++v) out[r][v] = sums[r][v];
    }
  }

  static TREADLE_INLINE void Fetch(const Weights* span, int64_t offset) {
    TREADLE_UNROLL
    for (size_t byte = 0; byte < sizeof(Share); byte += kCacheLine) FetchForOneUse(span, offset + byte);
  }

  // To a tile's worth of the sums, from vector `first` on.
  template <int kRows, int kPanels, int kVectors>
  static TREADLE_INLINE void AddBlock(const Input* const (&inputs)[kRows], int64_t at,
                                      const Weights* const (&weights)[kPanels], int block, int first,
                                      Vec (&sums)[kRows][kVectors]) {
    constexpr int kAtOnce = std::min(kPanels, kTilePanels) * kPanelVectors,
                  kBias = Weights::kBias - Arithmetic::kFlipped;
    constexpr int kScaledRuns = kBlockRuns / Weights::kScales;
    const auto span = [&](int v) -> const Weights& { return *weights[(first + v) / kPanelVectors]; };
    const auto operand = [&](int step, int v) { return Arithmetic::Of(span(v), block, step, v % kPanelVectors); };
    Vec scaled[kRows][kAtOnce];
    TREADLE_UNROLL
    for (int run = 0; run < kBlockRuns; ++run) {
      IntVec dots[kRows][kAtOnce];
      Arithmetic::MultiplyRun(operand, [&](int r) { return inputs[r][at].values; }, run, dots);
      TREADLE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Input& input = inputs[r][at];
        const Vec scale = Splat(input.scales[run]);
        const Vec start = Splat(kScaledRuns == 1 ? input.minus_totals[run] : input.minus_total) * float{kBias};
        TREADLE_UNROLL
        for (int v = 0; v < kAtOnce; ++v) {
          Vec &own = scaled[r][v], &sum = sums[r][first + v], dot = ToFloat(dots[r][v]);
          own = run % kScaledRuns ? MulAdd(dot, scale, own) : kBias ? MulAdd(dot, scale, start) : dot * scale;
          if ((run + 1) % kScaledRuns) continue;
          sum = MulAdd(own, span(v).Scale(block, run / kScaledRuns, v % kPanelVectors), sum);
          if constexpr (Weights::kHasMins)
            sum = MulAdd(span(v).Min(block, v % kPanelVectors), Splat(input.minus_total), sum);
        }
      }
    }
  }
};

// Into two blocks. A run that is not finite gets a scale that is not.
TREADLE_INLINE void RoundGroup(Group& x, InputBlock<int8_t>* out) {
  constexpr int kRunVectors = kRun / kLanes;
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
    out[run / kBlockRuns].minus_totals[run % kBlockRuns] = -sum * scale;
  }
  int8_t bytes[kGroup];
  TREADLE_UNROLL
  for (int v = 0; v < kGroupVectors; v += 4) {
    Write(bytes + v * kLanes,
          PackBytes(RoundToInt(x[v]), RoundToInt(x[v + 1]), RoundToInt(x[v + 2]), RoundToInt(x[v + 3])));
  }
  for (int block = 0; block < kGroup / kBlock; ++block) {
    std::memcpy(out[block].values, bytes + block * kBlock, kBlock);
    out[block].minus_total = out[block].minus_totals[0] + out[block].minus_totals[1];
  }
}

struct EvenThenOdd {
  static constexpr uint16_t Source(int index) { return (index & ~3) | (index & 1) << 1 | (index & 2) >> 1; }
};

TREADLE_INLINE void Widen(const InputBlock<int8_t>& from, InputBlock<int16_t>& to) {
  TREADLE_UNROLL
  for (int i = 0; i < kBlock; i += 2 * kLanes) {
    Write(to.values + i, Shuffle<EvenThenOdd, ShortVec>((ShortVec)LoadBytePairs(from.values + i), ShortVec{}));
  }
  std::copy_n(from.scales, kBlockRuns, to.scales);
  std::copy_n(from.minus_totals, kBlockRuns, to.minus_totals);
  to.minus_total = from.minus_total;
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
    auto* out = reinterpret_cast<InputBlock<int8_t>*>(args.out + row * args.groups * kInputBlocksBytes);
    for (int64_t column = 0; column < args.width; column += kGroup) {
      Group group;
      LoadGroup(x + column, args.width - column, group);
      RoundGroup(group, out + column / kBlock);
    }
    const int64_t blocks = args.groups * kGroup / kBlock;
    auto* shorts = reinterpret_cast<InputBlock<int16_t>*>(out + blocks);
    for (int64_t block = 0; !kWideQuads && block < blocks; ++block) Widen(out[block], shorts[block]);
  });
}

void LinearBlocks(const LinearBlocksArgs& args, Team& team) {
  LinearBlocksArgs own = args;
  own.out += args.first_column;
  WithSpan(args.format, [&](auto tag) {
    using Weights = typename decltype(tag)::Type;
    Multiply(BlockProduct<Weights>{args.x, args.groups, args.spans}, args.weight, own, team);
  });
}

}  // namespace treadle
