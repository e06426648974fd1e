// AVX-512 with VNNI.
#pragma once

#include <immintrin.h>

namespace treadle {
constexpr int kLanes = 16, kSumRegisters = 24;
constexpr bool kWideQuads = true, kSignedWeights = false;
}  // namespace treadle

#include "npu/kernels/isa/interface.h"

namespace treadle {

// GCC 12 warns of the undefined lanes in some unmasked intrinsics. With every lane on, the instruction is the same.
constexpr __mmask16 kAllLanes = 0xffff;

TREADLE_INLINE Vec MulAdd(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

// Given the intrinsics, GCC copies every sum to another register and back.
TREADLE_INLINE IntVec AddPairs(IntVec sums, IntVec a, IntVec b) {
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

TREADLE_INLINE IntVec AddQuads(IntVec sums, BitVec weights, IntVec inputs) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(inputs));
  return sums;
}

TREADLE_INLINE Vec Load(const Half* from) { return _mm512_maskz_cvtph_ps(kAllLanes, Read<__m256i>(from)); }

TREADLE_INLINE BitVec LoadShorts(const void* from) {
  return (BitVec)_mm512_maskz_cvtepu16_epi32(kAllLanes, Read<__m256i>(from));
}

TREADLE_INLINE IntVec LoadBytePairs(const int8_t* from) { return (IntVec)_mm512_cvtepi8_epi16(Read<__m256i>(from)); }

TREADLE_INLINE BitVec LookUp(const uint8_t (&table)[16], BitVec indices) {
  return (BitVec)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(kAllLanes, Read<__m128i>(table)), (__m512i)indices);
}

// Packing works within 128 bits, so what it gives must be put back in order.
TREADLE_INLINE IntVec PackShorts(IntVec first, IntVec second) {
  const IntVec order = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  const __m512i packed = _mm512_packs_epi32((__m512i)first, (__m512i)second);
  return (IntVec)_mm512_maskz_permutexvar_epi32(kAllLanes, (__m512i)order, packed);
}

TREADLE_INLINE IntVec PackBytes(IntVec first, IntVec second, IntVec third, IntVec fourth) {
  const IntVec order = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  const __m512i packed = _mm512_packs_epi16(_mm512_packs_epi32((__m512i)first, (__m512i)second),
                                            _mm512_packs_epi32((__m512i)third, (__m512i)fourth));
  return (IntVec)_mm512_maskz_permutexvar_epi32(kAllLanes, (__m512i)order, packed);
}

TREADLE_INLINE bool AnyReaches(Vec a, Vec b) { return _mm512_cmp_ps_mask(a, b, _CMP_GE_OQ); }

}  // namespace treadle
