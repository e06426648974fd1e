// Layers whose state has a fixed size. A task takes a part of one sequence's state through its tokens, one at a time,
// so prefill and decode do the same arithmetic, and a state that is stored and taken up again loses nothing.
#include <cmath>

#include "npu/kernels/ops.h"
#include "npu/kernels/threads/team.h"
#include "npu/kernels/vector.h"

namespace treadle {
namespace {

struct Sequence {
  template <typename Args>
  Sequence(const Args& args, int64_t index)
      : begin(args.bounds[index]), end(args.bounds[index + 1]), table(args.tables + args.table_starts[begin]) {}

  // Slots, or -1.
  int64_t Source() const { return table[0]; }
  int64_t Target(int64_t row) const { return table[1 + row - begin]; }

  int64_t begin, end;
  const int32_t* table;
};

constexpr int kChannelsInTask = 256;

void ConvolveChannels(const ConvolveArgs& args, const Sequence& sequence, int64_t first) {
  const int64_t channels = args.channels, count = std::min<int64_t>(kChannelsInTask, channels - first);
  const auto stored = [&](int64_t slot, int64_t age) {
    return args.states + (slot * args.history + age) * channels + first;
  };
  // A copy, since a target may be the source.
  float before[kMostTaps - 1][kChannelsInTask];
  for (int64_t age = 0; age < args.history; ++age) {
    if (sequence.Source() < 0) {
      std::fill_n(before[age], count, 0.f);
    } else {
      std::copy_n(stored(sequence.Source(), age), count, before[age]);
    }
  }
  for (int64_t row = sequence.begin; row < sequence.end; ++row) {
    const float* inputs[kMostTaps];
    for (int64_t tap = 0; tap < args.taps; ++tap) {
      const int64_t from = row - args.history + tap;
      inputs[tap] = from < sequence.begin ? before[tap + row - sequence.begin] : args.x + from * channels + first;
    }
    for (int64_t i = 0; i < count; i += kLanes) {
      Vec sum = {};
      for (int64_t tap = 0; tap < args.taps; ++tap) {
        sum = MulAdd(Load(inputs[tap] + i, count - i), Load(args.weight + tap * channels + first + i, count - i), sum);
      }
      Store(args.out + row * channels + first + i, sum * Sigmoid(sum), count - i);
    }
    if (const int64_t target = sequence.Target(row); target >= 0) {
      for (int64_t age = 0; age < args.history; ++age) std::copy_n(inputs[age + 1], count, stored(target, age));
    }
  }
}

// A head's state lies as [key_dim, value_dim], so each lane is one value and meets no other. A task's values stay in
// the first-level cache.
constexpr int kValuesInTask = 32, kTaskVectors = kValuesInTask / kLanes;
using StateRow = Vec[kTaskVectors];

// Writes `x` at the given length, and fills the last vector with zeros.
void Normalize(const float* x, int64_t size, float length, float* out) {
  Vec squares = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec values = Load(x + i, size - i);
    squares = MulAdd(values, values, squares);
  }
  const float factor = length / std::sqrt(SumOfLanes(squares) + 1e-6f);
  for (int64_t i = 0; i < size; i += kLanes) Store(out + i, Load(x + i, size - i) * factor);
}

// The sum of row(k, v) * x[k] over `depth` rows, which is even. Two chains of additions hide their latency.
template <typename Row>
TREADLE_INLINE void WeighRows(const float* x, int64_t depth, Row row, StateRow& out) {
  StateRow even = {}, odd = {};
  for (int64_t k = 0; k < depth; k += 2) {
    TREADLE_UNROLL
    for (int v = 0; v < kTaskVectors; ++v) {
      even[v] = MulAdd(row(k, v), Splat(x[k]), even[v]);
      odd[v] = MulAdd(row(k + 1, v), Splat(x[k + 1]), odd[v]);
    }
  }
  TREADLE_UNROLL
  for (int v = 0; v < kTaskVectors; ++v) out[v] = even[v] + odd[v];
}

void UpdateRows(const DeltaRuleArgs& args, const Sequence& sequence, int64_t head, int64_t first) {
  const int64_t dim = args.key_dim, depth = RoundUp(dim, 2), keys_width = args.key_heads * dim;
  const int64_t count = std::min<int64_t>(kValuesInTask, args.value_dim - first);
  // Each task's part of a slot is one stretch of memory.
  const auto stored = [&](int64_t slot, int64_t k) {
    return args.states + ((slot * args.heads + head) * args.value_dim + first) * dim + k * count;
  };
  StateRow state[kMostHeadDim];
  float query[kMostHeadDim], key[kMostHeadDim];
  for (int64_t k = 0; k < depth; ++k) {
    const bool is_stored = sequence.Source() >= 0 && k < dim;
    for (int v = 0; v < kTaskVectors; ++v) {
      state[k][v] = is_stored ? Load(stored(sequence.Source(), k) + v * kLanes, count - v * kLanes) : Vec{};
    }
  }
  for (int64_t row = sequence.begin; row < sequence.end; ++row) {
    const float *qkv = args.qkv + row * args.width, *gates = args.gates + row * 2 * args.heads + head;
    const float* shared = qkv + head / (args.heads / args.key_heads) * dim;
    Normalize(shared, dim, 1 / std::sqrt(static_cast<float>(dim)), query);
    Normalize(shared + keys_width, dim, 1, key);
    const float input = gates[args.heads] + args.decay_bias[head];
    const float softplus = input > 20 ? input : std::log1p(std::exp(input));
    const float fade = std::exp(args.decay_rate[head] * softplus), strength = 1 / (1 + std::exp(-gates[0]));
    const float* values = qkv + 2 * keys_width + head * args.value_dim + first;
    float* out = args.out + (row * args.heads + head) * args.value_dim + first;
    StateRow corrections, answers;
    WeighRows(key, depth, [&](int64_t k, int v) { return state[k][v]; }, corrections);
    TREADLE_UNROLL
    for (int v = 0; v < kTaskVectors; ++v) {
      corrections[v] = (Load(values + v * kLanes, count - v * kLanes) - corrections[v] * fade) * strength;
    }
    const auto update = [&](int64_t k, int v) {
      return state[k][v] = MulAdd(corrections[v], Splat(key[k]), state[k][v] * fade);
    };
    WeighRows(query, depth, update, answers);
    for (int v = 0; v < kTaskVectors; ++v) Store(out + v * kLanes, answers[v], count - v * kLanes);
    if (const int64_t target = sequence.Target(row); target >= 0) {
      for (int64_t k = 0; k < dim; ++k) {
        for (int v = 0; v < kTaskVectors; ++v) Store(stored(target, k) + v * kLanes, state[k][v], count - v * kLanes);
      }
    }
  }
}

}  // namespace

// In both, a sequence's tasks lie apart, so that each thread gets its share of a long prompt.
void Convolve(const ConvolveArgs& args, Team& team) {
  const int64_t sequences = *args.sequences;
  team.ForEach(sequences * CeilDiv(args.channels, kChannelsInTask), [&](int64_t task) {
    ConvolveChannels(args, Sequence(args, task % sequences), task / sequences * kChannelsInTask);
  });
}

void DeltaRule(const DeltaRuleArgs& args, Team& team) {
  const int64_t sequences = *args.sequences, parts = CeilDiv(args.value_dim, kValuesInTask);
  team.ForEach(args.heads * sequences * parts, [&](int64_t task) {
    UpdateRows(args, Sequence(args, task / parts % sequences), task / parts / sequences, task % parts * kValuesInTask);
  });
}

}  // namespace treadle
