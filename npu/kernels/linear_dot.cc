// The int8 and int4 products for processors that add four byte products straight into 32 bits: AVX-512 VNNI, and Arm's
// dot product. They read the same weights as linear_int8.cc and linear_int4.cc, and do the same float operations as
// those do on AVX2.
#include "npu/kernels/int4_format.h"
#include "npu/kernels/linear.h"
#include "npu/kernels/quantize.h"

#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace treadle {
namespace {

// Each 32-bit lane is one output.
#ifdef __AVX512VNNI__
constexpr int kWidth = 16;
#else
constexpr int kWidth = 4;
#endif
constexpr int kParts = kPanel / kWidth;
constexpr int kRunQuads = kRun / kQuad;

using Ints = int32_t __attribute__((vector_size(4 * kWidth)));
using Quads = uint32_t __attribute__((vector_size(4 * kWidth)));
using Reals = float __attribute__((vector_size(4 * kWidth)));

#ifdef __AVX512VNNI__

// vpdpbusd takes unsigned weights, so they keep their bias.
constexpr int kKeptWeightBias = kWeightBias;

TREADLE_INLINE Ints DotRun(Ints sums, const Quads (&weights)[kRunQuads], const int8_t* inputs) {
  TREADLE_UNROLL
  for (int quad = 0; quad < kRunQuads; ++quad) {
    const __m512i x = _mm512_set1_epi32(Read<int32_t>(inputs + quad * kQuad));
    sums = (Ints)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)weights[quad], x);
  }
  return sums;
}

TREADLE_INLINE Reals FusedMulAdd(Reals a, Reals b, Reals c) { return _mm512_fmadd_ps(a, b, c); }

#else

// sdot takes signed weights.
constexpr int kKeptWeightBias = 0;

TREADLE_INLINE Ints DotRun(Ints sums, const Quads (&weights)[kRunQuads], const int8_t* inputs) {
  const int8x16_t x = vld1q_s8(inputs);
  int32x4_t total = vdotq_laneq_s32((int32x4_t)sums, (int8x16_t)weights[0], x, 0);
  total = vdotq_laneq_s32(total, (int8x16_t)weights[1], x, 1);
  total = vdotq_laneq_s32(total, (int8x16_t)weights[2], x, 2);
  return (Ints)vdotq_laneq_s32(total, (int8x16_t)weights[3], x, 3);
}

TREADLE_INLINE Reals FusedMulAdd(Reals a, Reals b, Reals c) {
  return (Reals)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
}

#endif

TREADLE_INLINE Reals ToReals(Ints x) { return __builtin_convertvector(x, Reals); }

// Widens kWidth 16-bit values.
TREADLE_INLINE Quads LoadShorts(const void* from) {
  using Shorts = uint16_t __attribute__((vector_size(2 * kWidth)));
  return __builtin_convertvector(Read<Shorts>(from), Quads);
}

// One part of a line of weights. The first part of a line asks for a later line, if memory is what the tile waits for.
template <bool kStreaming>
TREADLE_INLINE Quads LoadPart(const uint8_t (&line)[kPanel][kQuad], int part, int64_t ahead) {
  if (kStreaming && part == 0) Fetch(line, ahead);
  return Read<Quads>(line + part * kWidth);
}

// Each of the two gives `Dot`: one group's dot products, times their weights' scales, for one part of a panel.
struct Int8 {
  using Weights = WeightGroup;
  static constexpr bool kHasUnits = false;

  template <bool kStreaming, int kRows>
  static TREADLE_INLINE void Dot(const InputGroup* x, int64_t stride, const Weights& weights, int part, int64_t ahead,
                                 Reals (&out)[kRows]) {
    Ints dots[kRows];
    TREADLE_UNROLL
    for (int r = 0; r < kRows; ++r) dots[r] = Ints{} + x[r * stride].wide_corrections[0];
    TREADLE_UNROLL
    for (int run = 0; run < kRuns; ++run) {
      Quads quads[kRunQuads];
      TREADLE_UNROLL
      for (int quad = 0; quad < kRunQuads; ++quad) {
        quads[quad] = LoadPart<kStreaming>(weights.values[run * kRunQuads + quad], part, ahead);
        if (kKeptWeightBias == 0) quads[quad] ^= 0x80808080;
      }
      TREADLE_UNROLL
      for (int r = 0; r < kRows; ++r) dots[r] = DotRun(dots[r], quads, x[r * stride].values + run * kRun);
    }
    const Reals scales = (Reals)(LoadShorts(weights.scales + part * kWidth) << 16);
    TREADLE_UNROLL
    for (int r = 0; r < kRows; ++r) out[r] = ToReals(dots[r]) * scales;
  }
};

// A quad of a half is two pairs that lie a quad apart. QuantizeForInt4 brings the inputs' together.
struct Int4 {
  using Weights = Int4Group;
  static constexpr bool kHasUnits = true;

  template <bool kStreaming, int kRows>
  static TREADLE_INLINE void Dot(const InputGroup* x, int64_t stride, const Weights& weights, int part, int64_t ahead,
                                 Reals (&out)[kRows]) {
    Ints dots[kRows][kChains];
    TREADLE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      TREADLE_UNROLL
      for (int half = 0; half < kChains; ++half) dots[r][half] = Ints{} + x[r * stride].wide_corrections[half];
    }
    TREADLE_UNROLL
    for (int run = 0; run < kHalf / kRun; ++run) {
      Quads quads[kChains][kRunQuads];
      TREADLE_UNROLL
      for (int quad = 0; quad < kRunQuads; ++quad) {
        const Quads octets = LoadPart<kStreaming>(weights.levels[run * kRunQuads + quad], part, ahead);
        quads[0][quad] = (octets & 0x0f0f) | (octets << 12 & 0x0f0f0000);
        quads[1][quad] = (octets >> 16 & 0x0f0f) | (octets >> 4 & 0x0f0f0000);
      }
      TREADLE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        TREADLE_UNROLL
        for (int half = 0; half < kChains; ++half) {
          dots[r][half] = DotRun(dots[r][half], quads[half], x[r * stride].values + half * kHalf + run * kRun);
        }
      }
    }
    const Quads scales = LoadShorts(weights.scales + part * kWidth);
    const Reals first = ToReals((Ints)(scales << 24) >> 24), second = ToReals((Ints)(scales << 16) >> 24);
    TREADLE_UNROLL
    for (int r = 0; r < kRows; ++r) out[r] = FusedMulAdd(ToReals(dots[r][0]), first, ToReals(dots[r][1]) * second);
  }
};

template <typename Bits>
struct DotFormat {
  using Weights = typename Bits::Weights;
  static constexpr int kGroupLines = CeilDiv(sizeof(Weights), kCacheLine);

  const InputGroup* x;
  const char* weight;
  int64_t groups;

  int64_t RowBytes() const { return groups * sizeof(InputGroup); }
  const char* Panel(int64_t panel) const {
    return weight + panel * (Bits::kHasUnits ? Int4PanelBytes(groups) : groups * sizeof(Weights));
  }

  template <int kRows, int kPanels>
  __attribute__((noinline)) void Tile(int64_t row, int64_t panel, Lookahead ahead,
                                      F8 (&out)[kRows][kPanels * kPanelVectors]) const {
    const InputGroup* inputs = x + row * groups;
    const auto weights = [&](int p) { return reinterpret_cast<const Weights*>(Panel(panel + p)); };
    for (int p = 0; Bits::kHasUnits && p < kPanels; ++p) Fetch(weights(p) + groups, 0);
    Reals sums[kRows][kPanels * kParts] = {};
    for (int64_t group = 0; group < groups; ++group, ++inputs) {
      if (kPanels == 1) ahead.FetchGroup(sizeof(Weights));
      const int64_t distance = FetchDistance<Weights>(group, groups, Panel(1) - Panel(0));
      TREADLE_UNROLL
      for (int p = 0; p < kPanels; ++p) {
        if (kPanels > 1) Fetch(weights(p)[group].scales, distance);
        for (int part = 0; part < kParts; ++part) {
          Reals dots[kRows];
          Bits::template Dot<(kPanels > 1)>(inputs, groups, weights(p)[group], part, distance, dots);
          TREADLE_UNROLL
          for (int r = 0; r < kRows; ++r) {
            Reals& sum = sums[r][p * kParts + part];
            sum = FusedMulAdd(dots[r], inputs[r * groups].scale - Reals{}, sum);
          }
        }
      }
    }
    TREADLE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      TREADLE_UNROLL
      for (int v = 0; v < kPanels * kParts; ++v) {
        Reals sum = sums[r][v];
        if (Bits::kHasUnits)
          sum *= Read<Reals>(reinterpret_cast<const float*>(weights(v / kParts) + groups) + v % kParts * kWidth);
        std::memcpy(reinterpret_cast<char*>(out[r]) + v * sizeof sum, &sum, sizeof sum);
      }
    }
  }
};

template <typename Bits, typename Args>
void Linear(const Args& args, Team& team) {
  const DotFormat<Bits> format = {reinterpret_cast<const InputGroup*>(args.x),
                                  reinterpret_cast<const char*>(args.weight), args.groups};
  Multiply(format, args, team);
}

}  // namespace

void Quantize(const QuantizeArgs& args, Team& team) {
  QuantizeInputs(args, team, [](const Group& rounded, InputGroup& out) {
    SumChains(rounded, kGroupVectors, -kKeptWeightBias, out.wide_corrections);
    out.wide_corrections[0] += out.wide_corrections[1];
  });
}

void QuantizeForInt4(const QuantizeForInt4Args& args, Team& team) {
  QuantizeInputs(args, team, [](const Group& rounded, InputGroup& out) {
    SumChains(rounded, kGroupVectors, -kLevelBias, out.wide_corrections);
    int16_t pairs[kHalf], halves[kChains][kHalf / 2];
    std::memcpy(pairs, out.values, kGroup);
    for (int i = 0; i < kHalf / 2; ++i) halves[0][i] = pairs[2 * i], halves[1][i] = pairs[2 * i + 1];
    std::memcpy(out.values, halves, kGroup);
  });
}

void LinearInt8(const LinearInt8Args& args, Team& team) { Linear<Int8>(args, team); }

void LinearInt4(const LinearInt4Args& args, Team& team) { Linear<Int4>(args, team); }

}  // namespace treadle
