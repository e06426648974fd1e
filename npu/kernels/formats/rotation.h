// The rotation that every quantised format applies to a group: fixed signs, then the orthonormal Hadamard matrix.
#pragma once

#include "npu/kernels/ops.h"
#include "npu/kernels/vector.h"

namespace treadle {

constexpr int kGroupVectors = kGroup / kLanes;
using Group = Vec[kGroupVectors];

// The stages of the Hadamard transform that stay inside a vector, from kDistance on.
template <int kDistance = 1>
TREADLE_INLINE Vec Butterflies(Vec x) {
  if constexpr (kDistance < kLanes) {
    const Vec signs = (kLaneIndices & kDistance) != 0 ? Splat(-1) : Splat(1);
    return Butterflies<2 * kDistance>(MulAdd(x, signs, Swap<kDistance>(x)));
  } else {
    return x;
  }
}

// Multiplies by the matrix of ones and minus ones, which is 8 times the orthonormal one.
TREADLE_INLINE void Hadamard(Group& x) {
  TREADLE_UNROLL
  for (Vec& values : x) values = Butterflies(values);
  TREADLE_UNROLL
  for (int distance = 1; distance < kGroupVectors; distance *= 2) {
    TREADLE_UNROLL
    for (int v = 0; v < kGroupVectors; ++v) {
      if (v & distance) continue;
      const Vec a = x[v], b = x[v + distance];
      x[v] = a + b;
      x[v + distance] = a - b;
    }
  }
}

// Loads up to kGroup values, and zeroes the others.
template <typename T>
TREADLE_INLINE void LoadGroup(const T* from, int64_t count, Group& x) {
  T padded[kGroup];
  if (__builtin_expect(count < kGroup, 0)) {
    std::fill(std::copy_n(from, count, padded), padded + kGroup, T{});
    from = padded;
  }
  TREADLE_UNROLL
  for (int v = 0; v < kGroupVectors; ++v) x[v] = Load(from + v * kLanes);
}

TREADLE_INLINE void Rotate(const float* signs, Group& x) {
  TREADLE_UNROLL
  for (int v = 0; v < kGroupVectors; ++v) x[v] *= Load(signs + v * kLanes) * 0.125f;
  Hadamard(x);
}

template <typename T>
TREADLE_INLINE void Rotate(const T* from, int64_t count, const float* signs, Group& x) {
  LoadGroup(from, count, x);
  Rotate(signs, x);
}

TREADLE_INLINE void Unrotate(const float* signs, Group& x) {
  Hadamard(x);
  for (int v = 0; v < kGroupVectors; ++v) x[v] *= Load(signs + v * kLanes) * 0.125f;
}

}  // namespace treadle
