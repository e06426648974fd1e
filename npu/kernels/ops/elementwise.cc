// Kernels that treat each value of a row, or each head, by itself.
#include "npu/kernels/ops.h"
#include "npu/kernels/threads/team.h"
#include "npu/kernels/vector.h"

namespace treadle {
namespace {

// The normal distribution function, within 1e-7, by formula 7.1.26 of Abramowitz and Stegun.
Vec NormalBelow(Vec x) {
  const Vec t = 1.f / (1.f + 0.2316419f * Abs(x));
  const Vec series = Polynomial(t, {1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f});
  const Vec tail = 0.5f * t * series * Exp(-0.5f * x * x);
  return x < 0.f ? tail : 1.f - tail;
}

// `value` is what a SwiGLU gates. The clamps are ordered so that NaN passes through them.
TREADLE_INLINE Vec Activated(const ActivateArgs& args, Vec x, Vec value) {
  const Vec limit = Splat(args.limit), bounded = Min(limit, x);
  value = Max(-limit, Min(limit, value));
  switch (args.activation) {
    case Activation::kGeluErf:
      return x * NormalBelow(x);
    case Activation::kGeluTanh:
      return x * Sigmoid(x * (1.5957691f + 0.07135482f * x * x));
    case Activation::kRelu2:
      return Max(Vec{}, x) * x;
    case Activation::kSwigluClampedAfter:
      return Min(limit, x * Sigmoid(x)) * value;
    case Activation::kSwigluOai:
      value += 1.f;
      break;
    case Activation::kSwigluClamped:
      break;
  }
  return bounded * Sigmoid(bounded * args.alpha) * value;
}

}  // namespace

void Activate(const ActivateArgs& args, Team& team) {
  team.ForRows(*args.rows, [&](int64_t row) {
    const float *x = args.x + row * args.inputs, *values = x + args.inputs - args.width;
    for (int64_t i = 0, left = args.width; left > 0; i += kLanes, left -= kLanes) {
      Store(args.out + row * args.width + i, Activated(args, Load(x + i, left), Load(values + i, left)), left);
    }
  });
}

void Multiply(const MultiplyArgs& args, Team& team) {
  team.ForRows(*args.rows, [&](int64_t row) {
    for (int64_t first = 0, left = args.heads; left > 0; first += kLanes, left -= kLanes) {
      const int64_t at = row * args.heads + first;
      Vec factors = Load(args.factors + at, left);
      if (args.sigmoid) factors = Sigmoid(args.bias ? factors + Load(args.bias + first, left) : factors);
      if (args.dim == 1) {
        Store(args.out + at, Load(args.x + at, left) * factors, left);
        continue;
      }
      for (int64_t head = 0; head < std::min<int64_t>(left, kLanes); ++head) {
        for (int64_t i = (at + head) * args.dim, end = i + args.dim; i < end; i += kLanes) {
          Store(args.out + i, Load(args.x + i, end - i) * factors[head], end - i);
        }
      }
    }
  });
}

void Scale(const ScaleArgs& args, Team& team) {
  team.ForRows(*args.rows, [&](int64_t row) {
    for (int64_t i = row * args.width, end = i + args.width; i < end; i += kLanes) {
      const Vec scaled = Load(args.x + i, end - i) * args.factor;
      Store(args.out + i, args.add ? Load(args.out + i, end - i) + scaled : scaled, end - i);
    }
  });
}

void Columns(const ColumnsArgs& args, Team& team) {
  team.ForRows(*args.rows, [&](int64_t row) {
    for (int64_t done = 0; done < args.width;) {
      const int64_t from = (args.start + done) % args.inputs, count = std::min(args.width - done, args.inputs - from);
      std::copy_n(args.x + row * args.inputs + from, count, args.out + row * args.width + done);
      done += count;
    }
  });
}

}  // namespace treadle
