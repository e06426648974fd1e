// The formats of other programs, in panels. treadle/weights/formats/blocks.py describes them as they lie in a file.
//
// A weight is `(level - kBias) * scale - min`. A *block* is 32 weights of a row, and a *span* is the blocks that a file
// stores together. Nothing is rotated or rounded again, so the levels keep none of int8.h's bounds.
#pragma once

#include "npu/kernels/formats/int8.h"

namespace treadle {

constexpr int kBlockQuads = kBlock / kQuad, kBlockRuns = kBlock / kRun, kRunQuads = kRun / kQuad;
constexpr uint32_t kEachByte = 0x01010101, kNibbles = 15 * kEachByte;

// Each run has its own scale, so that an outlier coarsens only 15 neighbours. A row of inputs is its blocks as bytes
// and then, for sets without kWideQuads, the same blocks as shorts, with each quad in the order 0, 2, 1, 3.
template <typename T>
struct InputBlock {
  T values[kBlock];
  float scales[kBlockRuns];
  float minus_totals[kBlockRuns], minus_total;  // Of each run and of the block, as rounded. They meet biases and mins.
};

// One block of a panel. Below 8 bits, four words have the low nibbles of both runs, and the others the remaining bits.
template <int kBits>
struct Levels {
  uint32_t words[kBits][kPanel];

  TREADLE_INLINE BitVec Quad(int quad, int v) const {
    const auto word = [&](int index) { return Read<BitVec>(words[index] + v * kLanes); };
    if constexpr (kBits == 8) return word(quad);
    const BitVec low = word(quad % 4) >> quad / 4 * 4 & kNibbles;
    if constexpr (kBits == 4) return low;
    const int at = quad * (kBits - 4) % 8;
    const BitVec high = word(4 + quad * (kBits - 4) / 8);
    return low | ((at < 4 ? high << (4 - at) : high >> (at - 4)) & ((1 << kBits) - 16) * kEachByte);
  }

  // `level(quad)` gives four levels, one in each byte.
  template <typename Level>
  TREADLE_INLINE void Set(int lane, Level level) {
    uint32_t own[kBits] = {};
    TREADLE_UNROLL
    for (int quad = 0; quad < kBlockQuads; ++quad) {
      const uint32_t four = level(quad);
      own[kBits == 8 ? quad : quad % 4] |= kBits == 8 ? four : (four & kNibbles) << quad / 4 * 4;
      if constexpr (kBits % 4) own[4 + quad * (kBits - 4) / 8] |= (four >> 4 & kNibbles) << quad * (kBits - 4) % 8;
    }
    TREADLE_UNROLL
    for (int index = 0; index < kBits; ++index) words[index][lane] = own[index];
  }
};

// What every span has. A format adds Scale, Min if it has mins, and Set, which reads kSourceBytes of a row.
template <int kCount, int kStoredBits, int kLevelBias, bool kMins = false>
struct Span {
  static constexpr int kBlocks = kCount, kBits = kStoredBits, kBias = kLevelBias;  // The last two of what Quad gives.
  static constexpr bool kHasMins = kMins, kIsUnpacked = false;
  static constexpr int kScales = 1;  // In a block: one, or one for each run.

  Levels<kStoredBits> levels[kBlocks];

  TREADLE_INLINE BitVec Quad(int block, int quad, int v) const { return levels[block].Quad(quad, v); }
};

TREADLE_INLINE uint32_t QuadAt(const uint8_t* bytes, int quad) { return Read<uint32_t>(bytes + quad * kQuad); }

// From 16 bytes whose low nibbles are the first run.
TREADLE_INLINE uint32_t NibblesAt(const uint8_t* bytes, int quad) {
  return QuadAt(bytes, quad % 4) >> quad / 4 * 4 & kNibbles;
}

// Q4_0, Q5_0 and Q8_0.
template <int kStoredBits>
struct Symmetric : Span<1, kStoredBits, 1 << (kStoredBits - 1)> {
  static constexpr int kSourceBytes = 2 + 4 * kStoredBits;
  Half scales[kPanel];

  TREADLE_INLINE Vec Scale(int /* block */, int /* run */, int v) const { return Load(scales + v * kLanes); }

  TREADLE_INLINE void Set(int lane, const uint8_t* from) {
    scales[lane] = Read<Half>(from);
    this->levels[0].Set(lane, [&](int quad) {
      if constexpr (kStoredBits == 8) return QuadAt(from + 2, quad) ^ 128 * kEachByte;
      if constexpr (kStoredBits == 4) return NibblesAt(from + 2, quad);
      const uint32_t fifth_bits = QuadAt(from + 2, 0) >> quad * kQuad & 15;
      return NibblesAt(from + 6, quad) | (fifth_bits * 0x204081 & kEachByte) << 4;
    });
  }
};

// Makes a span's nibbles stand for the levels of IQ4_NL.
template <typename Base>
struct NonLinear : Base {
  static constexpr int kBits = 8, kBias = 128;
  static constexpr uint8_t kTable[16] = {1, 24, 45, 63, 79, 93, 106, 118, 129, 141, 153, 166, 181, 197, 217, 241};

  TREADLE_INLINE BitVec Quad(int block, int quad, int v) const { return LookUp(kTable, Base::Quad(block, quad, v)); }
};

// The levels are twice the values of E2M1, and the scale is half of the file's power of two.
struct Mxfp4 : Span<1, 4, 16> {
  static constexpr int kBits = 5, kSourceBytes = 17;
  static constexpr uint8_t kTable[16] = {16, 17, 18, 19, 20, 22, 24, 28, 16, 15, 14, 13, 12, 10, 8, 4};
  BFloat scales[kPanel];

  TREADLE_INLINE BitVec Quad(int block, int quad, int v) const { return LookUp(kTable, Span::Quad(block, quad, v)); }
  TREADLE_INLINE Vec Scale(int, int, int v) const { return Load(scales + v * kLanes); }

  TREADLE_INLINE void Set(int lane, const uint8_t* from) {
    scales[lane].bits = from[0] < 2 ? 0x20 << from[0] : (from[0] - 1) << 7;
    levels[0].Set(lane, [&](int quad) { return NibblesAt(from + 1, quad); });
  }
};

// One of the two bytes that each row has in `pairs`.
TREADLE_INLINE Vec Factor(const int8_t (&pairs)[kPanel][2], int which, int v) {
  return ToFloat(HighShorts((IntVec)((BitVec)LoadBytePairs(pairs[v * kLanes]) << (which ? 0 : 16))));
}

// Q4_K and Q5_K.
template <int kStoredBits>
struct KQuant : Span<8, kStoredBits, 0, true> {
  static constexpr int kSourceBytes = 16 + 32 * kStoredBits;
  int8_t factors[8][kPanel][2];  // Of the scale, and of the min.
  Half units[2][kPanel];

  TREADLE_INLINE Vec Scale(int block, int, int v) const {
    return Factor(factors[block], 0, v) * Load(units[0] + v * kLanes);
  }
  TREADLE_INLINE Vec Min(int block, int v) const { return Factor(factors[block], 1, v) * Load(units[1] + v * kLanes); }

  TREADLE_INLINE void Set(int lane, const uint8_t* from) {
    const uint8_t *fifth_bits = from + 16, *nibbles = from + kSourceBytes - 128;
    for (int which = 0; which < 2; ++which) {
      units[which][lane] = Read<Half>(from + 2 * which);
      for (int i = 0; i < 4; ++i) {
        const uint8_t early = from[4 + 4 * which + i];
        factors[i][lane][which] = early & 63;
        factors[i + 4][lane][which] = (from[12 + i] >> 4 * which & 15) | early >> 6 << 4;
      }
    }
    for (int block = 0; block < 8; ++block) {
      this->levels[block].Set(lane, [&](int quad) {
        const uint32_t low = QuadAt(nibbles + block / 2 * kBlock, quad) >> block % 2 * 4 & kNibbles;
        return kStoredBits == 4 ? low : low | (QuadAt(fifth_bits, quad) >> block & kEachByte) << 4;
      });
    }
  }
};

struct Q6K : Span<8, 6, 32> {
  static constexpr int kSourceBytes = 210, kScales = kBlockRuns;
  int8_t factors[8][kPanel][kBlockRuns];
  Half units[kPanel];

  TREADLE_INLINE Vec Scale(int block, int run, int v) const {
    return Factor(factors[block], run, v) * Load(units + v * kLanes);
  }

  TREADLE_INLINE void Set(int lane, const uint8_t* from) {
    units[lane] = Read<Half>(from + 208);
    for (int block = 0; block < 8; ++block) {
      const uint8_t *low = from + block / 4 * 64 + block % 2 * kBlock, *high = from + 128 + block / 4 * kBlock;
      std::memcpy(factors[block][lane], from + 192 + block * kBlockRuns, kBlockRuns);
      levels[block].Set(lane, [&](int quad) {
        return (QuadAt(low, quad) >> (block & 2) * 2 & kNibbles) | (QuadAt(high, quad) >> block % 4 * 2 & 3 * kEachByte)
                                                                       << 4;
      });
    }
  }
};

// IQ4_XS, but for its table.
struct ExtraSmall : Span<8, 4, 0> {
  static constexpr int kSourceBytes = 136;
  int8_t factors[4][kPanel][2];
  Half units[kPanel];

  TREADLE_INLINE Vec Scale(int block, int, int v) const {
    return Factor(factors[block / 2], block % 2, v) * Load(units + v * kLanes);
  }

  TREADLE_INLINE void Set(int lane, const uint8_t* from) {
    units[lane] = Read<Half>(from);
    for (int block = 0; block < 8; ++block) {
      const int low = from[4 + block / 2] >> block % 2 * 4 & 15, high = Read<uint16_t>(from + 2) >> 2 * block & 3;
      factors[block / 2][lane][block % 2] = (low | high << 4) - 32;
      levels[block].Set(lane, [&](int quad) { return NibblesAt(from + 8 + 16 * block, quad); });
    }
  }
};

// GPTQ and its like: a float scale, whose lowest byte is the level that stands for 0.
template <int kStoredBits, int kCount>
struct Affine : Span<kCount, kStoredBits, 1 << (kStoredBits - 1), true> {
  static constexpr int kSourceBytes = 4 + kCount * 4 * kStoredBits;
  int32_t headers[kPanel];

  TREADLE_INLINE Vec Scale(int, int, int v) const { return (Vec)(Read<IntVec>(headers + v * kLanes) & -256); }
  TREADLE_INLINE Vec Min(int, int v) const {
    return ToFloat((Read<IntVec>(headers + v * kLanes) & 255) - this->kBias) * Scale(0, 0, v);
  }

  TREADLE_INLINE void Set(int lane, const uint8_t* from) {
    headers[lane] = Read<int32_t>(from);
    for (int block = 0; block < kCount; ++block) {
      const uint8_t* own = from + 4 + block * 4 * kStoredBits;
      this->levels[block].Set(lane,
                              [&](int quad) { return kStoredBits == 8 ? QuadAt(own, quad) : NibblesAt(own, quad); });
    }
  }
};

template <typename T>
struct Tag {
  using Type = T;
};

// Calls `body` with the Tag of a format's span.
template <typename Body>
void WithSpan(BlockFormat format, Body body) {
  // clang-format off
  switch (format) {
    case BlockFormat::kQ40: return body(Tag<Symmetric<4>>{});
    case BlockFormat::kQ50: return body(Tag<Symmetric<5>>{});
    case BlockFormat::kQ80: return body(Tag<Symmetric<8>>{});
    case BlockFormat::kQ4K: return body(Tag<KQuant<4>>{});
    case BlockFormat::kQ5K: return body(Tag<KQuant<5>>{});
    case BlockFormat::kQ6K: return body(Tag<Q6K>{});
    case BlockFormat::kIq4Nl: return body(Tag<NonLinear<Symmetric<4>>>{});
    case BlockFormat::kIq4Xs: return body(Tag<NonLinear<ExtraSmall>>{});
    case BlockFormat::kMxfp4: return body(Tag<Mxfp4>{});
    case BlockFormat::kW4G32: return body(Tag<Affine<4, 1>>{});
    case BlockFormat::kW4G128: return body(Tag<Affine<4, 4>>{});
    case BlockFormat::kW8G64: return body(Tag<Affine<8, 2>>{});
  }
  // clang-format on
}

static_assert((sizeof(InputBlock<int8_t>) + sizeof(InputBlock<int16_t>)) * kGroup / kBlock == kInputBlocksBytes);

}  // namespace treadle
