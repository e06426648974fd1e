// Weights to the int4 format, by a search for each scale or by GPTQ, and into panels.
#include <cmath>

#include "npu/kernels/formats/int4.h"
#include "npu/kernels/formats/rotation.h"
#include "npu/kernels/threads/team.h"

namespace treadle {
namespace {

// As multiples of the scale that fits a half's largest value.
constexpr int kSearchedScales = 12;
constexpr float kLeastSearched = 0.85f, kSearchStep = 0.025f;

TREADLE_INLINE Vec Level(Vec x) { return Round(Clamp(x, -kLevelBias, kLevelBias - 1)); }

// The nearest scale that is not 0.
TREADLE_INLINE Vec WholeScale(Vec x) {
  const Vec size = Round(Clamp(Abs(x), 1, kMostScale));
  return x < 0 ? -size : size;
}

// The scale, in units, that puts the value of greatest size on level -8, which has no positive twin.
TREADLE_INLINE Vec ScaleToFit(Vec least, Vec most, Vec unit) {
  return (most > -least ? most : least) / (unit * -kLevelBias);
}

// NaN if the row is not finite, so that the fault shows in the product.
template <typename T>
float Unit(const T* row, const RoundInt4Args& args) {
  Vec peaks = Splat(1e-30f), faults = {};
  for (int64_t column = 0; column < args.width; column += kGroup) {
    Group x;
    Rotate(row + column, args.width - column, args.signs, x);
    for (const Vec& values : x) peaks = Max(peaks, Abs(values));
    faults += x[0] * 0;
  }
  return MaxOfLanes(peaks) / (kLevelBias * kMostScale) + faults[0];
}

// The first two of every four lanes are the first half, and the others the second. Each lane gets its half's result.
template <typename Combine>
TREADLE_INLINE Vec FoldHalves(Vec x, Combine combine) {
  return Fold<4>(combine(x, Swap<1>(x)), combine);
}

// Each half takes the scale that errs least, of a few round the one that fits its largest value.
Vec SearchScales(const Group& x) {
  Vec least = x[0], most = x[0];
  for (const Vec& some : x) least = Min(least, some), most = Max(most, some);
  const Vec fitting = ScaleToFit(FoldHalves(least, kMin), FoldHalves(most, kMax), Splat(1));
  Vec best = WholeScale(fitting), best_loss = Splat(INFINITY);
  for (int index = 0; index < kSearchedScales; ++index) {
    const Vec scale = WholeScale(fitting * (kLeastSearched + index * kSearchStep)), inverse = 1 / scale;
    Vec loss = {};
    TREADLE_UNROLL
    for (const Vec& some : x) {
      const Vec miss = MulAdd(Level(some * inverse), -scale, some);
      loss = MulAdd(miss, miss, loss);
    }
    loss = FoldHalves(loss, kSum);
    best = loss < best_loss ? scale : best;
    best_loss = Min(loss, best_loss);
  }
  return best;
}

void RoundGroup(Group& x, float unit, uint8_t* values, int8_t* scales) {
  for (Vec& some : x) some *= 1 / unit;
  const Vec scale = SearchScales(x), inverse = 1 / scale;
  scales[0] = scale[0];
  scales[1] = scale[2];
  const auto level = [&](int v) { return RoundToInt(Level(x[v] * inverse)) + kLevelBias; };
  uint32_t quads[kQuads];
  for (int v = 0; v < kGroupVectors; v += 4) {
    Write(quads + v / 4 * kLanes, PackBytes(level(v), level(v + 1), level(v + 2), level(v + 3)));
  }
  for (int octet = 0; octet < kOctets; ++octet)
    Write(values + octet * kQuad, quads[2 * octet] | quads[2 * octet + 1] << 4);
}

// GPTQ on one half of kLanes rows, a row in each lane.
class Fit {
 public:
  Fit(const FitInt4Args& args, int64_t first_row)
      : args_(args), first_row_(first_row), rows_(args.count - first_row), unit_(Load(args.units + first_row, rows_)) {
    for (int k = 0; k < kHalf; ++k) {
      weights_[k] = Load(args.weights + k * args.count + first_row, rows_);
      aims_[k] = weights_[k] + Load(args.carried + k * args.count + first_row, rows_);
    }
  }

  void Run() const {
    const Vec scale[1] = {BestScale()};
    Vec loss[1], errors[kHalf][1];
    Try(scale, loss, errors);
    for (int k = 0; k < kHalf; ++k) {
      const int64_t at = k * args_.count + first_row_;
      Store(args_.errors + at, errors[k][0], rows_);
      StoreBytes(args_.levels + at, Level((weights_[k] - errors[k][0]) / (scale[0] * unit_)));
    }
    StoreBytes(args_.scales + first_row_, scale[0]);
  }

 private:
  // Errors that are fed forward move the later columns, so a scale's worth shows only once the half is rounded with it.
  Vec BestScale() const {
    constexpr int kSizes = 16, kAtOnce = 8;
    constexpr float kSmallest = 0.78f, kStep = 0.028f;
    Vec least = aims_[0], most = aims_[0];
    for (const Vec& aim : aims_) least = Min(least, aim), most = Max(most, aim);
    const Vec plain = ScaleToFit(least, most, unit_);
    Vec best = WholeScale(plain), best_loss = Splat(INFINITY);
    for (int first = 0; first < 2 * kSizes; first += kAtOnce) {
      Vec scales[kAtOnce], losses[kAtOnce], errors[kHalf][kAtOnce];
      for (int i = 0; i < kAtOnce; ++i) {
        scales[i] = WholeScale(plain * (kSmallest + (first + i) / 2 * kStep) * (i % 2 ? -1.f : 1.f));
      }
      Try(scales, losses, errors);
      for (int i = 0; i < kAtOnce; ++i) {
        best = losses[i] < best_loss ? scales[i] : best;
        best_loss = Min(losses[i], best_loss);
      }
    }
    return best;
  }

  // Several scales at once, because the work for one is a single chain of dependent additions.
  template <int kCount>
  void Try(const Vec (&scales)[kCount], Vec (&losses)[kCount], Vec (&errors)[kHalf][kCount]) const {
    const Vec per_unit = 1 / unit_;  // Misses are squared in units, where they can neither overflow nor vanish.
    Vec steps[kCount], inverses[kCount];
    for (int i = 0; i < kCount; ++i) steps[i] = scales[i] * unit_, inverses[i] = 1 / steps[i], losses[i] = Vec{};
    for (int k = 0; k < kHalf; ++k) {
      Vec aims[kCount];
      TREADLE_UNROLL
      for (Vec& aim : aims) aim = aims_[k];
      for (int j = 0; j < k; ++j) {
        const Vec feedback = Splat(args_.feedback[k * kHalf + j]);
        TREADLE_UNROLL
        for (int i = 0; i < kCount; ++i) aims[i] = MulAdd(errors[j][i], feedback, aims[i]);
      }
      TREADLE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const Vec rounded = Level(aims[i] * inverses[i]) * steps[i], miss = (aims[i] - rounded) * per_unit;
        errors[k][i] = weights_[k] - rounded;
        losses[i] = MulAdd(miss * args_.importance[k], miss, losses[i]);
      }
    }
  }

  void StoreBytes(int8_t* to, Vec x) const {
    for (int lane = 0; lane < std::min<int64_t>(kLanes, rows_); ++lane) to[lane] = x[lane];
  }

  const FitInt4Args& args_;
  const int64_t first_row_, rows_;
  const Vec unit_;
  Vec weights_[kHalf], aims_[kHalf];
};

}  // namespace

void RoundInt4(const RoundInt4Args& args, Team& team) {
  args.source.Visit([&](const auto* source) {
    team.ForEach(args.count, [&](int64_t row) {
      const auto* weights = source + row * args.width;
      args.units[row] = Unit(weights, args);
      for (int64_t group = 0, at = row * args.groups; group < args.groups; ++group, ++at) {
        Group x;
        Rotate(weights + group * kGroup, args.width - group * kGroup, args.signs, x);
        RoundGroup(x, args.units[row], args.values + at * kHalf, args.scales + at * kChains);
      }
    });
  });
}

void FitInt4(const FitInt4Args& args, Team& team) {
  team.ForEach(CeilDiv(args.count, kLanes), [&](int64_t task) { Fit(args, task * kLanes).Run(); });
}

void PackInt4(const PackInt4Args& args, Team& team) {
  team.ForEach(CeilDiv(args.count, kPanel), [&](int64_t task) {
    for (int64_t row = task * kPanel; row < std::min(args.count, (task + 1) * kPanel); ++row) {
      const int64_t packed = PackedRow(row, args.first_row, args.interleave), lane = packed % kPanel;
      Int4Group* out = reinterpret_cast<Int4Group*>(args.out + packed / kPanel * args.panel_bytes);
      for (int64_t at = row * args.groups; at < (row + 1) * args.groups; ++at, ++out) {
        TREADLE_UNROLL
        for (int octet = 0; octet < kOctets; ++octet) {
          std::memcpy(out->levels[octet][lane], args.values + at * kHalf + octet * kQuad, kQuad);
        }
        std::memcpy(out->scales[lane], args.scales + at * kChains, kChains);
      }
      reinterpret_cast<float*>(out)[lane] = args.units[row];
    }
  });
}

}  // namespace treadle
