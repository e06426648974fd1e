// The inner loop of attention's two products, and of those with unquantised weights.
#pragma once

#include "npu/kernels/formats/pages.h"

namespace treadle {

// The most rows in any product's tile.
constexpr int kTileRows = 6;

// Floats are multiplied one at a time, and integers in pairs, which is twice as fast.
TREADLE_INLINE IntVec Load(const int16_t* pairs) { return Read<IntVec>(pairs); }
TREADLE_INLINE IntVec Load(const int8_t* pairs) { return LoadBytePairs(pairs); }
TREADLE_INLINE Vec Broadcast(const float* x) { return Splat(*x); }
TREADLE_INLINE IntVec Broadcast(const int16_t* pair) { return SplatInt(Read<int32_t>(pair)); }
TREADLE_INLINE IntVec MulAdd(IntVec a, IntVec b, IntVec c) { return AddPairs(c, a, b); }

// sums[r] += rows[r][k] * panels[p][k], for k from `begin` up to `end`, in that order. A panel is [depth, kPanel], or
// for integers [depth / 2, kPanel, 2], and its pointer is to `begin`.
//
// With kFetches it asks for as much of each of `later` as it reads of a panel, a little at a time: a burst of
// prefetches would stall the arithmetic, and then the memory in turn.
template <bool kFetches, int kRows, int kVectors, typename Row, typename T, typename Sum>
TREADLE_INLINE void Accumulate(const Row* const* rows, int64_t begin, int64_t end, const T* const* panels,
                               const T* const* later, Sum (&sums)[kRows][kVectors]) {
  constexpr int kHeld = std::min(kRows, kVectors), kPassing = std::max(kRows, kVectors);
  constexpr int kFetched = kFetches * kVectors / kPanelVectors;
  for (int64_t k = 0; k < end - begin; k += kPacked<T>) {
    const auto weights = [&](int v) {
      return Load(panels[v / kPanelVectors] + k * kPanel + v % kPanelVectors * kLanes * kPacked<T>);
    };
    TREADLE_UNROLL
    for (int p = 0; p < kFetched; ++p) __builtin_prefetch(later[p] + k * kPanel, 0, 2);
    // The side that has fewer stays in registers.
    Sum held[kHeld];
    TREADLE_UNROLL
    for (int i = 0; i < kHeld; ++i) {
      held[i] = kRows < kVectors ? Broadcast(rows[i] + begin + k) : weights(i);
    }
    TREADLE_UNROLL
    for (int j = 0; j < kPassing; ++j) {
      const Sum passing = kRows < kVectors ? weights(j) : Broadcast(rows[j] + begin + k);
      TREADLE_UNROLL
      for (int i = 0; i < kHeld; ++i) {
        Sum& sum = kRows < kVectors ? sums[i][j] : sums[j][i];
        sum = MulAdd(held[i], passing, sum);
      }
    }
  }
}

// `= {}` would clear the sums in memory, and then keep them there.
template <int kRows, int kVectors, typename Sum>
TREADLE_INLINE void Clear(Sum (&sums)[kRows][kVectors]) {
  TREADLE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    TREADLE_UNROLL
    for (int v = 0; v < kVectors; ++v) sums[r][v] = Sum{};
  }
}

}  // namespace treadle
