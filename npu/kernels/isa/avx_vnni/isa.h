// AVX2 with AVX-VNNI's dot products, as in Intel's laptop processors since Alder Lake.
#pragma once

namespace treadle {
constexpr int kLanes = 8, kSumRegisters = 12;
constexpr bool kWideQuads = true, kSignedWeights = false;
}  // namespace treadle

#include "npu/kernels/isa/avx2/common.h"

namespace treadle {

TREADLE_INLINE IntVec AddPairs(IntVec sums, IntVec a, IntVec b) {
  return (IntVec)_mm256_dpwssd_avx_epi32((__m256i)sums, (__m256i)a, (__m256i)b);
}

TREADLE_INLINE IntVec AddQuads(IntVec sums, BitVec weights, IntVec inputs) {
  return (IntVec)_mm256_dpbusd_avx_epi32((__m256i)sums, (__m256i)weights, (__m256i)inputs);
}

}  // namespace treadle
