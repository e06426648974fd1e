// Products of int8 inputs and quantised weights. What shares a scale is added up exactly, in integers.
#include "npu/kernels/formats/int4.h"
#include "npu/kernels/ops/linear.h"

namespace treadle {
namespace {

// A group of int4, spread out once for many rows.
struct Unpacked {
  static constexpr int kSummedQuads = Int4Group::kSummedQuads;
  static constexpr bool kHasUnits = true, kIsPacked = false, kSwapsLanes = Int4Group::kSwapsLanes;

  BitVec quads[kQuads][kPanelVectors];
  IntVec multipliers[kPanelVectors];

  TREADLE_INLINE void Set(const Int4Group* __restrict packed) {
    for (int v = 0; v < kPanelVectors; ++v) {
      TREADLE_UNROLL
      for (int quad = 0; quad < kQuads; ++quad) quads[quad][v] = packed->Quad(quad, v);
      multipliers[v] = packed->Multipliers(v);
    }
  }

  TREADLE_INLINE BitVec Quad(int quad, int v) const { return quads[quad][v]; }
  TREADLE_INLINE IntVec Multipliers(int v) const { return multipliers[v]; }
  TREADLE_INLINE Vec Scales(int) const { return Splat(1); }
};

template <typename Weights>
struct QuantizedProduct {
  static constexpr int kStreamPanels = kMemoryStreams;
  // With little arithmetic between its loads, Zen 3 reads fastest in four streams and with no prefetches.
  static constexpr int kLoneRowPanels = kWideQuads || Weights::kIsPacked ? kBlockPanels : 2 * kBlockPanels;

  const InputGroup* x;
  int64_t groups;

  const InputGroup* Row(int64_t row) const { return x + row * groups; }
  int64_t RowBytes() const { return groups * sizeof(InputGroup); }
  int64_t PanelBytes() const { return groups * sizeof(Weights) + Weights::kHasUnits * kPanel * sizeof(float); }
  int64_t Steps() const { return groups; }

  void MultiplyMany(Block block, const LinearOutput& output) const {
    if constexpr (Weights::kIsPacked) {
      // A few wide tiles unpack for themselves in the shadow of their products, and meanwhile memory keeps streaming.
      if (kTilePanels > 1 && block.end - block.begin <= 4 * kTileRows) return MultiplyTiles(*this, block, output);
      const QuantizedProduct<Unpacked> unpacked = {x, groups};
      char* scratch = Scratch(kBlockPanels * unpacked.PanelBytes());
      for (int p = 0; p < kBlockPanels; ++p) {
        const auto* from = reinterpret_cast<const Weights*>(block.weights + p * PanelBytes());
        auto* to = reinterpret_cast<Unpacked*>(scratch + p * unpacked.PanelBytes());
        for (int64_t group = 0; group < groups; ++group) to[group].Set(from + group);
        std::memcpy(static_cast<void*>(to + groups), from + groups, kPanel * sizeof(float));
      }
      block.weights = scratch;
      MultiplyTiles(unpacked, block, output);
    } else {
      MultiplyTiles(*this, block, output);
    }
  }

  template <bool kStreams, int kRows, int kPanels>
  __attribute__((noinline)) void Tile(const InputGroup* const (&inputs)[kRows], const char* panels,
                                      Lookahead& lookahead, Vec (&out)[kRows][kPanels * kPanelVectors]) const {
    constexpr int kVectors = kPanels * kPanelVectors;
    Lookahead ahead = lookahead;
    const Weights* weights[kPanels];
    for (int p = 0; p < kPanels; ++p) weights[p] = reinterpret_cast<const Weights*>(panels + p * PanelBytes());
    constexpr bool kFetches = kStreams && kPanels == kStreamPanels;
    Vec sums[kRows][kVectors];
    Clear(sums);
    for (int64_t group = 0; group < groups; ++group) {
      if (!kStreams) ahead.Step();
      if (kFetches && kPanels > 1 && Weights::kHasUnits && group == groups - 2) {
        for (const Weights* panel : weights) __builtin_prefetch(panel + 2);  // Its units.
      }
      AddGroup<kFetches>(inputs, group, weights, FetchDistance<Weights, kPanels>(group, groups, PanelBytes()), sums);
      TREADLE_UNROLL
      for (const Weights*& next : weights) ++next;
    }
    lookahead = ahead;
    TREADLE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const float* units = reinterpret_cast<const float*>(weights[v / kPanelVectors]) + v % kPanelVectors * kLanes;
      TREADLE_UNROLL
      for (int r = 0; r < kRows; ++r) out[r][v] = Weights::kHasUnits ? sums[r][v] * Load(units) : sums[r][v];
    }
  }

  template <bool kFetches, int kRows, int kPanels, int kVectors>
  static TREADLE_INLINE void AddGroup(const InputGroup* const (&inputs)[kRows], int64_t group,
                                      const Weights* const (&weights)[kPanels], int64_t distance,
                                      Vec (&sums)[kRows][kVectors]) {
    constexpr int kSummed = Weights::kSummedQuads;
    constexpr bool kSwaps = Weights::kSwapsLanes;
    IntVec dots[kRows][kVectors];
    TREADLE_UNROLL
    for (int first = 0; first < kQuads; first += kSummed) {
      IntVec partial[kRows][kVectors];
      TREADLE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        TREADLE_UNROLL
        for (IntVec& sum : partial[r]) sum = SplatInt(inputs[r][group].corrections[first / kSummed]);
      }
      TREADLE_UNROLL
      for (int quad = first; quad < first + kSummed; ++quad) {
        AddQuad<kFetches>(inputs, group, weights, quad, distance, partial);
        TREADLE_UNROLL
        for (int i = 0; kSwaps && quad == kQuads / 2 - 1 && i < kRows * kVectors; ++i) {
          partial[i / kVectors][i % kVectors] = SwapShorts(partial[i / kVectors][i % kVectors]);
        }
      }
      TREADLE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const Weights& own = *weights[v / kPanelVectors];
        TREADLE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          IntVec &dot = dots[r][v], sum = kSwaps ? partial[r][v] ^ kLaneOffsets : partial[r][v];
          const bool is_whole = kWideQuads && !kSwaps;
          dot = is_whole ? sum : AddPairs(first ? dot : IntVec{}, sum, own.Multipliers(v % kPanelVectors));
          if (first + kSummed < kQuads) continue;
          sums[r][v] = MulAdd(ToFloat(dot) * own.Scales(v % kPanelVectors), Splat(inputs[r][group].scale), sums[r][v]);
        }
      }
    }
  }

  template <bool kFetches, int kRows, int kPanels, int kVectors>
  static TREADLE_INLINE void AddQuad(const InputGroup* const (&inputs)[kRows], int64_t group,
                                     const Weights* const (&weights)[kPanels], int quad, int64_t distance,
                                     IntVec (&sums)[kRows][kVectors]) {
    constexpr int kLines = CeilDiv(sizeof(Weights), kCacheLine),
                  kAtOnce = std::min(kPanels, kTilePanels) * kPanelVectors;
    // A line for each line used. A burst of prefetches would stall the arithmetic, and then the memory in turn.
    const int first_line = quad * kLines / kQuads, end_line = kFetches ? (quad + 1) * kLines / kQuads : 0;
    TREADLE_UNROLL
    for (int line = first_line; line < end_line; ++line) {
      TREADLE_UNROLL
      for (const Weights* panel : weights) FetchForOneUse(panel, distance + line * kCacheLine);
    }
    TREADLE_UNROLL
    for (int first = 0; first < kVectors; first += kAtOnce) {
      BitVec bytes[kAtOnce];
      TREADLE_UNROLL
      for (int v = 0; v < kAtOnce; ++v) bytes[v] = weights[(first + v) / kPanelVectors]->Quad(quad, v % kPanelVectors);
      TREADLE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const IntVec x = SplatInt(Read<int32_t>(inputs[r][group].values + quad * kQuad));
        TREADLE_UNROLL
        for (int v = 0; v < kAtOnce; ++v) sums[r][first + v] = AddQuads(sums[r][first + v], bytes[v], x);
      }
    }
  }
};

template <typename Weights, typename Args>
void Linear(const Args& args, Team& team) {
  Multiply(QuantizedProduct<Weights>{reinterpret_cast<const InputGroup*>(args.x), args.groups}, args.weight, args,
           team);
}

}  // namespace

void LinearInt8(const LinearInt8Args& args, Team& team) { Linear<WeightGroup>(args, team); }

void LinearInt4(const LinearInt4Args& args, Team& team) { Linear<Int4Group>(args, team); }

}  // namespace treadle
