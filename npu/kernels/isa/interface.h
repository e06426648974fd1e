// What an instruction set supplies, in isa/<set>/isa.h. Kernels are written once, over this and vector.h.
//
// A set first defines these, and then includes this file:
//   kLanes          32-bit lanes in a register: 4, 8 or 16
//   kSumRegisters   how many registers a tile may fill with sums
//   kWideQuads      whether AddQuads sums in 32 bits
//   kSignedWeights  whether AddQuads takes signed weights
#pragma once

#include <cstring>

#include "npu/kernels/abi.h"

#define TREADLE_INLINE inline __attribute__((always_inline))

// Unrolling keeps a tile's sums in registers. A build that cannot hold them there compiles far faster without.
#ifndef TREADLE_UNROLL
#define TREADLE_UNROLL _Pragma("GCC unroll 16")
#endif

namespace treadle {

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));
using BitVec = uint32_t __attribute__((vector_size(4 * kLanes)));
using ShortVec = uint16_t __attribute__((vector_size(4 * kLanes)));  // Two in a lane.

template <typename T>
TREADLE_INLINE T Read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <typename T>
TREADLE_INLINE void Write(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// a * b + c
TREADLE_INLINE Vec MulAdd(Vec a, Vec b, Vec c);

// To each lane of `sums`, adds the two products of that lane's signed 16-bit halves.
TREADLE_INLINE IntVec AddPairs(IntVec sums, IntVec a, IntVec b);

// To each lane of `sums`, adds the four products of that lane's bytes. The inputs are signed. Without kWideQuads the
// first two go to the lane's low 16 bits and the others to its high 16, which wrap; no two may add up past 15 bits.
TREADLE_INLINE IntVec AddQuads(IntVec sums, BitVec weights, IntVec inputs);

TREADLE_INLINE Vec Load(const Half* from);

// A 16-bit value into each lane, under zeros.
TREADLE_INLINE BitVec LoadShorts(const void* from);

// Two bytes into each lane, each widened to 16 bits.
TREADLE_INLINE IntVec LoadBytePairs(const int8_t* from);

// Each byte, which is below 16, becomes that entry of the table.
TREADLE_INLINE BitVec LookUp(const uint8_t (&table)[16], BitVec indices);

// Narrows lanes whose values fit, in order.
TREADLE_INLINE IntVec PackShorts(IntVec first, IntVec second);
TREADLE_INLINE IntVec PackBytes(IntVec first, IntVec second, IntVec third, IntVec fourth);

// Whether a >= b in any lane.
TREADLE_INLINE bool AnyReaches(Vec a, Vec b);

}  // namespace treadle
