// Rotary positions, and the write to the paged cache that follows them.
#include <cmath>

#include "npu/kernels/norm.h"
#include "npu/kernels/ops.h"
#include "npu/kernels/team.h"

namespace treadle {
namespace {

void Put(float* to, float x) { *to = x; }

// Saturates, because one infinite key would turn the rest of its sequence into NaN.
void Put(Half* to, float x) { to->bits = HalfBits(std::clamp(x, -65504.f, 65504.f)); }

// Element i pairs with element i + pairs.
void Turn(float* head, const float* angles, int64_t pairs) {
  for (int64_t i = 0; i < pairs; i += kLanes) {
    const int64_t left = pairs - i;
    const F8 cos = Load(angles + i, left), sin = Load(angles + pairs + i, left);
    const F8 a = Load(head + i, left), b = Load(head + pairs + i, left);
    Store(head + i, a * cos - b * sin, left);
    Store(head + pairs + i, b * cos + a * sin, left);
  }
}

// Turns a copy. Interleaved pairs are parted first; queries and keys get the same order, so their product is unchanged.
void TurnCopy(const float* from, float* to, const float* angles, int64_t pairs, bool interleaved) {
  for (int64_t i = 0; i < 2 * pairs; ++i) to[interleaved ? i / 2 + i % 2 * pairs : i] = from[i];
  Turn(to, angles, pairs);
}

template <typename Args>
int64_t PageOf(const Args& args, int64_t token) {
  return args.page_tables[args.table_starts[token] + args.positions[token] / kPageSize];
}

template <typename T>
void TurnAndCache(const RopeAndCacheArgs& args, int64_t token) {
  const int64_t dim = args.head_dim, heads = args.all_heads - 2 * args.kv_heads;
  float* qkv = args.qkv + token * args.all_heads * dim;
  for (int64_t head = 0; head < heads + args.kv_heads; ++head) {
    float* x = qkv + head * dim;
    if (const float* norm = head < heads ? args.query_norm : args.key_norm) NormRow(x, norm, args.eps, dim, false, x);
    Turn(x, args.angles + token * 2 * args.pairs, args.pairs);
  }
  const int64_t page = PageOf(args, token), slot = args.positions[token] % kPageSize;
  for (int64_t head = 0; head < args.kv_heads; ++head) {
    const float *key = qkv + (heads + head) * dim, *value = key + args.kv_heads * dim;
    const int64_t index = page * args.kv_heads + head;
    T* keys = static_cast<T*>(args.keys.data) + index * dim * kPageSize;
    T* values = static_cast<T*>(args.values.data) + index * args.value_panels * kPageSize * kPanel;
    for (int64_t i = 0; i < dim; ++i) {
      Put(keys + i * kPageSize + slot, key[i]);
      Put(values + (i / kPanel * kPageSize + slot) * kPanel + i % kPanel, value[i]);
    }
  }
}

template <typename T>
void TurnAndCache(const RopeAndCacheLatentArgs& args, int64_t token) {
  const float *angles = args.angles + token * 2 * args.pairs, *latent = args.latents + token * args.key_dim;
  for (int64_t head = token * args.heads; head < (token + 1) * args.heads; ++head) {
    float* joined = args.joined + head * args.key_dim;
    std::copy_n(args.absorbed + head * args.rank, args.rank, joined);
    const float* rotary = args.queries + (head + 1) * args.query_dim - 2 * args.pairs;
    TurnCopy(rotary, joined + args.rank, angles, args.pairs, args.interleaved);
  }
  float key[1024];
  NormRow(latent, args.norm, args.eps, args.rank, false, key);
  TurnCopy(latent + args.rank, key + args.rank, angles, args.pairs, args.interleaved);
  T* keys = static_cast<T*>(args.keys.data) + PageOf(args, token) * args.key_dim * kPageSize;
  for (int64_t i = 0; i < args.key_dim; ++i) Put(keys + i * kPageSize + args.positions[token] % kPageSize, key[i]);
}

template <typename Args>
void TurnAndCacheAll(const Args& args, Team& team) {
  const bool wide = args.keys.type == Floats::Type::kFloat32;
  team.ForEach(*args.rows,
               [&](int64_t token) { wide ? TurnAndCache<float>(args, token) : TurnAndCache<Half>(args, token); });
}

}  // namespace

void RopeAngles(const RopeAnglesArgs& args, Team& team) {
  team.ForEach(*args.rows, [&](int64_t token) {
    float* out = args.out + token * 2 * args.pairs;
    for (int64_t i = 0; i < args.pairs; ++i) {
      const float angle = args.positions[token] * args.frequencies[i];
      out[i] = std::cos(angle) * args.magnitude;
      out[args.pairs + i] = std::sin(angle) * args.magnitude;
    }
  });
}

void RopeAndCache(const RopeAndCacheArgs& args, Team& team) { TurnAndCacheAll(args, team); }

void RopeAndCacheLatent(const RopeAndCacheLatentArgs& args, Team& team) { TurnAndCacheAll(args, team); }

}  // namespace treadle
