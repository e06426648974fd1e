// Layers whose state has a fixed size. A task takes a part of one sequence's state through its tokens, one at a time,
// so prefill and decode do the same arithmetic, and a state that is stored and taken up again loses nothing.
#include <cmath>

#include "npu/kernels/ops.h"
#include "npu/kernels/simd.h"
#include "npu/kernels/team.h"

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
      F8 sum = {};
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

// A state's row belongs to one value, and meets no other row. A task's rows stay in the first-level cache.
constexpr int kRowsInTask = 32, kRowsInTile = 8;

// Writes `x` at the given length, and fills the last vector with zeros.
void Normalize(const float* x, int64_t size, float length, F8* out) {
  F8 squares = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    const F8 values = out[i / kLanes] = Load(x + i, size - i);
    squares = MulAdd(values, values, squares);
  }
  const float factor = length / std::sqrt(SumOfLanes(squares) + 1e-6f);
  for (int64_t v = 0; v < CeilDiv(size, kLanes); ++v) out[v] *= factor;
}

// One token on a tile of rows, each of `vectors` vectors. Returns their products with the query.
F8 UpdateTile(F8* tile, int64_t vectors, const F8* query, const F8* key, F8 values, float fade, float strength) {
  static_assert(kRowsInTile == kLanes);
  F8 sums[kRowsInTile] = {}, recalled = {}, answers = {};
  for (int64_t v = 0; v < vectors; ++v) {
    TREADLE_UNROLL
    for (int r = 0; r < kRowsInTile; ++r) sums[r] = MulAdd(tile[r * vectors + v], key[v], sums[r]);
  }
  TREADLE_UNROLL
  for (int r = 0; r < kRowsInTile; ++r) recalled[r] = SumOfLanes(sums[r]);
  const F8 corrections = (values - recalled * fade) * strength;
  // Half a tile at a time, for the registers.
  for (int first = 0; first < kRowsInTile; first += kRowsInTile / 2) {
    F8 products[kRowsInTile / 2] = {};
    for (int64_t v = 0; v < vectors; ++v) {
      TREADLE_UNROLL
      for (int r = 0; r < kRowsInTile / 2; ++r) {
        F8& state = tile[(first + r) * vectors + v];
        state = MulAdd(Splat(corrections[first + r]), key[v], state * fade);
        products[r] = MulAdd(state, query[v], products[r]);
      }
    }
    TREADLE_UNROLL
    for (int r = 0; r < kRowsInTile / 2; ++r) answers[first + r] = SumOfLanes(products[r]);
  }
  return answers;
}

void UpdateRows(const DeltaRuleArgs& args, const Sequence& sequence, int64_t head, int64_t first) {
  const int64_t dim = args.key_dim, vectors = CeilDiv(dim, kLanes), keys_width = args.key_heads * dim;
  const int64_t count = std::min<int64_t>(kRowsInTask, args.value_dim - first);
  const auto stored = [&](int64_t slot, int64_t r) {
    return args.states + ((slot * args.heads + head) * args.value_dim + first + r) * dim;
  };
  F8 state[kRowsInTask * kMostHeadDim / kLanes], query[kMostHeadDim / kLanes], key[kMostHeadDim / kLanes];
  for (int64_t r = 0; r < CeilDiv(count, kRowsInTile) * kRowsInTile; ++r) {
    const bool is_stored = sequence.Source() >= 0 && r < count;
    for (int64_t v = 0; v < vectors; ++v) {
      state[r * vectors + v] = is_stored ? Load(stored(sequence.Source(), r) + v * kLanes, dim - v * kLanes) : F8{};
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
    for (int64_t r = 0; r < count; r += kRowsInTile) {
      const F8 answers =
          UpdateTile(state + r * vectors, vectors, query, key, Load(values + r, count - r), fade, strength);
      Store(out + r, answers, count - r);
    }
    if (const int64_t target = sequence.Target(row); target >= 0) {
      for (int64_t r = 0; r < count; ++r) std::memcpy(stored(target, r), state + r * vectors, dim * sizeof(float));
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
  const int64_t sequences = *args.sequences, parts = CeilDiv(args.value_dim, kRowsInTask);
  team.ForEach(args.heads * sequences * parts, [&](int64_t task) {
    UpdateRows(args, Sequence(args, task / parts % sequences), task / parts / sequences, task % parts * kRowsInTask);
  });
}

}  // namespace treadle
