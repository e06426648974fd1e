// The int4 format, whose definition in torch is treadle/weights/formats/int4.py. Its inputs are those of the int8
// format.
//
// A weight is a *level* from -8 to 7, times its half's int8 scale, times its row's float *unit*. A *half* is every
// other pair of a group: the values that meet in one 16-bit lane. A whole group's products fit in those lanes, and the
// one instruction that widens them applies both scales.
#pragma once

#include "npu/kernels/formats/int8.h"

namespace treadle {

constexpr int kOctet = 2 * kQuad;  // Consecutive inputs of one output: a quad in the low nibbles, and one in the high.
constexpr int kOctets = kGroup / kOctet;
constexpr int kLevelBias = 8;
constexpr int kMostScale = 127;

// Added to both 16-bit lanes while a wide dot product sums them, so that neither borrows from the other.
constexpr uint32_t kLaneOffsets = 0x80008000;

TREADLE_INLINE IntVec SwapShorts(IntVec x) { return (IntVec)((BitVec)x << 16 | (BitVec)x >> 16); }

// kGroup inputs of a panel's outputs, with the functions of WeightGroup. A panel is its groups, and then a float unit
// for each output.
//
// A wide dot product adds four neighbouring bytes, which belong to both halves. There the first eight quads are
// therefore made of the second half, each from a pair in two neighbouring octets, and the other eight of the first.
// The sum's two 16-bit lanes change places in between, so that each half still ends in its own.
struct Int4Group {
  static constexpr int kSummedQuads = kQuads;
  static constexpr uint32_t kBias = kLevelBias;
  static constexpr bool kHasUnits = true, kIsPacked = true, kSwapsLanes = kWideQuads;

  uint8_t levels[kOctets][kPanel][kQuad];  // Plus kLevelBias.
  int8_t scales[kPanel][kChains];

  TREADLE_INLINE BitVec Quad(int quad, int v) const {
    const auto octet = [&](int index) { return Read<BitVec>(levels[index] + v * kLanes); };
    if constexpr (!kWideQuads) return octet(quad / 2) >> quad % 2 * 4 & 0x0f0f0f0f;
    const BitVec first = octet(quad & 6), second = octet((quad & 6) + 1);
    const BitVec half = quad < kQuads / 2 ? first >> 16 | (second & 0xffff0000) : (first & 0xffff) | second << 16;
    return half >> quad % 2 * 4 & 0x0f0f0f0f;
  }

  TREADLE_INLINE IntVec Multipliers(int v) const { return LoadBytePairs(scales[v * kLanes]); }

  TREADLE_INLINE Vec Scales(int) const { return Splat(1); }

  struct ByHalves {
    static constexpr uint16_t Source(int pair) { return pair % 16 / 4 * 8 + pair % 2 * 4 + (pair & 2) + (pair < 16); }
  };

  static TREADLE_INLINE void Arrange(IntVec (&inputs)[kGroup / sizeof(IntVec)]) {
    using Pairs = uint16_t __attribute__((vector_size(kGroup)));
    if constexpr (kWideQuads) Write(inputs, Shuffle<ByHalves, Pairs>(Read<Pairs>(inputs), Pairs{}));
  }
};

constexpr int64_t Int4PanelBytes(int64_t groups) { return groups * sizeof(Int4Group) + kPanel * sizeof(float); }

// A half has 32 levels of size 8 at most, so a norm under 46. It meets four chains of inputs, which double the norm.
static_assert(46 * 2 * kMostInputNorm <= INT16_MAX);
// A group's scaled dot product is a whole number that a float holds exactly.
static_assert(46 * 2 * kMostInputNorm * (kMostScale + 1) * kChains < 1 << 24);
static_assert(sizeof(Int4Group) == kInt4GroupBytes && kHalf * kChains == kGroup);

}  // namespace treadle
