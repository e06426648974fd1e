// Weights to the int8 format, and the rows of an embedding back out of it.
#include "npu/kernels/formats/rounding.h"
#include "npu/kernels/threads/team.h"

namespace treadle {
namespace {

// One group of a row of weights. Returns its scale.
template <typename T, typename Args>
TREADLE_INLINE BFloat QuantizeGroup(const T* row, int64_t group, const Args& args, int8_t* bytes) {
  Group x;
  Rotate(row + group * kGroup, args.width - group * kGroup, args.signs, x);
  const Vec peak = Fold(Peaks<false>(x), kMax);
  const float exact = Scale<false>(peak, Fold(ChainSquares(x, 1 / peak[0]), kMax))[0];
  // Rounded up to bfloat16, since a smaller scale would break the bounds.
  const uint32_t bits = exact == exact ? (Read<uint32_t>(&exact) + 0xffff) & 0xffff0000 : 0x7fc00000;
  GroupBytes rounded;
  RoundToBytes(x, 1 / Read<float>(&bits), rounded);
  std::memcpy(bytes, rounded, kGroup);
  return {static_cast<uint16_t>(bits >> 16)};
}

// Lays into panels the groups that `read(row, group, bytes)` gives.
template <typename Args, typename Reader>
void Pack(const Args& args, Team& team, Reader read) {
  team.ForEach(CeilDiv(args.count, kPanel), [&](int64_t task) {
    for (int64_t row = task * kPanel; row < std::min(args.count, (task + 1) * kPanel); ++row) {
      const int64_t packed = PackedRow(row, args.first_row, args.interleave), lane = packed % kPanel;
      WeightGroup* out = reinterpret_cast<WeightGroup*>(args.out) + packed / kPanel * args.groups;
      for (int64_t group = 0; group < args.groups; ++group, ++out) {
        int8_t bytes[kGroup];
        out->scales[lane] = read(row, group, bytes);
        TREADLE_UNROLL
        for (int quad = 0; quad < kQuads; ++quad) {
          const uint32_t biased = Read<uint32_t>(bytes + quad * kQuad) ^ 0x80808080;
          std::memcpy(out->values[quad][lane], &biased, kQuad);
        }
      }
    }
  });
}

}  // namespace

void QuantizeWeights(const QuantizeWeightsArgs& args, Team& team) {
  args.source.Visit([&](const auto* source) {
    team.ForEach(args.count, [&](int64_t row) {
      for (int64_t group = 0, at = row * args.groups; group < args.groups; ++group, ++at) {
        static_cast<BFloat*>(args.scales.data)[at] =
            QuantizeGroup(source + row * args.width, group, args, args.values + at * kGroup);
      }
    });
  });
}

void PackInt8(const PackInt8Args& args, Team& team) {
  Pack(args, team, [&](int64_t row, int64_t group, int8_t* bytes) {
    std::memcpy(bytes, args.values + (row * args.groups + group) * kGroup, kGroup);
    return static_cast<const BFloat*>(args.scales.data)[row * args.groups + group];
  });
}

void QuantizeAndPack(const QuantizeAndPackArgs& args, Team& team) {
  args.source.Visit([&](const auto* source) {
    Pack(args, team, [&](int64_t row, int64_t group, int8_t* bytes) {
      return QuantizeGroup(source + row * args.width, group, args, bytes);
    });
  });
}

void GatherInt8(const GatherInt8Args& args, Team& team) {
  team.ForRows(*args.rows, [&](int64_t row) {
    const int64_t lane = args.indices[row] % kPanel;
    const WeightGroup* from =
        reinterpret_cast<const WeightGroup*>(args.table) + args.indices[row] / kPanel * args.groups;
    for (int64_t column = 0; column < args.width; column += kGroup, ++from) {
      const float scale = Load(from->scales + lane, 1)[0];
      Group x;
      for (int i = 0; i < kGroup; ++i) {
        x[i / kLanes][i % kLanes] = (from->values[i / kQuad][lane][i % kQuad] - kWeightBias) * scale;
      }
      Unrotate(args.signs, x);
      for (int64_t at = column; at < std::min(column + kGroup, args.width); at += kLanes) {
        Store(args.out + row * args.width + at, x[(at - column) / kLanes] * args.scale, args.width - at);
      }
    }
  });
}

}  // namespace treadle
