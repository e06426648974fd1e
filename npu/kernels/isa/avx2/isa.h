// AVX2, with FMA and F16C.
#pragma once

namespace treadle {
constexpr int kLanes = 8, kSumRegisters = 12;
constexpr bool kWideQuads = false, kSignedWeights = false;
}  // namespace treadle

#include "npu/kernels/isa/avx2/common.h"

namespace treadle {

// Stops the compiler from regrouping a tile's additions, which spills every register.
TREADLE_INLINE IntVec InOrder(IntVec sums) {
  asm volatile("" : "+x"(sums));
  return sums;
}

TREADLE_INLINE IntVec AddPairs(IntVec sums, IntVec a, IntVec b) {
  return InOrder(sums + (IntVec)_mm256_madd_epi16((__m256i)a, (__m256i)b));
}

TREADLE_INLINE IntVec AddQuads(IntVec sums, BitVec weights, IntVec inputs) {
  return InOrder((IntVec)_mm256_add_epi16((__m256i)sums, _mm256_maddubs_epi16((__m256i)weights, (__m256i)inputs)));
}

}  // namespace treadle
