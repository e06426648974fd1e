// The int8 format, whose definition in torch is treadle/weights/formats/int8.py. docs/kernels.md derives its bounds.
//
// AVX2 multiplies bytes in pairs and gives 16-bit sums. The scales are chosen so that four such results can be added in
// 16 bits before widening, with nothing lost:
//  - a group is four *runs* of 16 values. A *chain* is every other pair of a run: the values that meet in one 16-bit
//    lane. Its Euclidean norm is at most 200 in weights and 163 in inputs, and 200 * 163 < 2^15;
//  - two neighbouring inputs add up to at most 128, so no pair saturates against weights stored as 1 to 255.
#pragma once

#include "npu/kernels/formats/panel.h"

namespace treadle {

constexpr int kQuad = 4;  // Consecutive inputs of one output that lie side by side.
constexpr int kQuads = kGroup / kQuad;
constexpr int kRun = 16;
constexpr int kRuns = kGroup / kRun;
constexpr int kChains = 2;  // In a run.
constexpr int kWeightBias = 128;
constexpr int kMostWeightNorm = 200, kMostInputNorm = 163;

struct InputGroup {
  int8_t values[kGroup];
  float scale;
  // What takes the weights' bias out of a dot product, as AddQuads sums it: one for each kSummedQuads.
  int32_t corrections[kRuns];
};

// kGroup inputs of a panel's outputs. The functions are what ops/linear_quantized.cc asks of a format; each gives
// vector `v` of the panel.
struct WeightGroup {
  static constexpr int kSummedQuads = kWideQuads ? kQuads : kRun / kQuad;  // That AddQuads adds up with no loss.
  static constexpr uint32_t kBias = kSignedWeights ? 0 : kWeightBias;      // Of what Quad gives.
  static constexpr bool kHasUnits = false, kIsPacked = false, kSwapsLanes = false;

  uint8_t values[kQuads][kPanel][kQuad];  // Plus kWeightBias.
  BFloat scales[kPanel];

  TREADLE_INLINE BitVec Quad(int quad, int v) const {
    return Read<BitVec>(values[quad] + v * kLanes) ^ (kWeightBias - kBias) * 0x01010101;
  }

  // Without kWideQuads, what a lane's two 16-bit sums are multiplied by as they are added.
  TREADLE_INLINE IntVec Multipliers(int) const { return SplatInt(0x10001); }

  TREADLE_INLINE Vec Scales(int v) const { return Load(scales + v * kLanes); }

  // Puts a group of inputs in the order of the quads.
  static TREADLE_INLINE void Arrange(IntVec (&)[kGroup / sizeof(IntVec)]) {}
};

static_assert(kMostWeightNorm * kMostInputNorm <= INT16_MAX);
static_assert(sizeof(InputGroup) == kInputGroupBytes && sizeof(WeightGroup) == kWeightGroupBytes);

}  // namespace treadle
