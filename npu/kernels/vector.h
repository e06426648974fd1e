// Arithmetic on registers of any width, from the compiler's vector types and what isa/interface.h declares.
#pragma once

#include <algorithm>
#include <type_traits>
#include <utility>

// TREADLE_ISA names a folder of isa/.
#define TREADLE_QUOTED(path) #path
// clang-format off
#define TREADLE_HEADER_OF(folder) TREADLE_QUOTED(npu/kernels/isa/folder/isa.h)
// clang-format on
#include TREADLE_HEADER_OF(TREADLE_ISA)

namespace treadle {

constexpr int kCacheLine = 64;

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Calls `body` with `count`, which is from kLeast to kMost, as a compile-time constant.
template <int kMost, int kLeast = 1, typename Body>
TREADLE_INLINE void WithConstant(int64_t count, Body body) {
  if constexpr (kMost > kLeast) {
    if (count < kMost) return WithConstant<kMost - 1, kLeast>(count, body);
  }
  body(Constant<kMost>{});
}

template <int... kIndices>
constexpr IntVec Count(std::integer_sequence<int, kIndices...>) {
  return IntVec{kIndices...};
}

constexpr IntVec kLaneIndices = Count(std::make_integer_sequence<int, kLanes>{});

TREADLE_INLINE Vec Splat(float x) { return x - Vec{}; }
TREADLE_INLINE IntVec SplatInt(int32_t x) { return x + IntVec{}; }
TREADLE_INLINE Vec Max(Vec a, Vec b) { return a > b ? a : b; }
TREADLE_INLINE Vec Min(Vec a, Vec b) { return a < b ? a : b; }
TREADLE_INLINE Vec Abs(Vec x) { return (Vec)((IntVec)x & 0x7fffffff); }
TREADLE_INLINE Vec ToFloat(IntVec x) { return __builtin_convertvector(x, Vec); }
TREADLE_INLINE Vec ToFloat(Vec x) { return x; }
TREADLE_INLINE Vec Load(const float* from) { return Read<Vec>(from); }
TREADLE_INLINE Vec Load(const BFloat* from) { return (Vec)(LoadShorts(from) << 16); }
TREADLE_INLINE void Store(float* to, Vec x) { Write(to, x); }

// The signed halves of each lane.
TREADLE_INLINE IntVec LowShorts(IntVec x) { return (IntVec)((BitVec)x << 16) >> 16; }
TREADLE_INLINE IntVec HighShorts(IntVec x) { return x >> 16; }

// Out of line, so that the ragged ends of rows do not bloat every loop.
template <typename T>
__attribute__((noinline, cold)) Vec LoadFew(const T* from, int64_t count) {
  T padded[kLanes] = {};
  if (count > 0) std::memcpy(padded, from, count * sizeof(T));
  return Load(padded);
}

__attribute__((noinline, cold)) inline void StoreFew(float* to, Vec x, int64_t count) {
  if (count > 0) std::memcpy(to, &x, count * sizeof(float));
}

// Loads the first `count` lanes, at most, and zeroes the others.
template <typename T>
TREADLE_INLINE Vec Load(const T* from, int64_t count) {
  return __builtin_expect(count >= kLanes, 1) ? Load(from) : LoadFew(from, count);
}

TREADLE_INLINE void Store(float* to, Vec x, int64_t count) {
  __builtin_expect(count >= kLanes, 1) ? Store(to, x) : StoreFew(to, x, count);
}

// Element i takes element Order::Source(i) of `a` and `b` laid end to end. `Mask` has integers of the elements' size.
template <typename Order, typename Mask, typename V, int... kIndices>
TREADLE_INLINE V Shuffle(V a, V b, std::integer_sequence<int, kIndices...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Order::Source(kIndices)...);
#else
  return __builtin_shuffle(a, b, Mask{Order::Source(kIndices)...});
#endif
}

template <typename Order, typename Mask = IntVec, typename V>
TREADLE_INLINE V Shuffle(V a, V b) {
  return Shuffle<Order, Mask>(a, b, std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

template <int kDistance>
struct Swapped {
  static constexpr int Source(int lane) { return lane ^ kDistance; }
};

// Lane i takes lane i ^ kDistance.
template <int kDistance, typename V>
TREADLE_INLINE V Swap(V x) {
  return Shuffle<Swapped<kDistance>>(x, x);
}

// Combines the lanes that lie kNearest, 2 * kNearest and so on apart, short of kEnd. Each of them gets the result.
template <int kNearest = 1, int kEnd = kLanes, typename V, typename Combine>
TREADLE_INLINE V Fold(V x, Combine combine) {
  if constexpr (kNearest < std::min(kEnd, kLanes)) {
    return Fold<2 * kNearest, kEnd>(combine(x, Swap<kNearest>(x)), combine);
  } else {
    return x;
  }
}

template <int kDistance, bool kSecond>
struct Paired {
  static constexpr int Source(int lane) {
    return (lane & kDistance ? kLanes - kDistance : 0) + lane + kSecond * kDistance;
  }
};

// One stage of Fold for two vectors at once. Of two lanes kDistance apart, the first gets a's result and the other b's.
template <int kDistance, typename Combine>
TREADLE_INLINE Vec FoldBoth(Vec a, Vec b, Combine combine) {
  return combine(Shuffle<Paired<kDistance, false>>(a, b), Shuffle<Paired<kDistance, true>>(a, b));
}

// Lane i gets the Fold of x[i], for less than half of the work.
template <int kCount = kLanes, typename Combine>
TREADLE_INLINE Vec FoldEach(const Vec* x, Combine combine) {
  if constexpr (kCount == 1) {
    return *x;
  } else {
    constexpr int kPart = kCount / 2;
    return FoldBoth<kPart>(FoldEach<kPart>(x, combine), FoldEach<kPart>(x + kPart, combine), combine);
  }
}

constexpr auto kSum = [](auto a, auto b) { return a + b; };
constexpr auto kMax = [](Vec a, Vec b) { return Max(a, b); };
constexpr auto kMin = [](Vec a, Vec b) { return Min(a, b); };

TREADLE_INLINE float SumOfLanes(Vec x) { return Fold(x, kSum)[0]; }
TREADLE_INLINE float MaxOfLanes(Vec x) { return Fold(x, kMax)[0]; }

TREADLE_INLINE Vec Sqrt(Vec x) {
  Vec roots;
  TREADLE_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) roots[lane] = __builtin_sqrtf(x[lane]);
  return roots;
}

// Adding this to a float below 2^22 rounds it to the nearest integer, which then fills the low bits.
constexpr float kRounder = 0x1.8p23f;

TREADLE_INLINE Vec Round(Vec x) { return x + kRounder - kRounder; }
TREADLE_INLINE IntVec RoundToInt(Vec x) { return (IntVec)((BitVec)(x + kRounder) - (BitVec)Splat(kRounder)); }
TREADLE_INLINE Vec Clamp(Vec x, float least, float most) { return Min(Max(x, Splat(least)), Splat(most)); }

// The highest power's coefficient comes first.
template <int kCount>
TREADLE_INLINE Vec Polynomial(Vec x, const float (&terms)[kCount]) {
  Vec sum = Splat(terms[0]);
#pragma GCC unroll 8
  for (int i = 1; i < kCount; ++i) sum = MulAdd(sum, x, Splat(terms[i]));
  return sum;
}

// Relative error under 3e-7. Exactly 1 at 0; exactly 0 below -80; stops growing at 88.
TREADLE_INLINE Vec Exp(Vec x) {
  const Vec bounded = Min(Splat(88.f), x);
  const Vec shifted = MulAdd(bounded, Splat(1.44269504f), Splat(kRounder));
  const Vec exponent = shifted - kRounder;
  // ln 2 in two parts, the first short enough for an exact product.
  const Vec rest = MulAdd(exponent, Splat(-1.42860682e-6f), MulAdd(exponent, Splat(-0.693145752f), bounded));
  const Vec series = Polynomial(rest, {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f});
  return x < -80.f ? Vec{} : series * (Vec)(((BitVec)shifted + 127) << 23);
}

// 2^x, for x up to 0. Exactly 1 at 0, and exactly 0 below -60. Relative error under 3e-7, or if rough 1.1e-4.
template <bool kRough = false>
TREADLE_INLINE Vec Exp2(Vec x) {
  const Vec shifted = x + (kRounder + 127), rest = x - (shifted - (kRounder + 127));
  const Vec series = kRough ? Polynomial(rest, {0.05500893f, 0.24221097f, 0.69328293f, 1.f})
                            : Polynomial(rest, {1.5403530e-4f, 1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 0.24022651f,
                                                0.69314718f, 1.f});
  return x < -60.f ? Vec{} : series * (Vec)((BitVec)shifted << 23);
}

TREADLE_INLINE Vec Sigmoid(Vec x) { return 1.f / (1.f + Exp(-x)); }

// log(1 + e^x). The logarithm is twice an inverse hyperbolic tangent, of no more than a third.
TREADLE_INLINE Vec Softplus(Vec x) {
  const Vec small = Exp(-Abs(x)), z = small / (2.f + small);
  return Max(Vec{}, x) + z * Polynomial(z * z, {2.f / 13, 2.f / 11, 2.f / 9, 2.f / 7, 2.f / 5, 2.f / 3, 2.f});
}

// cap * tanh(x / cap)
TREADLE_INLINE Vec Capped(Vec x, float cap) { return cap - 2 * cap / (Exp(x * (2 / cap)) + 1.f); }

}  // namespace treadle
