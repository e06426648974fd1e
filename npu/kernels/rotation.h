// The rotation that every quantised format applies to a group: fixed signs, then the orthonormal Hadamard matrix.
#pragma once

#include "npu/kernels/ops.h"
#include "npu/kernels/simd.h"

namespace treadle {

constexpr int kGroupVectors = kGroup / kLanes;
using Group = F8[kGroupVectors];

template <int kDistance>
TREADLE_INLINE F8 Butterfly(F8 x) {
  const F8 signs = (I8{0, 1, 2, 3, 4, 5, 6, 7} & kDistance) != 0 ? Splat(-1) : Splat(1);
  return MulAdd(x, signs, Swap<kDistance>(x));
}

// Multiplies by the matrix of ones and minus ones, which is 8 times the orthonormal one.
TREADLE_INLINE void Hadamard(Group& x) {
  TREADLE_UNROLL
  for (F8& values : x) values = Butterfly<4>(Butterfly<2>(Butterfly<1>(values)));
  TREADLE_UNROLL
  for (int distance = 1; distance < kGroupVectors; distance *= 2) {
    TREADLE_UNROLL
    for (int v = 0; v < kGroupVectors; ++v) {
      if (v & distance) continue;
      const F8 a = x[v], b = x[v + distance];
      x[v] = a + b;
      x[v + distance] = a - b;
    }
  }
}

// Loads up to kGroup values, and rotates them.
template <typename T>
TREADLE_INLINE void Rotate(const T* from, int64_t count, const float* signs, Group& x) {
  TREADLE_UNROLL
  for (int v = 0; v < kGroupVectors; ++v) {
    x[v] = Load(from + v * kLanes, count - v * kLanes) * (Load(signs + v * kLanes) * 0.125f);
  }
  Hadamard(x);
}

TREADLE_INLINE void Unrotate(const float* signs, Group& x) {
  Hadamard(x);
  for (int v = 0; v < kGroupVectors; ++v) x[v] *= Load(signs + v * kLanes) * 0.125f;
}

}  // namespace treadle
