// Weights to the int4 format, by plain rounding or by GPTQ, and into panels.
#include <cmath>

#include "npu/kernels/int4_format.h"
#include "npu/kernels/linear.h"
#include "npu/kernels/rotation.h"

namespace treadle {
namespace {

TREADLE_INLINE F8 Level(F8 x) { return Round(Clamp(x, -kLevelBias, kLevelBias - 1)); }

// The nearest scale that is not 0.
TREADLE_INLINE F8 WholeScale(F8 x) {
  const F8 size = Round(Clamp(Abs(x), 1, kMostScale));
  return x < 0 ? -size : size;
}

// The scale, in units, that puts the value of greatest size on level -8, which has no positive twin.
TREADLE_INLINE F8 ScaleToFit(F8 least, F8 most, F8 unit) {
  return (most > -least ? most : least) / (unit * -kLevelBias);
}

// NaN if the row is not finite, so that the fault shows in the product.
template <typename T>
float Unit(const T* row, const RoundInt4Args& args) {
  F8 peaks = Splat(1e-30f), faults = {};
  for (int64_t column = 0; column < args.width; column += kGroup) {
    Group x;
    Rotate(row + column, args.width - column, args.signs, x);
    for (const F8& values : x) peaks = Max(peaks, Abs(values));
    faults += x[0] * 0;
  }
  return MaxOfLanes(peaks) / (kLevelBias * kMostScale) + faults[0];
}

// Lanes 0, 1, 4 and 5 of each vector are the first half, and the others the second.
void RoundGroup(const Group& x, float unit, uint8_t* values, int8_t* scales) {
  F8 least = x[0], most = x[0];
  for (const F8& some : x) least = Min(least, some), most = Max(most, some);
  least = Min(least, Swap<4>(least)), most = Max(most, Swap<4>(most));
  const F8 scale = WholeScale(ScaleToFit(Min(least, Swap<1>(least)), Max(most, Swap<1>(most)), Splat(unit)));
  scales[0] = scale[0];
  scales[1] = scale[2];
  const F8 inverse = 1 / (scale * unit);
  for (int octet = 0; octet < kOctets; ++octet) {
    const F8 levels = Level(x[octet] * inverse) + kLevelBias;
    const I8 bytes = __builtin_convertvector(levels + Swap<4>(levels) * 16, I8);
    for (int i = 0; i < kQuad; ++i) values[octet * kQuad + i] = bytes[i];
  }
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
    const F8 scale[1] = {BestScale()};
    F8 loss[1], errors[kHalf][1];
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
  F8 BestScale() const {
    constexpr int kSizes = 16, kAtOnce = 8;
    constexpr float kSmallest = 0.78f, kStep = 0.028f;
    F8 least = aims_[0], most = aims_[0];
    for (const F8& aim : aims_) least = Min(least, aim), most = Max(most, aim);
    const F8 plain = ScaleToFit(least, most, unit_);
    F8 best = WholeScale(plain), best_loss = Splat(INFINITY);
    for (int first = 0; first < 2 * kSizes; first += kAtOnce) {
      F8 scales[kAtOnce], losses[kAtOnce], errors[kHalf][kAtOnce];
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
  void Try(const F8 (&scales)[kCount], F8 (&losses)[kCount], F8 (&errors)[kHalf][kCount]) const {
    const F8 per_unit = 1 / unit_;  // Misses are squared in units, where they can neither overflow nor vanish.
    F8 steps[kCount], inverses[kCount];
    for (int i = 0; i < kCount; ++i) steps[i] = scales[i] * unit_, inverses[i] = 1 / steps[i], losses[i] = F8{};
    for (int k = 0; k < kHalf; ++k) {
      F8 aims[kCount];
      TREADLE_UNROLL
      for (F8& aim : aims) aim = aims_[k];
      for (int j = 0; j < k; ++j) {
        const F8 feedback = Splat(args_.feedback[k * kHalf + j]);
        TREADLE_UNROLL
        for (int i = 0; i < kCount; ++i) aims[i] = MulAdd(errors[j][i], feedback, aims[i]);
      }
      TREADLE_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const F8 rounded = Level(aims[i] * inverses[i]) * steps[i], miss = (aims[i] - rounded) * per_unit;
        errors[k][i] = weights_[k] - rounded;
        losses[i] = MulAdd(miss * args_.importance[k], miss, losses[i]);
      }
    }
  }

  void StoreBytes(int8_t* to, F8 x) const {
    for (int lane = 0; lane < std::min<int64_t>(kLanes, rows_); ++lane) to[lane] = x[lane];
  }

  const FitInt4Args& args_;
  const int64_t first_row_, rows_;
  const F8 unit_;
  F8 weights_[kHalf], aims_[kHalf];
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
