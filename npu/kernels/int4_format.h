// The int4 format, whose definition in torch is treadle/quant/int4.py. Its inputs are those of the int8 format.
//
// A weight is a *level* from -8 to 7, times its half's int8 scale, times its row's float *unit*. A *half* is every
// other pair of a group: the values that meet in one 16-bit lane. A whole group's products fit in those lanes, and the
// one instruction that widens them applies both scales.
#pragma once

#include "npu/kernels/int8_format.h"
#include "npu/kernels/simd.h"

namespace treadle {

constexpr int kOctet = 2 * kQuad;  // Consecutive inputs of one output: a quad in the low nibbles, and one in the high.
constexpr int kOctets = kGroup / kOctet;
constexpr int kLevelBias = 8;
constexpr int kMostScale = 127;

// kGroup inputs of a panel's outputs. A panel is its groups, and then a float unit for each output.
struct Int4Group {
  uint8_t levels[kOctets][kPanel][kQuad];  // Plus kLevelBias.
  int8_t scales[kPanel][kChains];
};

constexpr int64_t Int4PanelBytes(int64_t groups) { return groups * sizeof(Int4Group) + kPanel * sizeof(float); }

// A half has 32 levels of size 8 at most, so a norm under 46. It meets four chains of inputs, which double the norm.
static_assert(46 * 2 * kMostInputNorm <= INT16_MAX);
// A group's scaled dot product is a whole number that a float holds exactly.
static_assert(46 * 2 * kMostInputNorm * (kMostScale + 1) * kChains < 1 << 24);
static_assert(sizeof(Int4Group) == kInt4GroupBytes && kHalf * kChains == kGroup);

}  // namespace treadle
