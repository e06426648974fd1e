// Rounds a rotated group to int8, within the bounds of int8.h.
#pragma once

#include "npu/kernels/formats/int8.h"
#include "npu/kernels/formats/rotation.h"

namespace treadle {

using GroupBytes = IntVec[kGroup / sizeof(IntVec)];

// The largest lane is the largest value of the group or, in inputs, of a sum of two neighbours.
template <bool kIsInput>
TREADLE_INLINE Vec Peaks(const Group& x) {
  Vec peaks = Splat(1e-30f);
  TREADLE_UNROLL
  for (const Vec& values : x) {
    peaks = Max(peaks, kIsInput ? Max(Abs(values), Abs(values + Swap<1>(values))) : Abs(values));
  }
  return peaks;
}

// The largest lane is the largest squared norm of a chain of x * factor.
TREADLE_INLINE Vec ChainSquares(const Group& x, float factor) {
  constexpr int kRunVectors = kRun / kLanes;
  Vec squares[kRuns];
  TREADLE_UNROLL
  for (int v = 0; v < kGroupVectors; ++v) {
    const Vec unit = x[v] * factor;
    squares[v / kRunVectors] = v % kRunVectors ? MulAdd(unit, unit, squares[v / kRunVectors]) : unit * unit;
  }
  // A chain is two neighbouring lanes of every four.
  const auto chains = [&](int run) { return Fold<4>(FoldBoth<1>(squares[run], squares[run + 1], kSum), kSum); };
  return Max(chains(0), chains(2));
}

// The smallest scale that keeps the bounds, from a group's peak and the largest of its ChainSquares over that peak.
// Squares of the group itself could overflow or vanish. NaN if it is not finite, so that the fault shows in the
// product.
template <bool kIsInput>
TREADLE_INLINE Vec Scale(Vec peak, Vec squares) {
  // Each bound, less what rounding can add (1 to a pair's sum, sqrt(8) / 2 to a norm) and these floats' own error.
  constexpr float kNorm = (kIsInput ? kMostInputNorm : kMostWeightNorm) - 1.42f, kValue = 126.999f;
  return peak * Max(Splat(1 / kValue), Sqrt(squares) * (1 / kNorm));
}

// Rounds x * inverse.
TREADLE_INLINE void RoundToBytes(const Group& x, float inverse, GroupBytes& bytes) {
  const auto rounded = [&](int v) { return RoundToInt(x[v] * inverse); };
  TREADLE_UNROLL
  for (int v = 0; v < kGroupVectors; v += 4) {
    bytes[v / 4] = PackBytes(rounded(v), rounded(v + 1), rounded(v + 2), rounded(v + 3));
  }
}

}  // namespace treadle
