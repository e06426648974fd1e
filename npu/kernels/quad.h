// The step that int8 and int4 products repeat, where the processor has no dot product of bytes: a quad of inputs times
// a panel's unsigned weights, added in 16 bits.
#pragma once

#include "npu/kernels/int8_format.h"
#include "npu/kernels/linear.h"

namespace treadle {

#ifdef __AVX2__

// `low` and `high` are the panel's two vectors, and `sums` has one for each.
TREADLE_INLINE void AddQuad(const int8_t* quad, __m256i low, __m256i high, __m256i* sums) {
  const __m256i inputs = _mm256_set1_epi32(Read<int32_t>(quad));
  // The empty statements stop the compiler from regrouping the sums, which spills every register.
  sums[0] = _mm256_add_epi16(sums[0], _mm256_maddubs_epi16(low, inputs));
  asm volatile("" : "+x"(sums[0]));
  sums[1] = _mm256_add_epi16(sums[1], _mm256_maddubs_epi16(high, inputs));
  asm volatile("" : "+x"(sums[1]));
}

#else

using Words = uint16_t __attribute__((vector_size(16)));
constexpr int kParts = kPanel * kQuad / sizeof(Words);  // Of a panel.

TREADLE_INLINE Words SplatPair(const void* pair) {
  using Pairs = uint32_t __attribute__((vector_size(16)));
  return (Words)(Pairs{} + Read<uint32_t>(pair));
}

// `weights(part)` gives a byte for each weight.
template <typename Weights>
TREADLE_INLINE void AddQuad(const int8_t* quad, Weights weights, Words (&sums)[kParts]) {
  const Words inputs = SplatPair(quad);
  const Words even = ((inputs & 0xff) ^ 0x80) - 0x80, odd = ((inputs >> 8) ^ 0x80) - 0x80;
  for (int part = 0; part < kParts; ++part) {
    const Words bytes = weights(part);
    sums[part] += (bytes & 0xff) * even + (bytes >> 8) * odd;
  }
}

#endif

}  // namespace treadle
