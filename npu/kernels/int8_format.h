// The int8 format, whose definition in torch is treadle/quant/int8.py. docs/kernels.md derives its bounds.
//
// AVX2 multiplies bytes in pairs and gives 16-bit sums. The scales are chosen so that four such results can be added in
// 16 bits before widening, with nothing lost:
//  - a group is four *runs* of 16 values. A *chain* is every other pair of a run: the values that meet in one 16-bit
//    lane. Its Euclidean norm is at most 200 in weights and 163 in inputs, and 200 * 163 < 2^15;
//  - two neighbouring inputs add up to at most 128, so no pair saturates against weights stored as 1 to 255.
#pragma once

#include "npu/kernels/ops.h"

namespace treadle {

constexpr int kQuad = 4;  // Consecutive inputs of one output that lie side by side.
constexpr int kRun = 16;
constexpr int kRuns = kGroup / kRun;
constexpr int kChains = 2;  // In a run.
constexpr int kWeightBias = 128;
constexpr int kMostWeightNorm = 200, kMostInputNorm = 163;

struct InputGroup {
  int8_t values[kGroup];
  float scale;
  // What takes the weights' bias out of a dot product: minus that bias, times a sum of the values.
  union {
    int16_t corrections[kRuns][kChains];  // Modulo 2^16. For int4 weights, the first run's serve the whole group.
    int32_t wide_corrections[kChains];    // In linear_dot.cc, for the whole group.
  };
};

// kGroup inputs of a panel's outputs.
struct WeightGroup {
  uint8_t values[kGroup / kQuad][kPanel][kQuad];  // Plus kWeightBias.
  BFloat scales[kPanel];
};

static_assert(kMostWeightNorm * kMostInputNorm <= INT16_MAX);
static_assert(sizeof(InputGroup) == kInputGroupBytes && sizeof(WeightGroup) == kWeightGroupBytes);

}  // namespace treadle
