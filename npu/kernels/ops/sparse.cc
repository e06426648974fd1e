// Attention over chosen rows of a cache. A token's work reads nothing of the other tokens in its step but their rows.
#include <cmath>

#include "npu/kernels/ops.h"
#include "npu/kernels/ops/norm.h"
#include "npu/kernels/threads/team.h"

namespace treadle {
namespace {

constexpr int kHeadsInTask = 8;

// Where row `index` of a token's sequence lies, in a cache with a row for each `stride` tokens.
template <typename Args>
int32_t PlaceOf(const Args& args, int64_t token, int64_t index, int64_t stride) {
  const int64_t last = (index + 1) * stride - 1, page = args.page_tables[args.table_starts[token] + last / kPageSize];
  return page * CeilDiv(kPageSize, stride) + last % kPageSize / stride;
}

// To the nearest float16, or the largest. Scaling down gives a float32 whose bits hold the float16's.
Half ToHalf(float x) {
  const float scaled = std::min(std::abs(x), 65504.f) * 0x1p-112f;
  return {static_cast<uint16_t>((Read<uint32_t>(&x) >> 16 & 0x8000) | (Read<uint32_t>(&scaled) + 0x1000) >> 13)};
}

void Put(const float* row, int64_t width, const Floats& cache, int64_t place) {
  if (cache.type == Floats::Type::kFloat32) {
    std::copy_n(row, width, static_cast<float*>(cache.data) + place * width);
  } else {
    std::transform(row, row + width, static_cast<Half*>(cache.data) + place * width, ToHalf);
  }
}

// Reads `count` values from `offset` on, and fills the last vector with zeros.
void Get(const Floats& cache, int64_t offset, int64_t count, float* to) {
  cache.Visit([&](const auto* from) {
    for (int64_t i = 0; i < count; i += kLanes) Store(to + i, Load(from + offset + i, count - i));
  });
}

float Dot(const float* a, const float* b, int64_t size) {
  Vec sum = {};
  for (int64_t i = 0; i < size; i += kLanes) sum = MulAdd(Load(a + i, size - i), Load(b + i, size - i), sum);
  return SumOfLanes(sum);
}

void Compress(const WriteCompressedArgs& args, int64_t token) {
  const int64_t width = args.width, end = args.positions[token] + 1, count = std::min<int64_t>(args.span, end);
  float key[kMostKeyDim];
  for (int64_t i = 0; i < width; i += kLanes) {
    Vec peak = Splat(-1e30f), total = {}, sum = {};
    for (int64_t at = 0; at < count; ++at) {
      // The run before, if it takes part, gives its first columns.
      const int64_t column = (at < count - args.stride ? 0 : args.columns - width) + i, left = width - i;
      const int64_t offset = args.places[token * args.span + at] * 2 * args.columns + column;
      float value[kLanes], input[kLanes];
      Get(args.recent, offset, std::min<int64_t>(left, kLanes), value);
      Get(args.recent, offset + args.columns, std::min<int64_t>(left, kLanes), input);
      const Vec gate = Load(input) + Load(args.bias + at % args.stride * args.columns + column, left);
      const Vec higher = Max(peak, gate), fade = Exp(peak - higher), weight = Exp(gate - higher);
      total = MulAdd(total, fade, weight);
      sum = MulAdd(sum, fade, weight * Load(value));
      peak = higher;
    }
    Store(key + i, sum / total);
  }
  NormRow(key, args.norm, args.eps, width, false, key);
  for (int64_t i = 0; i < args.pairs; ++i) {
    float* pair = key + width - 2 * (args.pairs - i);
    const float angle = static_cast<float>(end - args.stride) * args.frequencies[i], a = pair[0], b = pair[1];
    const float cos = std::cos(angle) * args.magnitude, sin = std::sin(angle) * args.magnitude;
    pair[0] = a * cos - b * sin;
    pair[1] = b * cos + a * sin;
  }
  Put(key, width, args.cache, PlaceOf(args, token, end / args.stride - 1, args.stride));
}

struct Candidate {
  float merit;
  int32_t index;
};

bool IsBetter(Candidate a, Candidate b) { return a.merit > b.merit || (a.merit == b.merit && a.index < b.index); }

float Merit(const SelectTokensArgs& args, int64_t token, int64_t index) {
  float key[kMostKeyDim], merit = 0;
  Get(args.cache, PlaceOf(args, token, index, args.stride) * args.width, args.width, key);
  for (int64_t head = token * args.heads; head < (token + 1) * args.heads; ++head) {
    merit += args.weights[head] * std::max(Dot(args.queries + head * args.width, key, args.width), 0.f);
  }
  return std::isnan(merit) ? -INFINITY : merit;  // The heap needs an order.
}

// The best so far are a heap, with the worst of them on top.
void Select(const SelectTokensArgs& args, int64_t token) {
  const int64_t rows = (args.positions[token] + 1) / args.stride, kept = std::min(rows, args.count);
  int32_t* places = args.places + token * args.count;
  if (rows > kept) {
    Candidate* best = reinterpret_cast<Candidate*>(args.candidates) + token * args.count;
    for (int32_t index = 0; index < kept; ++index) best[index] = {Merit(args, token, index), index};
    std::make_heap(best, best + kept, IsBetter);
    for (int32_t index = kept; index < rows; ++index) {
      const Candidate next = {Merit(args, token, index), index};
      if (!IsBetter(next, best[0])) continue;
      std::pop_heap(best, best + kept, IsBetter);
      best[kept - 1] = next;
      std::push_heap(best, best + kept, IsBetter);
    }
    std::transform(best, best + kept, places, [](Candidate each) { return each.index; });
    std::sort(places, places + kept);
  }
  for (int64_t i = 0; i < args.count; ++i) {
    places[i] = i < kept ? PlaceOf(args, token, rows > kept ? places[i] : i, args.stride) : -1;
  }
}

// One head's softmax so far. A sink is a first key whose value is zero.
struct Mixing {
  void Add(float score, const float* value, int64_t rank) {
    const bool is_peak = score > peak;
    const float change = std::exp(is_peak ? peak - score : score - peak);
    const float fade = is_peak ? change : 1, weight = is_peak ? 1 : change;
    for (int64_t i = 0; i < rank; i += kLanes)
      Store(sum + i, MulAdd(Load(value + i), Splat(weight), Load(sum + i) * fade));
    total = total * fade + weight;
    peak = std::max(peak, score);
  }

  float peak, total, sum[kMostKeyDim];
};

void AttendHeads(const AttendSelectedArgs& args, int64_t token, int64_t first) {
  const int64_t count = std::min<int64_t>(kHeadsInTask, args.heads - first), rank = args.rank, rest = args.width - rank;
  Mixing heads[kHeadsInTask];
  for (int64_t head = 0; head < count; ++head) {
    heads[head].peak = args.sinks ? args.sinks[first + head] : -INFINITY;
    heads[head].total = args.sinks != nullptr;
    std::fill_n(heads[head].sum, RoundUp(rank, kLanes), 0.f);
  }
  const auto take = [&](const int32_t* places, int64_t most, const Floats& cache) {
    for (int64_t at = 0; at < most && places[at] >= 0; ++at) {
      float key[kMostKeyDim];
      Get(cache, places[at] * args.width, args.width, key);
      for (int64_t head = 0, own = token * args.heads + first; head < count; ++head, ++own) {
        const float end = rest ? Dot(args.ends + (own + 1) * args.end_dim - rest, key + rank, rest) : 0;
        heads[head].Add((Dot(args.queries + own * rank, key, rank) + end) * args.scale, key, rank);
      }
    }
  };
  take(args.places + token * args.count, args.count, args.cache);
  if (args.more_places) take(args.more_places + token * args.more_count, args.more_count, args.more_cache);
  for (int64_t head = 0; head < count; ++head) {
    float* out = args.out + (token * args.heads + first + head) * rank;
    for (int64_t i = 0; i < rank; i += kLanes) Store(out + i, Load(heads[head].sum + i) / heads[head].total, rank - i);
  }
}

}  // namespace

void WriteTokens(const WriteTokensArgs& args, Team& team) {
  team.ForRows(*args.rows, [&](int64_t token) {
    Put(args.x + token * args.width, args.width, args.cache, PlaceOf(args, token, args.positions[token], 1));
  });
}

void WriteCompressed(const WriteCompressedArgs& args, Team& team) {
  team.ForRows(*args.rows, [&](int64_t token) {
    if ((args.positions[token] + 1) % args.stride == 0) Compress(args, token);
  });
}

void LatestTokens(const LatestTokensArgs& args, Team& team) {
  team.ForRows(*args.rows, [&](int64_t token) {
    const int64_t rows = (args.positions[token] + 1) / args.stride, first = std::max<int64_t>(rows - args.count, 0);
    for (int64_t i = 0; i < args.count; ++i) {
      args.places[token * args.count + i] = first + i < rows ? PlaceOf(args, token, first + i, args.stride) : -1;
    }
  });
}

void SelectTokens(const SelectTokensArgs& args, Team& team) {
  team.ForEach(*args.rows, [&](int64_t token) { Select(args, token); });
}

void AttendSelected(const AttendSelectedArgs& args, Team& team) {
  const int64_t parts = CeilDiv(args.heads, kHeadsInTask);
  team.ForEach(*args.rows * parts, [&](int64_t task) { AttendHeads(args, task / parts, task % parts * kHeadsInTask); });
}

}  // namespace treadle
