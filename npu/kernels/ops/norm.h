#pragma once

#include <cmath>

#include "npu/kernels/vector.h"

namespace treadle {

// RMSNorm of one row, written or added to `out`, which may be `x`.
inline void NormRow(const float* x, const float* weight, float eps, int64_t width, bool add, float* out) {
  Vec squares = {};
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec values = Load(x + i, width - i);
    squares = MulAdd(values, values, squares);
  }
  const float factor = 1 / std::sqrt(SumOfLanes(squares) / width + eps);
  for (int64_t i = 0; i < width; i += kLanes) {
    const Vec normed = Load(x + i, width - i) * factor * Load(weight + i, width - i);
    Store(out + i, add ? Load(out + i, width - i) + normed : normed, width - i);
  }
}

}  // namespace treadle
