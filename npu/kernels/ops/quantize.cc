// The inputs of the quantised products: normed if need be, rotated and rounded in one pass over a row.
#include "npu/kernels/formats/int4.h"
#include "npu/kernels/formats/rounding.h"
#include "npu/kernels/ops/norm.h"
#include "npu/kernels/threads/team.h"

namespace treadle {
namespace {

// A correction is minus the dot product with weights that are all bias.
template <typename Weights>
TREADLE_INLINE void Correct(const GroupBytes& bytes, int32_t* corrections) {
  using Sums = std::conditional_t<kWideQuads, IntVec, ShortVec>;
  constexpr bool kSwaps = Weights::kSwapsLanes;
  constexpr int kSummed = Weights::kSummedQuads, kStep = std::max(kSummed, kLanes);
  TREADLE_UNROLL
  for (int first = 0; first < kQuads; first += kStep) {
    IntVec sums = {};
    TREADLE_UNROLL
    for (int quad = first; quad < first + kStep; quad += kLanes) {
      const IntVec own = AddQuads(IntVec{}, BitVec{} + Weights::kBias * 0x01010101, bytes[quad / kLanes]);
      sums = (IntVec)((Sums)sums + (Sums)(kSwaps ? (kLaneIndices + quad < kQuads / 2 ? own : own << 16) : own));
    }
    sums = (IntVec) - (Sums)Fold<1, kSummed>(sums, [](IntVec a, IntVec b) { return (IntVec)((Sums)a + (Sums)b); });
    TREADLE_UNROLL
    for (int lane = 0; lane < kLanes; lane += kSummed)
      corrections[(first + lane) / kSummed] = sums[lane] + kSwaps * kLaneOffsets;
  }
}

// A group's work is one long chain of dependent steps. So several groups take each stage together, and their scales
// are worked out in the lanes of one vector.
template <typename Weights>
void QuantizeRow(const float* x, int64_t width, const float* signs, InputGroup* out) {
  Group rotated[kLanes];
  Vec each[kLanes];
  for (; width > 0; x += kLanes * kGroup, width -= kLanes * kGroup, out += kLanes) {
    const int count = std::min<int64_t>(kLanes, CeilDiv(width, kGroup));
    std::fill(each + count, each + kLanes, Splat(1));
    for (int g = 0; g < count; ++g) {
      Group group;
      Rotate(x + g * kGroup, width - g * kGroup, signs, group);
      TREADLE_UNROLL
      for (int v = 0; v < kGroupVectors; ++v) rotated[g][v] = group[v];
    }
    for (int g = 0; g < count; ++g) each[g] = Peaks<true>(rotated[g]);
    const Vec peaks = FoldEach(each, kMax), factors = 1 / peaks;
    for (int g = 0; g < count; ++g) each[g] = ChainSquares(rotated[g], factors[g]);
    const Vec scales = Scale<true>(peaks, FoldEach(each, kMax)), inverses = 1 / scales;
    for (int g = 0; g < count; ++g) {
      GroupBytes bytes;
      out[g].scale = scales[g];
      RoundToBytes(rotated[g], inverses[g], bytes);
      Weights::Arrange(bytes);
      std::memcpy(out[g].values, bytes, kGroup);
      Correct<Weights>(bytes, out[g].corrections);
    }
  }
}

}  // namespace

void Quantize(const QuantizeArgs& args, Team& team) {
  team.ForRows(*args.rows, [&](int64_t row) {
    const float* x = args.x + row * args.width;
    if (args.norm) {
      NormRow(x, args.norm, args.eps, args.width, false, args.normed + row * args.width);
      x = args.normed + row * args.width;
    }
    InputGroup* out = reinterpret_cast<InputGroup*>(args.out) + row * args.groups;
    (args.for_int4 ? QuantizeRow<Int4Group> : QuantizeRow<WeightGroup>)(x, args.width, args.signs, out);
  });
}

}  // namespace treadle
