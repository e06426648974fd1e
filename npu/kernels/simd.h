// Eight floats at a time, in the compiler's vector types. Only what they cannot say is written for each instruction
// set.
#pragma once

#include <algorithm>
#include <cstring>
#include <type_traits>

#include "npu/kernels/abi.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define TREADLE_INLINE inline __attribute__((always_inline))

// Unrolling keeps a tile's sums in registers. The portable build has too few to hold them, and compiles far faster
// without.
#ifndef TREADLE_UNROLL
#if defined(__AVX2__) || defined(__ARM_FEATURE_DOTPROD)
#define TREADLE_UNROLL _Pragma("GCC unroll 16")
#else
#define TREADLE_UNROLL
#endif
#endif

namespace treadle {

constexpr int kLanes = 8;
constexpr int kCacheLine = 64;

using F8 = float __attribute__((vector_size(32)));
using I8 = int32_t __attribute__((vector_size(32)));
using U8 = uint32_t __attribute__((vector_size(32)));
using Short8 = uint16_t __attribute__((vector_size(16)));

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Calls `body` with `count`, which is from 1 to kMost, as a compile-time constant.
template <int kMost, typename Body>
TREADLE_INLINE void WithConstant(int64_t count, Body body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return WithConstant<kMost - 1>(count, body);
  }
  body(std::integral_constant<int, kMost>{});
}

template <typename T>
TREADLE_INLINE T Read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

TREADLE_INLINE F8 Splat(float x) { return F8{x, x, x, x, x, x, x, x}; }
TREADLE_INLINE F8 Max(F8 a, F8 b) { return a > b ? a : b; }
TREADLE_INLINE F8 Min(F8 a, F8 b) { return a < b ? a : b; }
TREADLE_INLINE F8 Abs(F8 x) { return (F8)((I8)x & 0x7fffffff); }
TREADLE_INLINE F8 ToFloat(I8 x) { return __builtin_convertvector(x, F8); }
TREADLE_INLINE F8 Load(const float* from) { return Read<F8>(from); }
TREADLE_INLINE void Store(float* to, F8 x) { std::memcpy(to, &x, sizeof x); }

#ifdef __AVX2__

TREADLE_INLINE F8 MulAdd(F8 a, F8 b, F8 c) { return _mm256_fmadd_ps(a, b, c); }
TREADLE_INLINE F8 Load(const BFloat* from) { return (F8)((U8)_mm256_cvtepu16_epi32(Read<__m128i>(from)) << 16); }
TREADLE_INLINE F8 Load(const Half* from) { return _mm256_cvtph_ps(Read<__m128i>(from)); }
TREADLE_INLINE uint16_t HalfBits(float x) { return _cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT); }

#else

TREADLE_INLINE F8 MulAdd(F8 a, F8 b, F8 c) { return a * b + c; }
TREADLE_INLINE F8 Load(const BFloat* from) { return (F8)(__builtin_convertvector(Read<Short8>(from), U8) << 16); }

TREADLE_INLINE F8 Load(const Half* from) {
  const U8 bits = __builtin_convertvector(Read<Short8>(from), U8);
  const U8 finite = (U8)((F8)((bits & 0x7fff) << 13) * 0x1p112f);
  const U8 is_special = (U8)((I8)(0x7bff - (bits & 0x7fff)) >> 31);
  return (F8)(finite | (is_special & 0x7f800000) | (bits & 0x8000) << 16);
}

// For NaN, and for numbers that float16 can hold.
TREADLE_INLINE uint16_t HalfBits(float x) {
  const uint32_t bits = Read<uint32_t>(&x), sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
  if (x != x) return 0x7e00;
  if (magnitude < 0x38800000) {
    const float aligned = Read<float>(&magnitude) + 0.5f;  // The last place of 0.5 is float16's smallest step.
    return sign | (Read<uint32_t>(&aligned) & 0x7ff);
  }
  return sign | (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
}

#endif

// Out of line, so that the ragged ends of rows do not bloat every loop.
__attribute__((noinline, cold)) inline void CopyFew(void* to, const void* from, int64_t bytes) {
  if (bytes > 0) std::memcpy(to, from, bytes);
}

// Loads the first `count` lanes, at most, and zeroes the others.
template <typename T>
TREADLE_INLINE F8 Load(const T* from, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return Load(from);
  T padded[kLanes] = {};
  CopyFew(padded, from, count * int64_t{sizeof(T)});
  return Load(padded);
}

TREADLE_INLINE void Store(float* to, F8 x, int64_t count) {
  if (__builtin_expect(count >= kLanes, 1)) return Store(to, x);
  const F8 copy = x;
  CopyFew(to, &copy, count * int64_t{sizeof(float)});
}

// Lane i takes lane i ^ kDistance.
template <int kDistance>
TREADLE_INLINE F8 Swap(F8 x) {
  constexpr int d = kDistance;
#ifdef __clang__
  return __builtin_shufflevector(x, x, 0 ^ d, 1 ^ d, 2 ^ d, 3 ^ d, 4 ^ d, 5 ^ d, 6 ^ d, 7 ^ d);
#else
  return __builtin_shuffle(x, I8{0, 1, 2, 3, 4, 5, 6, 7} ^ d);
#endif
}

TREADLE_INLINE float SumOfLanes(F8 x) {
  x += Swap<4>(x);
  x += Swap<2>(x);
  return x[0] + x[1];
}

TREADLE_INLINE float MaxOfLanes(F8 x) {
  x = Max(x, Swap<4>(x));
  x = Max(x, Swap<2>(x));
  return Max(x, Swap<1>(x))[0];
}

// Adding this to a float below 2^22 rounds it to the nearest integer, which then fills the low bits.
constexpr float kRounder = 0x1.8p23f;

TREADLE_INLINE F8 Round(F8 x) { return x + kRounder - kRounder; }
TREADLE_INLINE F8 Clamp(F8 x, float least, float most) { return Min(Max(x, Splat(least)), Splat(most)); }

// Relative error under 3e-7. Exactly 1 at 0; exactly 0 below -80; stops growing at 88.
TREADLE_INLINE F8 Exp(F8 x) {
  const F8 bounded = Min(Splat(88.f), x);
  const F8 shifted = MulAdd(bounded, Splat(1.44269504f), Splat(kRounder));
  const F8 exponent = shifted - kRounder;
  // ln 2 in two parts, the first short enough for an exact product.
  const F8 rest = MulAdd(exponent, Splat(-1.42860682e-6f), MulAdd(exponent, Splat(-0.693145752f), bounded));
  constexpr float kTerms[] = {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};
  F8 series = Splat(1.f / 720);
#pragma GCC unroll 6
  for (float term : kTerms) series = MulAdd(series, rest, Splat(term));
  return x < -80.f ? F8{} : series * (F8)(((U8)shifted + 127) << 23);
}

TREADLE_INLINE F8 Sigmoid(F8 x) { return 1.f / (1.f + Exp(-x)); }

// cap * tanh(x / cap)
TREADLE_INLINE F8 Capped(F8 x, float cap) { return cap - 2 * cap / (Exp(x * (2 / cap)) + 1.f); }

}  // namespace treadle
