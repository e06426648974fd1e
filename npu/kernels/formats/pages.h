// A page of the cache, for one head: its keys, its values and, if they are integers, a scale for each key and value.
//
// The elements are float, int16_t or int8_t. Products take integers two at a time, so those lie in pairs. Keys are one
// panel, [dims / 2, kPageSize, 2], whose outputs are the tokens. Values are a panel [kPageSize / 2, kPanel, 2] for each
// kPanel dimensions. A latent cache has no values, since they are the start of its keys.
#pragma once

#include <cmath>

#include "npu/kernels/formats/panel.h"
#include "npu/kernels/formats/rotation.h"

namespace treadle {

static_assert(kPageSize == kPanel, "a page of keys is multiplied as one panel");

// Elements that lie together in a lane.
template <typename T>
constexpr int kPacked = std::is_integral_v<T> ? 2 : 1;

// What a 16-bit vector's Euclidean norm is scaled to. With its rounding, a dot product of two stays within 31 bits.
constexpr float kShortNorm = 32700;

// A key, a value or a query, as a product takes it: `scale` times the elements. Integers are followed by zeros.
template <typename T>
struct Encoded {
  using Element = std::conditional_t<std::is_integral_v<T>, int16_t, float>;

  alignas(kCacheLine) Element elements[kMostKeyDim];
  float scale;

  // A vector that is not finite gets a scale that is not.
  void Set(const float* x, int64_t dim) {
    if constexpr (std::is_integral_v<T>) {
      Vec squares = {}, peaks = {};
      for (int64_t i = 0; i < dim; i += kLanes) {
        const Vec values = Load(x + i, dim - i);
        squares = MulAdd(values, values, squares);
        if (sizeof(T) == 1) peaks = Max(peaks, Abs(values));
      }
      const float norm = std::sqrt(SumOfLanes(squares) + 1e-36f);
      scale = sizeof(T) == 1 ? (MaxOfLanes(peaks) + 1e-18f) / 127 + 0 * norm : norm * (1 / kShortNorm);
      const auto rounded = [&, inverse = 1 / scale](int64_t i) { return RoundToInt(Load(x + i, dim - i) * inverse); };
      for (int64_t i = 0; i < dim; i += 2 * kLanes) Write(elements + i, PackShorts(rounded(i), rounded(i + kLanes)));
    } else {
      std::copy_n(x, dim, elements);
      scale = 1;
    }
  }
};

// Keys have outliers, which would leave few of 8 bits to the rest. So in an int8 cache keys and queries are both
// multiplied by the Hadamard matrix, in as many whole groups as they have.
inline void SpreadOutliers(float* x, int64_t dim) {
  for (int64_t first = 0; first + kGroup <= dim; first += kGroup) {
    Group group;
    LoadGroup(x + first, kGroup, group);
    Hadamard(group);
    for (int v = 0; v < kGroupVectors; ++v) Store(x + first + v * kLanes, group[v] * 0.125f);
  }
}

template <typename T>
class Pages {
 public:
  static constexpr int kPack = kPacked<T>, kValuePanel = kPageSize * kPanel;

  template <typename Args>
  explicit Pages(const Args& args)
      : data_(const_cast<uint8_t*>(args.cache)),
        kv_heads_(args.kv_heads),
        bytes_(args.page_bytes),
        dim_(args.head_dim) {}

  T* Keys(int64_t page, int64_t head) const { return reinterpret_cast<T*>(data_ + (page * kv_heads_ + head) * bytes_); }

  // These take what Keys gives. The keys' scales come first.
  T* Values(T* keys) const { return keys + RoundUp(dim_, 2) * kPageSize; }
  float* Scales(T* keys) const { return reinterpret_cast<float*>(keys + bytes_ / sizeof(T)) - 2 * kPageSize; }

  // Without a `value`, the key is a latent.
  void Put(int64_t page, int64_t head, int64_t slot, const float* key, const float* value) const {
    T *keys = Keys(page, head), *values = Values(keys);
    Encoded<T> x;
    x.Set(key, dim_);
    for (int64_t i = 0; i < dim_; i += kPack) {
      for (int j = 0; j < kPack; ++j) keys[i * kPageSize + slot * kPack + j] = x.elements[i + j];
    }
    if (kPack > 1) Scales(keys)[slot] = x.scale;
    if (value) {
      x.Set(value, dim_);
      values += slot / kPack * kPanel * kPack + slot % kPack;
      for (uint64_t i = 0; i < uint64_t(dim_); ++i)
        values[i / kPanel * kValuePanel + i % kPanel * kPack] = x.elements[i];
    }
    if (kPack > 1) Scales(keys)[kPageSize + slot] = x.scale;
  }

 private:
  uint8_t* data_;
  int64_t kv_heads_, bytes_, dim_;
};

// Calls `body` with the cache of a kernel's arguments, as Pages of the right type.
template <typename Args, typename Body>
void WithPages(const Args& args, Body body) {
  if (args.itemsize == 4) return body(Pages<float>(args));
  args.itemsize == 2 ? body(Pages<int16_t>(args)) : body(Pages<int8_t>(args));
}

}  // namespace treadle
