// Rounds a rotated group to int8, within the bounds of int8.h.
#pragma once

#include <cmath>

#include "npu/kernels/formats/int8.h"
#include "npu/kernels/formats/rotation.h"

namespace treadle {

using GroupBytes = IntVec[kGroup / sizeof(IntVec)];

// The smallest scale that keeps the bounds. NaN if the group is not finite, so that the fault shows in the product.
template <bool kIsInput>
TREADLE_INLINE float Scale(const Group& x) {
  constexpr int kRunVectors = kRun / kLanes;
  Vec peaks = Splat(1e-30f);
  TREADLE_UNROLL
  for (const Vec& values : x) {
    peaks = Max(peaks, kIsInput ? Max(Abs(values), Abs(values + Swap<1>(values))) : Abs(values));
  }
  const float peak = MaxOfLanes(peaks), inverse = 1 / peak;  // Squares of x itself could overflow or vanish.
  Vec most_squares = {};
  TREADLE_UNROLL
  for (int run = 0; run < kRuns; ++run) {
    Vec squares = {};
    TREADLE_UNROLL
    for (int v = run * kRunVectors; v < (run + 1) * kRunVectors; ++v) {
      const Vec unit = x[v] * inverse;
      squares = MulAdd(unit, unit, squares);
    }
    // A chain is two neighbouring lanes of every four.
    most_squares = Max(most_squares, Fold<4>(squares + Swap<1>(squares), kSum));
  }
  // Each bound, less what rounding can add (1 to a pair's sum, sqrt(8) / 2 to a norm) and these floats' own error.
  constexpr float kNorm = (kIsInput ? kMostInputNorm : kMostWeightNorm) - 1.42f, kValue = 126.999f;
  return peak * std::max(std::sqrt(Fold<2, 4>(most_squares, kMax)[0]) * (1 / kNorm), 1 / kValue);
}

// Rounds x / scale.
TREADLE_INLINE void RoundToBytes(const Group& x, float scale, GroupBytes& bytes) {
  const float inverse = 1 / scale;
  const auto rounded = [&](int v) { return RoundToInt(x[v] * inverse); };
  TREADLE_UNROLL
  for (int v = 0; v < kGroupVectors; v += 4) {
    bytes[v / 4] = PackBytes(rounded(v), rounded(v + 1), rounded(v + 2), rounded(v + 3));
  }
}

}  // namespace treadle
