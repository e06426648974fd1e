// The inner loop of every float product: unquantised weights, attention's scores and its weighted values.
#pragma once

#include "npu/kernels/linear.h"

namespace treadle {

// sums[r] += rows[r][offset + k] * panels[p][k], for k from 0 up to `depth`, in that order. A panel is [depth, kPanel].
//
// Several panels mean few rows, and a product that waits for memory. It fetches as much of each of `later` as it reads
// of a panel, a little at a time: a burst of prefetches would stall the arithmetic, and then the memory in turn.
template <int kRows, int kPanels, typename T>
TREADLE_INLINE void Accumulate(const float* const* rows, int64_t offset, const T* const* panels, const T* const* later,
                               int64_t depth, F8 (&sums)[kRows][kPanels * kPanelVectors]) {
  for (int64_t k = 0; k < depth; ++k) {
    if constexpr (kPanels == 1) {
      const F8 low = Load(panels[0] + k * kPanel), high = Load(panels[0] + k * kPanel + kLanes);
      TREADLE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const F8 x = Splat(rows[r][offset + k]);
        sums[r][0] = MulAdd(x, low, sums[r][0]);
        sums[r][1] = MulAdd(x, high, sums[r][1]);
      }
    } else {
      TREADLE_UNROLL
      for (int p = 0; p < kPanels; ++p) __builtin_prefetch(later[p] + k * kPanel);
      // With few rows it is they that stay in registers.
      TREADLE_UNROLL
      for (int v = 0; v < kPanels * kPanelVectors; ++v) {
        const F8 weights = Load(panels[v / 2] + k * kPanel + v % 2 * kLanes);
        TREADLE_UNROLL
        for (int r = 0; r < kRows; ++r) sums[r][v] = MulAdd(Splat(rows[r][offset + k]), weights, sums[r][v]);
      }
    }
  }
}

template <int kRows, int kVectors>
TREADLE_INLINE void Copy(const F8 (&from)[kRows][kVectors], F8 (&to)[kRows][kVectors]) {
  TREADLE_UNROLL
  for (int r = 0; r < kRows; ++r) {
    TREADLE_UNROLL
    for (int v = 0; v < kVectors; ++v) to[r][v] = from[r][v];
  }
}

}  // namespace treadle
