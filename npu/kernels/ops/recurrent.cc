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
      Vec sum = args.bias ? Load(args.bias + first + i, count - i) : Vec{};
      for (int64_t tap = 0; tap < args.taps; ++tap) {
        sum = MulAdd(Load(inputs[tap] + i, count - i), Load(args.weight + tap * channels + first + i, count - i), sum);
      }
      Store(args.out + row * channels + first + i, args.silu ? sum * Sigmoid(sum) : sum, count - i);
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

// Takes the values of one head from `first` on through a sequence. advance(row, head, values, state, answers) is one
// token. `values` are its own of `inputs`, which are laid out as the output is, but in rows of `args.width`.
template <typename Args, typename Advance>
void ScanValues(const Args& args, const float* inputs, const Sequence& sequence, int64_t head, int64_t first,
                Advance advance) {
  const int64_t dim = args.key_dim, count = std::min<int64_t>(kValuesInTask, args.value_dim - first);
  // Each task's part of a slot is one stretch of memory.
  const auto stored = [&](int64_t slot, int64_t k) {
    return args.states + ((slot * args.heads + head) * args.value_dim + first) * dim + k * count;
  };
  StateRow state[kMostHeadDim];
  for (int64_t k = 0; k < RoundUp(dim, 2); ++k) {
    const bool is_stored = sequence.Source() >= 0 && k < dim;
    for (int v = 0; v < kTaskVectors; ++v) {
      state[k][v] = is_stored ? Load(stored(sequence.Source(), k) + v * kLanes, count - v * kLanes) : Vec{};
    }
  }
  for (int64_t row = sequence.begin; row < sequence.end; ++row) {
    const float* own = inputs + row * args.width + head * args.value_dim + first;
    float* out = args.out + (row * args.heads + head) * args.value_dim + first;
    StateRow values, answers;
    for (int v = 0; v < kTaskVectors; ++v) values[v] = Load(own + v * kLanes, count - v * kLanes);
    advance(row, head, values, state, answers);
    for (int v = 0; v < kTaskVectors; ++v) Store(out + v * kLanes, answers[v], count - v * kLanes);
    if (const int64_t target = sequence.Target(row); target >= 0) {
      for (int64_t k = 0; k < dim; ++k) {
        for (int v = 0; v < kTaskVectors; ++v) Store(stored(target, k) + v * kLanes, state[k][v], count - v * kLanes);
      }
    }
  }
}

// Here and in Convolve, a sequence's tasks lie apart, so that each thread gets its share of a long prompt.
template <typename Args, typename Advance>
void Scan(const Args& args, const float* inputs, Team& team, Advance advance) {
  const int64_t sequences = *args.sequences, parts = CeilDiv(args.value_dim, kValuesInTask);
  team.ForEach(args.heads * sequences * parts, [&](int64_t task) {
    const Sequence sequence(args, task / parts % sequences);
    ScanValues(args, inputs, sequence, task / parts / sequences, task % parts * kValuesInTask, advance);
  });
}

// A token's query and key for one head, at their lengths.
struct QueryAndKey {
  template <typename Args>
  QueryAndKey(const Args& args, int64_t row, int64_t head) {
    const int64_t dim = args.key_dim;
    const float* shared = args.qkv + row * args.width + head / (args.heads / args.key_heads) * dim;
    Normalize(shared, dim, 1 / std::sqrt(static_cast<float>(dim)), query);
    Normalize(shared + args.key_heads * dim, dim, 1, key);
  }

  float query[kMostHeadDim], key[kMostHeadDim];
};

float Softplus(float x) { return x > 20 ? x : std::log1p(std::exp(x)); }
float Sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

}  // namespace

void Convolve(const ConvolveArgs& args, Team& team) {
  const int64_t sequences = *args.sequences;
  team.ForEach(sequences * CeilDiv(args.channels, kChannelsInTask), [&](int64_t task) {
    ConvolveChannels(args, Sequence(args, task % sequences), task / sequences * kChannelsInTask);
  });
}

void DeltaRule(const DeltaRuleArgs& args, Team& team) {
  const int64_t depth = RoundUp(args.key_dim, 2);
  const auto advance = [&](int64_t row, int64_t head, const StateRow& values, StateRow* state, StateRow& answers) {
    const QueryAndKey own(args, row, head);
    const float* gates = args.gates + row * 2 * args.heads + head;
    const float fade = std::exp(args.decay_rate[head] * Softplus(gates[args.heads] + args.decay_bias[head]));
    const float strength = Sigmoid(gates[0]);
    StateRow corrections;
    WeighRows(own.key, depth, [&](int64_t k, int v) { return state[k][v]; }, corrections);
    TREADLE_UNROLL
    for (int v = 0; v < kTaskVectors; ++v) corrections[v] = (values[v] - corrections[v] * fade) * strength;
    const auto update = [&](int64_t k, int v) {
      return state[k][v] = MulAdd(corrections[v], Splat(own.key[k]), state[k][v] * fade);
    };
    WeighRows(own.query, depth, update, answers);
  };
  Scan(args, args.qkv + 2 * args.key_heads * args.key_dim, team, advance);
}

void ChannelDeltaRule(const ChannelDeltaRuleArgs& args, Team& team) {
  const int64_t dim = args.key_dim, depth = RoundUp(dim, 2);
  const auto advance = [&](int64_t row, int64_t head, const StateRow& values, StateRow* state, StateRow& answers) {
    const QueryAndKey own(args, row, head);
    const float *inputs = args.decays + (row * args.heads + head) * dim, *bias = args.decay_bias + head * dim;
    float fades[kMostHeadDim];
    for (int64_t k = 0; k < dim; k += kLanes) {
      Store(fades + k, Exp(args.decay_rate[head] * Softplus(Load(inputs + k, dim - k) + Load(bias + k, dim - k))));
    }
    const float strength = Sigmoid(args.strengths[row * args.heads + head]);
    StateRow corrections;
    WeighRows(own.key, depth, [&](int64_t k, int v) { return state[k][v] *= fades[k]; }, corrections);
    TREADLE_UNROLL
    for (int v = 0; v < kTaskVectors; ++v) corrections[v] = (values[v] - corrections[v]) * strength;
    const auto update = [&](int64_t k, int v) {
      return state[k][v] = MulAdd(corrections[v], Splat(own.key[k]), state[k][v]);
    };
    WeighRows(own.query, depth, update, answers);
  };
  Scan(args, args.qkv + 2 * args.key_heads * dim, team, advance);
}

void SelectiveScan(const SelectiveScanArgs& args, Team& team) {
  const int64_t size = args.key_dim;
  const auto advance = [&](int64_t row, int64_t head, const StateRow& x, StateRow* state, StateRow& answers) {
    const float* shared =
        args.xbc + row * args.width + args.heads * args.value_dim + head / (args.heads / args.groups) * size;
    const float step = Softplus(args.times[row * args.heads + head] + args.decay_bias[head]);
    const float time = std::clamp<float>(step, args.least_time, args.most_time),
                fade = std::exp(args.decay_rate[head] * time);
    float b[kMostHeadDim], c[kMostHeadDim];
    for (int64_t k = 0; k < size; k += kLanes) {
      Store(b + k, Load(shared + k, size - k) * time);
      Store(c + k, Load(shared + args.groups * size + k, size - k));
    }
    const auto update = [&](int64_t k, int v) { return state[k][v] = MulAdd(x[v], Splat(b[k]), state[k][v] * fade); };
    WeighRows(c, RoundUp(size, 2), update, answers);
    for (int v = 0; v < kTaskVectors; ++v) answers[v] = MulAdd(x[v], Splat(args.skip[head]), answers[v]);
  };
  Scan(args, args.xbc, team, advance);
}

}  // namespace treadle
