// All of AVX2's interface but the integer products, which AVX-VNNI has of its own.
#pragma once

#include <immintrin.h>

#include "npu/kernels/isa/interface.h"

namespace treadle {

TREADLE_INLINE Vec MulAdd(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
TREADLE_INLINE Vec Load(const Half* from) { return _mm256_cvtph_ps(Read<__m128i>(from)); }
TREADLE_INLINE BitVec LoadShorts(const void* from) { return (BitVec)_mm256_cvtepu16_epi32(Read<__m128i>(from)); }
TREADLE_INLINE IntVec LoadBytePairs(const int8_t* from) { return (IntVec)_mm256_cvtepi8_epi16(Read<__m128i>(from)); }

TREADLE_INLINE BitVec LookUp(const uint8_t (&table)[16], BitVec indices) {
  return (BitVec)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(Read<__m128i>(table)), (__m256i)indices);
}

// Packing works within 128 bits, so what it gives must be put back in order.
TREADLE_INLINE IntVec PackShorts(IntVec first, IntVec second) {
  return (IntVec)_mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)first, (__m256i)second), 0b11'01'10'00);
}

TREADLE_INLINE IntVec PackBytes(IntVec first, IntVec second, IntVec third, IntVec fourth) {
  const __m256i packed = _mm256_packs_epi16(_mm256_packs_epi32((__m256i)first, (__m256i)second),
                                            _mm256_packs_epi32((__m256i)third, (__m256i)fourth));
  return (IntVec)_mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

TREADLE_INLINE bool AnyReaches(Vec a, Vec b) { return _mm256_movemask_ps(_mm256_cmp_ps(a, b, _CMP_GE_OQ)); }

}  // namespace treadle
