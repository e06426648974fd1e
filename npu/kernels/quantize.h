// Rounds a rotated group to int8, within the bounds of int8_format.h.
#pragma once

#include <cmath>

#include "npu/kernels/int8_format.h"
#include "npu/kernels/rotation.h"
#include "npu/kernels/team.h"

namespace treadle {

constexpr int kRunVectors = kRun / kLanes;

// Lanes 0 and 2 of the result are the totals of the two chains.
TREADLE_INLINE F8 SumChains(F8 x) {
  x += Swap<4>(x);
  return x + Swap<1>(x);
}

// The smallest scale that keeps the bounds. NaN if the group is not finite, so that the fault shows in the product.
template <bool kIsInput>
TREADLE_INLINE float Scale(const Group& x) {
  F8 peaks = Splat(1e-30f);
  TREADLE_UNROLL
  for (const F8& values : x) {
    peaks = Max(peaks, kIsInput ? Max(Abs(values), Abs(values + Swap<1>(values))) : Abs(values));
  }
  const float peak = MaxOfLanes(peaks), inverse = 1 / peak;  // Squares of x itself could overflow or vanish.
  F8 squares[kRuns] = {}, most_squares = {};
  TREADLE_UNROLL
  for (int v = 0; v < kGroupVectors; ++v) {
    const F8 unit = x[v] * inverse;
    squares[v / kRunVectors] = MulAdd(unit, unit, squares[v / kRunVectors]);
  }
  for (const F8& run : squares) most_squares = Max(most_squares, SumChains(run));
  // Each bound, less what rounding can add (1 to a pair's sum, sqrt(8) / 2 to a norm) and these floats' own error.
  constexpr float kNorm = (kIsInput ? kMostInputNorm : kMostWeightNorm) - 1.42f, kValue = 126.999f;
  return peak * std::max(std::sqrt(MaxOfLanes(most_squares)) * (1 / kNorm), 1 / kValue);
}

// Rounds x / scale. Leaves the rounded values in x.
TREADLE_INLINE void RoundToBytes(Group& x, float scale, int8_t* bytes) {
  const float inverse = 1 / scale;
  I8 rounded[kGroupVectors];
  TREADLE_UNROLL
  for (int v = 0; v < kGroupVectors; ++v) {
    rounded[v] = (I8)((U8)(x[v] * inverse + kRounder) - (U8)Splat(kRounder));
    x[v] = ToFloat(rounded[v]);
  }
#ifdef __AVX2__
  for (int half = 0; half < 2; ++half) {
    const __m256i* words = reinterpret_cast<const __m256i*>(rounded) + 4 * half;
    const __m256i packed =
        _mm256_packs_epi16(_mm256_packs_epi32(words[0], words[1]), _mm256_packs_epi32(words[2], words[3]));
    const __m256i ordered = _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
    std::memcpy(bytes + half * sizeof ordered, &ordered, sizeof ordered);
  }
#else
  for (int i = 0; i < kGroup; ++i) bytes[i] = rounded[i / kLanes][i % kLanes];
#endif
}

// For each chain, `factor` times the sum of its whole numbers in `count` vectors, modulo 2^bits of T.
template <typename T>
TREADLE_INLINE void SumChains(const F8* rounded, int count, int factor, T (&out)[kChains]) {
  F8 lanes = rounded[0];
  TREADLE_UNROLL
  for (int v = 1; v < count; ++v) lanes += rounded[v];
  const U8 sums = (U8)(SumChains(lanes) + kRounder) - (U8)Splat(kRounder);
  out[0] = sums[0] * factor;
  out[1] = sums[2] * factor;
}

// The body of the quantize kernels. `finish(rounded, out)` adds what the product that reads the group needs.
template <typename Args, typename Finish>
void QuantizeInputs(const Args& args, Team& team, Finish finish) {
  team.ForEach(*args.rows, [&](int64_t row) {
    InputGroup* out = reinterpret_cast<InputGroup*>(args.out) + row * args.groups;
    for (int64_t column = 0; column < args.width; column += kGroup, ++out) {
      Group x;
      Rotate(args.x + row * args.width + column, args.width - column, args.signs, x);
      out->scale = Scale<true>(x);
      RoundToBytes(x, out->scale, out->values);
      finish(x, *out);
    }
  });
}

}  // namespace treadle
