// Hyper-connections, between a block and the several residual streams of a row.
#include <cmath>

#include "npu/kernels/ops.h"
#include "npu/kernels/threads/team.h"
#include "npu/kernels/vector.h"

namespace treadle {
namespace {

using Square = float[kMostStreams][kMostStreams];

template <typename Args>
float Mix(const Args& args, int64_t row, int64_t index) {
  return args.mixes[row * args.count + index] * args.scales[index] + args.biases[index];
}

// The sum of a row's streams by `weights`, in the lanes from `i` on.
template <typename Args>
Vec Weigh(const Args& args, int64_t row, const float* weights, int64_t i) {
  Vec sum = {};
  for (int64_t stream = 0; stream < args.streams; ++stream) {
    const float* x = args.x + (row * args.streams + stream) * args.width + i;
    sum = MulAdd(Load(x, args.width - i), Splat(weights[stream]), sum);
  }
  return sum;
}

// Divides the shares that each stream takes, or else those that each gives, by their sum plus `eps`.
void Balance(Square& shares, int64_t streams, bool taken, float eps) {
  for (int64_t own = 0; own < streams; ++own) {
    const auto share = [&](int64_t other) -> float& { return taken ? shares[own][other] : shares[other][own]; };
    float total = 0;
    for (int64_t other = 0; other < streams; ++other) total += share(other);
    for (int64_t other = 0; other < streams; ++other) share(other) /= total + eps;
  }
}

// shares[to][from]: a softmax over each stream's targets, and then Sinkhorn's iterations.
void Stir(const WriteStreamsArgs& args, int64_t row, Square& shares) {
  const int64_t streams = args.streams;
  for (int64_t from = 0; from < streams; ++from) {
    float peak = -INFINITY, total = 0;
    for (int64_t to = 0; to < streams; ++to) {
      peak = std::max(peak, shares[to][from] = Mix(args, row, (2 + from) * streams + to));
    }
    for (int64_t to = 0; to < streams; ++to) total += shares[to][from] = std::exp(shares[to][from] - peak);
    for (int64_t to = 0; to < streams; ++to) shares[to][from] = shares[to][from] / total + args.eps;
  }
  for (int64_t turn = 0; turn < 2 * args.iterations - 1; ++turn) Balance(shares, streams, turn % 2 == 0, args.eps);
}

}  // namespace

void ReadStreams(const ReadStreamsArgs& args, Team& team) {
  team.ForRows(*args.rows, [&](int64_t row) {
    float weights[kMostStreams];
    for (int64_t i = 0; i < args.streams; ++i) weights[i] = 1 / (1 + std::exp(-Mix(args, row, i))) + args.eps;
    for (int64_t i = 0; i < args.width; i += kLanes) {
      Store(args.out + row * args.width + i, Weigh(args, row, weights, i), args.width - i);
    }
  });
}

void WriteStreams(const WriteStreamsArgs& args, Team& team) {
  team.ForRows(*args.rows, [&](int64_t row) {
    Square shares;
    Stir(args, row, shares);
    for (int64_t to = 0; to < args.streams; ++to) {
      const Vec share = Splat(2 / (1 + std::exp(-Mix(args, row, args.streams + to))));
      for (int64_t i = 0, left = args.width; left > 0; i += kLanes, left -= kLanes) {
        const Vec sum = MulAdd(Load(args.update + row * args.width + i, left), share, Weigh(args, row, shares[to], i));
        Store(args.out + (row * args.streams + to) * args.width + i, sum, left);
      }
    }
  });
}

}  // namespace treadle
