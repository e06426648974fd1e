// What becomes of a product's sums: the bias, the scale, and then a gate or the residual.
#pragma once

#include "npu/kernels/formats/panel.h"

namespace treadle {

struct LinearOutput {
  const float* bias;
  float scale;
  Epilogue epilogue;
  float* out;
  int64_t width, stride;

  bool IsGated() const { return epilogue == Epilogue::kSiluGated || epilogue == Epilogue::kGeluGated; }
  int64_t Column(int64_t panel) const { return panel * (IsGated() ? kGatedRows : kPanel); }

  // Asks for what Write will touch, which a tile then has time to wait for.
  TREADLE_INLINE void Fetch(int64_t first_row, int rows, int64_t panel, int panels) const {
    for (int64_t row = first_row; row < first_row + rows; ++row) {
      for (int p = 0; p < panels; ++p) __builtin_prefetch(out + row * stride + Column(panel + p), 1);
    }
  }

  template <int kVectors>
  __attribute__((noinline)) void Write(int64_t first_row, int rows, int64_t panel, const Vec (*sums)[kVectors]) const {
    const LinearOutput own = *this;  // Which no store can change.
    const int64_t left = width - Column(panel);
    Vec biases[kVectors];
    for (int v = 0; v < kVectors; ++v) biases[v] = bias ? Load(bias + panel * kPanel + v * kLanes) : Vec{};
    float* to = out + first_row * stride + Column(panel);
    for (int r = 0; r < rows; ++r, to += own.stride) {
      const auto value = [&](int v) { return (sums[r][v] + biases[v]) * own.scale; };
      TREADLE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* at = to + v * kLanes;
        const int64_t count = left - v * kLanes;
        if (own.IsGated()) {
          if (v < kVectors / 2) Store(at, own.Gated(value, v), count);
        } else {
          Store(at, own.epilogue == Epilogue::kAdd ? value(v) + Load(at, count) : value(v), count);
        }
      }
    }
  }

  template <int kFirst>
  struct HalvesOfPanels {
    static constexpr int Source(int lane) { return kFirst + lane / kGatedRows * kPanel + lane % kGatedRows; }
  };

  // Vector `v` of the gated outputs.
  template <typename Value>
  TREADLE_INLINE Vec Gated(Value value, int v) const {
    Vec gate, up;
    if constexpr (kLanes > kGatedRows) {
      gate = Shuffle<HalvesOfPanels<0>>(value(2 * v), value(2 * v + 1));
      up = Shuffle<HalvesOfPanels<kGatedRows>>(value(2 * v), value(2 * v + 1));
    } else {
      const int first = HalvesOfPanels<0>::Source(v * kLanes) / kLanes;
      gate = value(first);
      up = value(first + kGatedRows / kLanes);
    }
    // GELU's tanh form is also x * sigmoid(something).
    const Vec exponent = epilogue == Epilogue::kSiluGated ? gate : gate * (1.5957691f + 0.0713548f * gate * gate);
    return gate / (1.f + Exp(-exponent)) * up;
  }
};

}  // namespace treadle
