// Products of int8 inputs and int4 weights. A group's scaled dot product is an exact integer on every instruction set.
#include "npu/kernels/int4_format.h"
#include "npu/kernels/linear.h"
#include "npu/kernels/quad.h"
#include "npu/kernels/quantize.h"

namespace treadle {
namespace {

#ifdef __AVX2__

// One group's dot products, with their scales, for kRows inputs that lie `stride` groups apart and for kPanels panels.
template <int kRows, int kPanels, typename Add>
TREADLE_INLINE void DotGroup(const InputGroup* x, int64_t stride, const Int4Group* const (&weights)[kPanels],
                             [[maybe_unused]] int64_t ahead, Add add) {
  constexpr int kVectors = kPanels * kPanelVectors;
  __m256i halves[kRows][kVectors];
  TREADLE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    TREADLE_UNROLL
    for (__m256i& half : halves[r]) half = _mm256_set1_epi32(Read<int32_t>(x[r * stride].corrections[0]));
  }
  TREADLE_UNROLL
  for (int octet = 0; octet < kOctets; ++octet) {
    TREADLE_UNROLL
    for (int p = 0; p < kPanels; ++p) {
      const uint8_t (*levels)[kQuad] = weights[p]->levels[octet];
      if (kPanels > 1) FetchOnce(levels, ahead);
      TREADLE_UNROLL
      for (int nibble = 0; nibble < 2; ++nibble) {
        // With many rows there is no register in which to keep the bytes, so the compiler is made to read them again.
        if (kRows * kPanels > 4) asm volatile("" : "+r"(levels));
        const auto unpack = [&](int v) { return (__m256i)(Read<U8>(levels + v * kLanes) >> 4 * nibble & 0x0f0f0f0f); };
        const __m256i low = unpack(0), high = unpack(1);
        TREADLE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          AddQuad(x[r * stride].values + (2 * octet + nibble) * kQuad, low, high, halves[r] + 2 * p);
        }
      }
    }
  }
  TREADLE_UNROLL
  for (int v = 0; v < kVectors; ++v) {
    const int8_t (*bytes)[kChains] = weights[v / 2]->scales + v % 2 * kLanes;
    // A group is eight and a half lines.
    if (kPanels > 1 && v % 2 == 0) FetchOnce(bytes, ahead);
    const __m256i scales = _mm256_cvtepi8_epi16(Read<__m128i>(bytes));
    TREADLE_UNROLL
    for (int r = 0; r < kRows; ++r) add(r, v, (I8)_mm256_madd_epi16(halves[r][v], scales));
  }
}

#else

template <int kRows, int kPanels, typename Add>
TREADLE_INLINE void DotGroup(const InputGroup* x, int64_t stride, const Int4Group* const (&weights)[kPanels],
                             [[maybe_unused]] int64_t ahead, Add add) {
  for (int r = 0; r < kRows; ++r) {
    for (int p = 0; p < kPanels; ++p) {
      Words halves[kParts];
      for (Words& half : halves) half = SplatPair(x[r * stride].corrections[0]);
      for (int quad = 0; quad < kGroup / kQuad; ++quad) {
        const auto bytes = [&](int part) {
          return Read<Words>(weights[p]->levels[quad / 2] + part * kPanel / kParts) >> quad % 2 * 4 & 0x0f0f;
        };
        AddQuad(x[r * stride].values + quad * kQuad, bytes, halves);
      }
      for (int v = 0; v < kPanelVectors; ++v) {
        const U8 both = Read<U8>(halves + 2 * v);
        const U8 scales = __builtin_convertvector(Read<Short8>(weights[p]->scales + v * kLanes), U8);
        add(r, 2 * p + v,
            ((I8)(both << 16) >> 16) * ((I8)(scales << 24) >> 24) + ((I8)both >> 16) * ((I8)(scales << 16) >> 24));
      }
    }
  }
}

#endif

struct Int4Format {
  static constexpr int kGroupLines = CeilDiv(sizeof(Int4Group), kCacheLine);

  const InputGroup* x;
  const char* weight;
  int64_t groups;

  int64_t RowBytes() const { return groups * sizeof(InputGroup); }
  const char* Panel(int64_t panel) const { return weight + panel * Int4PanelBytes(groups); }

  template <int kRows, int kPanels>
  __attribute__((noinline)) void Tile(int64_t row, int64_t panel, Lookahead ahead,
                                      F8 (&out)[kRows][kPanels * kPanelVectors]) const {
    constexpr int kVectors = kPanels * kPanelVectors;
    const int64_t stride = groups;
    const InputGroup* inputs = x + row * stride;
    const Int4Group* weights[kPanels];
    for (int p = 0; p < kPanels; ++p) weights[p] = reinterpret_cast<const Int4Group*>(Panel(panel + p));
    for (int p = 0; p < kPanels; ++p) FetchOnce(weights[p] + stride, 0);  // The units.
    F8 sums[kRows][kVectors] = {};
    for (int64_t group = 0; group < stride; ++group, ++inputs) {
      if (kPanels == 1) ahead.FetchGroup(sizeof(Int4Group));
      const int64_t distance = FetchDistance<Int4Group>(group, stride, Int4PanelBytes(stride));
      DotGroup<kRows>(inputs, stride, weights, distance, [&](int r, int v, I8 dots) __attribute__((always_inline)) {
        sums[r][v] = MulAdd(ToFloat(dots), Splat(inputs[r * stride].scale), sums[r][v]);
      });
      TREADLE_UNROLL
      for (const Int4Group*& next : weights) ++next;
    }
    TREADLE_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const F8 units = Load(reinterpret_cast<const float*>(weights[v / 2]) + v % 2 * kLanes);
      TREADLE_UNROLL
      for (int r = 0; r < kRows; ++r) out[r][v] = sums[r][v] * units;
    }
  }
};

}  // namespace

void QuantizeForInt4(const QuantizeForInt4Args& args, Team& team) {
  QuantizeInputs(args, team, [](const Group& rounded, InputGroup& out) {
    SumChains(rounded, kGroupVectors, -kLevelBias, out.corrections[0]);
  });
}

void LinearInt4(const LinearInt4Args& args, Team& team) {
  const Int4Format format = {reinterpret_cast<const InputGroup*>(args.x), reinterpret_cast<const char*>(args.weight),
                             args.groups};
  Multiply(format, args, team);
}

}  // namespace treadle
