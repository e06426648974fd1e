// The compiler's vector types alone, for any little-endian processor.
#pragma once

#ifndef TREADLE_UNROLL
#define TREADLE_UNROLL
#endif

namespace treadle {
constexpr int kLanes = 4, kSumRegisters = 12;
constexpr bool kWideQuads = false, kSignedWeights = false;
}  // namespace treadle

#include "npu/kernels/isa/interface.h"

namespace treadle {

using FourShorts = uint16_t __attribute__((vector_size(8)));
using EightBytes = int8_t __attribute__((vector_size(8)));
using SignedShortVec = int16_t __attribute__((vector_size(16)));

TREADLE_INLINE Vec MulAdd(Vec a, Vec b, Vec c) { return a * b + c; }

TREADLE_INLINE IntVec AddPairs(IntVec sums, IntVec a, IntVec b) {
  return sums + ((IntVec)((BitVec)a << 16) >> 16) * ((IntVec)((BitVec)b << 16) >> 16) + (a >> 16) * (b >> 16);
}

TREADLE_INLINE IntVec AddQuads(IntVec sums, BitVec weights, IntVec inputs) {
  const ShortVec even = (ShortVec)((SignedShortVec)((ShortVec)inputs << 8) >> 8);
  const ShortVec odd = (ShortVec)((SignedShortVec)inputs >> 8);
  return (IntVec)((ShortVec)sums + ((ShortVec)weights & 0xff) * even + ((ShortVec)weights >> 8) * odd);
}

TREADLE_INLINE BitVec LoadShorts(const void* from) { return __builtin_convertvector(Read<FourShorts>(from), BitVec); }

TREADLE_INLINE Vec Load(const Half* from) {
  const BitVec bits = LoadShorts(from);
  const BitVec finite = (BitVec)((Vec)((bits & 0x7fff) << 13) * 0x1p112f);
  const BitVec is_special = (BitVec)((IntVec)(0x7bff - (bits & 0x7fff)) >> 31);
  return (Vec)(finite | (is_special & 0x7f800000) | (bits & 0x8000) << 16);
}

TREADLE_INLINE IntVec LoadBytePairs(const int8_t* from) {
  return (IntVec) __builtin_convertvector(Read<EightBytes>(from), SignedShortVec);
}

TREADLE_INLINE BitVec LookUp(const uint8_t (&table)[16], BitVec indices) {
  uint8_t bytes[sizeof indices];
  Write(bytes, indices);
  for (uint8_t& byte : bytes) byte = table[byte];
  return Read<BitVec>(bytes);
}

TREADLE_INLINE IntVec PackShorts(IntVec first, IntVec second) {
  const FourShorts both[] = {__builtin_convertvector(first, FourShorts), __builtin_convertvector(second, FourShorts)};
  return Read<IntVec>(both);
}

TREADLE_INLINE IntVec PackBytes(IntVec first, IntVec second, IntVec third, IntVec fourth) {
  const EightBytes both[] = {__builtin_convertvector((ShortVec)PackShorts(first, second), EightBytes),
                             __builtin_convertvector((ShortVec)PackShorts(third, fourth), EightBytes)};
  return Read<IntVec>(both);
}

TREADLE_INLINE bool AnyReaches(Vec a, Vec b) {
  const IntVec reaches = a >= b;
  return reaches[0] | reaches[1] | reaches[2] | reaches[3];
}

}  // namespace treadle
