// Arm's NEON, with the dot product of Armv8.2.
#pragma once

#ifdef __aarch64__
#include <arm_neon.h>
#endif

namespace treadle {
constexpr int kLanes = 4, kSumRegisters = 24;
constexpr bool kWideQuads = true, kSignedWeights = true;
}  // namespace treadle

#include "npu/kernels/isa/interface.h"

namespace treadle {

TREADLE_INLINE Vec MulAdd(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }

// A tile meets each operand several times, and the compiler parts it into halves once.
TREADLE_INLINE IntVec AddPairs(IntVec sums, IntVec a, IntVec b) {
  const int32x4_t low = vmlal_s16((int32x4_t)sums, vmovn_s32((int32x4_t)a), vmovn_s32((int32x4_t)b));
  return (IntVec)vmlal_s16(low, vshrn_n_s32((int32x4_t)a, 16), vshrn_n_s32((int32x4_t)b, 16));
}

TREADLE_INLINE IntVec AddQuads(IntVec sums, BitVec weights, IntVec inputs) {
  return (IntVec)vdotq_s32((int32x4_t)sums, (int8x16_t)weights, (int8x16_t)inputs);
}

TREADLE_INLINE Vec Load(const Half* from) { return vcvt_f32_f16(Read<float16x4_t>(from)); }
TREADLE_INLINE BitVec LoadShorts(const void* from) { return (BitVec)vmovl_u16(Read<uint16x4_t>(from)); }
TREADLE_INLINE IntVec LoadBytePairs(const int8_t* from) { return (IntVec)vmovl_s8(vld1_s8(from)); }

TREADLE_INLINE BitVec LookUp(const uint8_t (&table)[16], BitVec indices) {
  return (BitVec)vqtbl1q_u8(vld1q_u8(table), (uint8x16_t)indices);
}

TREADLE_INLINE IntVec PackShorts(IntVec first, IntVec second) {
  return (IntVec)vuzp1q_s16((int16x8_t)first, (int16x8_t)second);
}

TREADLE_INLINE IntVec PackBytes(IntVec first, IntVec second, IntVec third, IntVec fourth) {
  return (IntVec)vuzp1q_s8((int8x16_t)PackShorts(first, second), (int8x16_t)PackShorts(third, fourth));
}

TREADLE_INLINE bool AnyReaches(Vec a, Vec b) { return vmaxvq_u32(vcgeq_f32(a, b)); }

}  // namespace treadle
