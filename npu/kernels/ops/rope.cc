// Rotary positions, and the write to the paged cache that follows them.
#include <cmath>

#include "npu/kernels/formats/pages.h"
#include "npu/kernels/ops/norm.h"
#include "npu/kernels/threads/team.h"

namespace treadle {
namespace {

// Element i pairs with element i + pairs.
void Turn(float* head, const float* angles, int64_t pairs) {
  for (int64_t i = 0; i < pairs; i += kLanes) {
    const int64_t left = pairs - i;
    const Vec cos = Load(angles + i, left), sin = Load(angles + pairs + i, left);
    const Vec a = Load(head + i, left), b = Load(head + pairs + i, left);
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
void TurnAndCache(const RopeAndCacheArgs& args, const Pages<T>& pages, int64_t token) {
  const int64_t dim = args.head_dim, heads = args.all_heads - 2 * args.kv_heads;
  float* qkv = args.qkv + token * args.all_heads * dim;
  for (int64_t head = 0; head < heads + args.kv_heads; ++head) {
    float* x = qkv + head * dim;
    if (const float* norm = head < heads ? args.query_norm : args.key_norm) NormRow(x, norm, args.eps, dim, false, x);
    Turn(x, args.angles + token * 2 * args.pairs, args.pairs);
    if (sizeof(T) == 1) SpreadOutliers(x, dim);
  }
  const int64_t page = PageOf(args, token), slot = args.positions[token] % kPageSize;
  for (int64_t head = 0; head < args.kv_heads; ++head) {
    const float* key = qkv + (heads + head) * dim;
    pages.Put(page, head, slot, key, key + args.kv_heads * dim);
  }
}

template <typename T>
void TurnAndCache(const RopeAndCacheLatentArgs& args, const Pages<T>& pages, int64_t token) {
  const float *angles = args.angles + token * 2 * args.pairs, *latent = args.latents + token * args.head_dim;
  for (int64_t head = token * args.heads; head < (token + 1) * args.heads; ++head) {
    float* joined = args.joined + head * args.head_dim;
    std::copy_n(args.absorbed + head * args.rank, args.rank, joined);
    const float* rotary = args.queries + (head + 1) * args.query_dim - 2 * args.pairs;
    TurnCopy(rotary, joined + args.rank, angles, args.pairs, args.interleaved);
  }
  float key[kMostKeyDim];
  NormRow(latent, args.norm, args.eps, args.rank, false, key);
  TurnCopy(latent + args.rank, key + args.rank, angles, args.pairs, args.interleaved);
  pages.Put(PageOf(args, token), 0, args.positions[token] % kPageSize, key, nullptr);
}

template <typename Args>
void TurnAndCacheAll(const Args& args, Team& team) {
  WithPages(args, [&](const auto& pages) {
    team.ForRows(*args.rows, [&](int64_t token) { TurnAndCache(args, pages, token); });
  });
}

}  // namespace

void RopeAngles(const RopeAnglesArgs& args, Team& team) {
  team.ForRows(*args.rows, [&](int64_t token) {
    float* out = args.out + token * 2 * args.pairs;
    for (int64_t i = 0; i < args.pairs; ++i) {
      const float angle = args.positions[token] * args.frequencies[i];
      out[i] = std::cos(angle) * args.magnitude;
      out[args.pairs + i] = std::sin(angle) * args.magnitude;
    }
  });
}

void Rotate(const RotateArgs& args, Team& team) {
  team.ForRows(*args.rows, [&](int64_t token) {
    const float *cos = args.angles + token * 2 * args.pairs, *sin = cos + args.pairs, sign = args.inverse ? -1 : 1;
    const int64_t step = args.interleaved ? 2 : 1, apart = args.interleaved ? 1 : args.pairs;
    for (int64_t head = token * args.heads; head < (token + 1) * args.heads; ++head) {
      float* x = args.x + head * args.dim + args.start;
      for (int64_t i = 0; i < args.pairs; ++i, x += step) {
        const float a = x[0], b = x[apart];
        x[0] = a * cos[i] - b * sign * sin[i];
        x[apart] = b * cos[i] + a * sign * sin[i];
      }
    }
  });
}

void RopeAndCache(const RopeAndCacheArgs& args, Team& team) { TurnAndCacheAll(args, team); }

void RopeAndCacheLatent(const RopeAndCacheLatentArgs& args, Team& team) { TurnAndCacheAll(args, team); }

}  // namespace treadle
