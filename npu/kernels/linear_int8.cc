// Products of int8 inputs and int8 weights. A group's dot product is an exact integer on every instruction set.
#include "npu/kernels/linear.h"
#include "npu/kernels/quad.h"
#include "npu/kernels/quantize.h"

namespace treadle {
namespace {

constexpr int FirstQuad(int run) { return run * kRun / kQuad; }

#ifdef __AVX2__

// Adds the dot products of one run, for kRows inputs and kPanels panels, each `stride` groups after the last.
template <int kRows, int kPanels>
TREADLE_INLINE void DotRun(const InputGroup* x, const WeightGroup* weight, int64_t stride, int run,
                           [[maybe_unused]] int64_t ahead, I8 (&dots)[kRows][kPanels * kPanelVectors]) {
  __m256i chains[kRows][kPanels * kPanelVectors];
  TREADLE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    TREADLE_UNROLL
    for (__m256i& chain : chains[r]) chain = _mm256_set1_epi32(Read<int32_t>(x[r * stride].corrections[run]));
  }
  const int end = FirstQuad(run + 1);
  TREADLE_UNROLL
  for (int quad = FirstQuad(run); quad < end; ++quad) {
    TREADLE_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      // A line for each line used. A burst of prefetches would stall the arithmetic, and then the memory in turn.
      if (kPanels > 1) FetchOnce(weight[p * stride].values[quad], ahead);
      const uint8_t (*weights)[kQuad] = weight[p * stride].values[quad];
      const __m256i low = Read<__m256i>(weights), high = Read<__m256i>(weights + kLanes);
      TREADLE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        AddQuad(x[r * stride].values + quad * kQuad, low, high, chains[r] + 2 * p);
      }
    }
  }
  TREADLE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    TREADLE_UNROLL
    for (int v = 0; v < kPanels * kPanelVectors; ++v)
      dots[r][v] += (I8)_mm256_madd_epi16(chains[r][v], _mm256_set1_epi16(1));
  }
}

#else

template <int kRows, int kPanels>
TREADLE_INLINE void DotRun(const InputGroup* x, const WeightGroup* weight, int64_t stride, int run,
                           [[maybe_unused]] int64_t ahead, I8 (&dots)[kRows][kPanels * kPanelVectors]) {
  for (int r = 0; r < kRows; ++r) {
    for (int p = 0; p < kPanels; ++p) {
      Words chains[kParts];
      for (Words& chain : chains) chain = SplatPair(x[r * stride].corrections[run]);
      for (int quad = FirstQuad(run); quad < FirstQuad(run + 1); ++quad) {
        const auto bytes = [&](int part) {
          return Read<Words>(weight[p * stride].values[quad] + part * kPanel / kParts);
        };
        AddQuad(x[r * stride].values + quad * kQuad, bytes, chains);
      }
      for (int v = 0; v < kPanelVectors; ++v) {
        const U8 both = Read<U8>(chains + 2 * v);
        dots[r][2 * p + v] += ((I8)(both << 16) >> 16) + ((I8)both >> 16);
      }
    }
  }
}

#endif

struct Int8Format {
  static constexpr int kGroupLines = CeilDiv(sizeof(WeightGroup), kCacheLine);

  const InputGroup* x;
  const WeightGroup* weight;
  int64_t groups;

  int64_t RowBytes() const { return groups * sizeof(InputGroup); }
  const char* Panel(int64_t panel) const { return reinterpret_cast<const char*>(weight + panel * groups); }

  template <int kRows, int kPanels>
  __attribute__((noinline)) void Tile(int64_t row, int64_t panel, Lookahead ahead,
                                      F8 (&sums)[kRows][kPanels * kPanelVectors]) const {
    constexpr int kVectors = kPanels * kPanelVectors;
    const int64_t stride = groups;
    const InputGroup* inputs = x + row * stride;
    const WeightGroup* weights = weight + panel * stride;
    for (auto& sums_of_row : sums) {
      for (F8& sum : sums_of_row) sum = F8{};
    }
    for (int64_t group = 0; group < stride; ++group, ++inputs, ++weights) {
      if (kPanels == 1) ahead.FetchGroup(sizeof(WeightGroup));
      const int64_t distance = FetchDistance<WeightGroup>(group, stride, stride * sizeof(WeightGroup));
      I8 dots[kRows][kVectors] = {};
      TREADLE_UNROLL
      for (int run = 0; run < kRuns; ++run) DotRun<kRows, kPanels>(inputs, weights, stride, run, distance, dots);
      TREADLE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        if (kPanels > 1 && v % 2 == 0) FetchOnce(weights[v / 2 * stride].scales, distance);
        const F8 scales = Load(weights[v / 2 * stride].scales + v % 2 * kLanes);
        TREADLE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          sums[r][v] = MulAdd(ToFloat(dots[r][v]) * scales, Splat(inputs[r * stride].scale), sums[r][v]);
        }
      }
    }
  }
};

}  // namespace

void Quantize(const QuantizeArgs& args, Team& team) {
  QuantizeInputs(args, team, [](const Group& rounded, InputGroup& out) {
    TREADLE_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      SumChains(rounded + run * kRunVectors, kRunVectors, -kWeightBias, out.corrections[run]);
    }
  });
}

void LinearInt8(const LinearInt8Args& args, Team& team) {
  const Int8Format format = {reinterpret_cast<const InputGroup*>(args.x),
                             reinterpret_cast<const WeightGroup*>(args.weight), args.groups};
  Multiply(format, args, team);
}

}  // namespace treadle
