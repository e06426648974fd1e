// Attention over one span of the context: a tile of queries gets its scores, their softmax, and its weighted values.
#pragma once

#include "npu/kernels/ops/accumulate.h"

namespace treadle {

constexpr int kSpan = 256, kSpanPages = kSpan / kPageSize;
constexpr float kLog2E = 1.44269504f;

// One query's softmax over some keys is a row of floats: these two, then the values weighted by 2^(score - peak).
constexpr int kPeak = 0, kTotal = 1, kWeighted = kPanel;

template <typename T>
struct Query {
  Encoded<std::conditional_t<std::is_integral_v<T>, int16_t, float>> vector;
  int64_t begin, end;  // The positions that it sees.
  int64_t id;          // token * heads + head
};

// One head's pages in a span, for queries of one sequence that see positions from `begin` up to `end` between them.
template <typename T>
class Span {
 public:
  Span(const AttendArgs& args, const Pages<T>& pages, const int32_t* table, int64_t head, int64_t index, int64_t begin,
       int64_t end)
      : args_(args), first_(index * kSpan) {
    const int keys = Clip(end);
    // Earlier pages are outside the window, and may be another sequence's by now.
    for (int page = Clip(begin) / kPageSize; page * kPageSize < keys; ++page) {
      const int32_t* entry = table + index * kSpanPages + page;
      T* own = pages.Keys(*entry, head);
      const bool has_next = first_ + kSpan + page * kPageSize < end;
      keys_[page] = own;
      next_keys_[page] = has_next ? pages.Keys(entry[kSpanPages], head) : own;
      values_[page] = args.is_latent ? next_keys_[page] : pages.Values(own);
      scales_[page] = pages.Scales(own);
      for (int kind = 0; kIsInteger && kind < 2; ++kind) __builtin_prefetch(scales_[page] + kind * kPageSize);
    }
  }

  // `queries` are in order of position. One that sees none of the span gets a partial that means nothing. Only the
  // first tile to meet the span needs kFetches.
  template <bool kFetches, int kRows>
  void Attend(const Query<T>* queries, float* const* partials) const {
    const Keys keys = {Clip(queries[0].begin) / kPageSize * kPageSize, Clip(queries[kRows - 1].end)};
    if (keys.end <= keys.begin) return;
    alignas(kCacheLine) Scores scores[kRows];
    Score<kFetches, kRows>(queries, keys, scores);
    Mask(queries, kRows, keys, scores);
    float scales[kRows];
    Softmax<kRows>(keys, scores, partials, scales);
    // A key that only another query may see has weight 0, and leaves this one's sums as they were.
    if (args_.is_latent) return SumKeys<kRows>(scores, keys, partials);
    if constexpr (kIsInteger) {
      alignas(kCacheLine) Element rounded[kRows][kSpan + kMostPanels * kPageSize];
      for (int r = 0; r < kRows; ++r) RoundWeights(scores[r], keys, scales[r], rounded[r]);
      SumValues<kFetches, kRows>(rounded, scales, keys, partials);
    } else {
      SumValues<kFetches, kRows>(scores, nullptr, keys, partials);
    }
  }

 private:
  static constexpr bool kIsInteger = std::is_integral_v<T>;
  static constexpr int kMostPanels = 4;
  using Element = typename Encoded<T>::Element;
  using Sum = std::conditional_t<kIsInteger, IntVec, Vec>;
  using Scores = float[kSpan + kMostPanels * kPageSize];  // A tile may run past the last page.

  // Counted from the span's start. `begin` is that of a page.
  struct Keys {
    int begin, end;

    int LastPage() const { return (end - 1) / kPageSize; }
    int PaddedEnd() const { return RoundUp(end, kPageSize); }
  };

  static constexpr int PanelsFor(int rows) {
    const int fitting = kSumRegisters / (rows * kPanelVectors);
    return fitting >= 4 && kPanelVectors == 1 ? 4 : fitting >= 2 ? 2 : 1;
  }

  int Clip(int64_t position) const { return std::clamp<int64_t>(position - first_, 0, kSpan); }

  // In decoding the cache comes from memory, and its pages may lie anywhere. So scoring fetches the values, and summing
  // the values fetches the next span's keys.
  template <bool kFetches, int kRows>
  __attribute__((noinline)) void Score(const Query<T>* queries, Keys keys, Scores* scores) const {
    constexpr int kPanels = PanelsFor(kRows);
    const Element* rows[kRows];
    for (int r = 0; r < kRows; ++r) rows[r] = queries[r].vector.elements;
    for (int page = keys.begin / kPageSize; page <= keys.LastPage(); page += kPanels) {
      const T *panels[kPanels], *later[kPanels];
      const float* scales[kPanels];
      TREADLE_UNROLL
      for (int p = 0; p < kPanels; ++p) {
        const int held = std::min(page + p, keys.LastPage());
        panels[p] = keys_[held], later[p] = values_[held], scales[p] = scales_[held];
      }
      Sum sums[kRows][kPanels * kPanelVectors];
      Clear(sums);
      Accumulate<kFetches>(rows, 0, args_.head_dim, panels, later, sums);
      TREADLE_UNROLL
      for (int v = 0; v < kPanels * kPanelVectors; ++v) {
        const Vec of_keys = kIsInteger ? Load(scales[v / kPanelVectors] + v % kPanelVectors * kLanes) : Splat(1);
        TREADLE_UNROLL
        for (int r = 0; r < kRows; ++r) {
          Store(scores[r] + page * kPageSize + v * kLanes, ToFloat(sums[r][v]) * of_keys * queries[r].vector.scale);
        }
      }
    }
  }

  // Caps the scores that each query sees, and makes the others minus infinity.
  void Mask(const Query<T>* queries, int count, Keys keys, Scores* scores) const {
    const int end = keys.PaddedEnd();
    for (int r = 0; r < count; ++r) {
      float* row = scores[r];
      if (const float cap = args_.soft_cap * kLog2E) {
        for (int i = keys.begin; i < end; i += kLanes) Store(row + i, Capped(Load(row + i), cap));
      }
      const int from = Clip(queries[r].begin), to = Clip(queries[r].end);
      const auto mask = [&](int i) {
        const IntVec key = kLaneIndices + i;
        Store(row + i, key < from ? Splat(-INFINITY) : key < to ? Load(row + i) : Splat(-INFINITY));
      };
      for (int i = keys.begin; i < from; i += kLanes) mask(i);
      for (int i = std::max(to / kLanes * kLanes, keys.begin); i < end; i += kLanes) mask(i);
    }
  }

  // Turns scores into unnormalised weights, which take in their values' scales. A row's own scale makes those add up to
  // kShortNorm, so that its sums of 16-bit values stay within 31 bits. Rows go side by side, so that none waits.
  template <int kRows>
  __attribute__((noinline)) void Softmax(Keys keys, Scores* scores, float* const* partials, float* scales) const {
    Vec peaks[kRows], sums[2][kRows];
    Clear(sums);
    TREADLE_UNROLL
    for (Vec& peak : peaks) peak = Splat(-0x1p127f);
    for (int i = keys.begin; i < keys.PaddedEnd(); i += kLanes) {
      TREADLE_UNROLL
      for (int r = 0; r < kRows; ++r) peaks[r] = Max(peaks[r], Load(scores[r] + i));
    }
    TREADLE_UNROLL
    for (Vec& peak : peaks) peak = Fold(peak, kMax);
    for (int i = keys.begin; i < keys.PaddedEnd(); i += kLanes) {
      // What a page's earlier holder left may be NaN.
      const Vec stored = kIsInteger ? Load(scales_[i / kPageSize] + kPageSize + i % kPageSize) : Vec{};
      const Vec of_values = kIsInteger ? (kLaneIndices + i < keys.end ? stored : Vec{}) : Splat(1);
      TREADLE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vec weights = Exp2<kIsInteger>(Load(scores[r] + i) - peaks[r]);
        Store(scores[r] + i, weights * of_values);
        sums[0][r] += weights;
        sums[1][r] = MulAdd(weights, of_values, sums[1][r]);
      }
    }
    TREADLE_UNROLL
    for (int r = 0; r < kRows; ++r) {
      partials[r][kPeak] = peaks[r][0];
      partials[r][kTotal] = SumOfLanes(sums[0][r]);
      if (kIsInteger) scales[r] = SumOfLanes(sums[1][r]) * (1 / kShortNorm);
    }
  }

  static TREADLE_INLINE void RoundWeights(float* weights, Keys keys, float scale, int16_t* out) {
    Store(weights + keys.PaddedEnd(), Vec{});
    const auto rounded = [&, inverse = 1 / scale](int i) { return RoundToInt(Load(weights + i) * inverse); };
    for (int i = keys.begin; i < keys.PaddedEnd(); i += 2 * kLanes)
      Write(out + i, PackShorts(rounded(i), rounded(i + kLanes)));
  }

  template <bool kFetches, int kRows, typename Weights>
  __attribute__((noinline)) void SumValues(const Weights* weights, const float* scales, Keys keys,
                                           float* const* partials) const {
    constexpr int kPanels = PanelsFor(kRows);
    const Element* rows[kRows];
    for (int r = 0; r < kRows; ++r) rows[r] = weights[r];
    const int value_panels = CeilDiv(args_.value_dim, kPanel);
    for (int panel = 0; panel < value_panels; panel += kPanels) {
      Sum sums[kRows][kPanels * kPanelVectors];
      Clear(sums);
      int held[kPanels];
      TREADLE_UNROLL
      for (int p = 0; p < kPanels; ++p) held[p] = std::min(panel + p, value_panels - 1);
      for (int key = keys.begin; key < keys.end; key += kPageSize) {
        const T *panels[kPanels], *later[kPanels];
        TREADLE_UNROLL
        for (int p = 0; p < kPanels; ++p) {
          panels[p] = values_[key / kPageSize] + held[p] * Pages<T>::kValuePanel;
          later[p] = next_keys_[key / kPageSize] + held[p] * Pages<T>::kValuePanel;
        }
        Accumulate<kFetches>(rows, key, std::min(key + kPageSize, keys.end), panels, later, sums);
      }
      TREADLE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        TREADLE_UNROLL
        for (int v = 0; v < kPanels * kPanelVectors; ++v) {
          float* to = partials[r] + kWeighted + held[v / kPanelVectors] * kPanel + v % kPanelVectors * kLanes;
          Store(to, ToFloat(sums[r][v]) * (kIsInteger ? scales[r] : 1));
        }
      }
    }
  }

  // For a latent cache, whose values are its keys. Those lie transposed, so each lane sums some of them, in floats.
  template <int kRows>
  __attribute__((noinline)) void SumKeys(const Scores* weights, Keys keys, float* const* partials) const {
    constexpr int kPack = kPacked<T>;
    for (int64_t dim = 0; dim < args_.value_dim; dim += kPack) {
      Vec sums[kRows][kPack];
      Clear(sums);
      for (int key = keys.begin; key < keys.end; key += kLanes) {
        const Sum stored = Load(keys_[key / kPageSize] + dim * kPageSize + key % kPageSize * kPack);
        Vec values[kPack];
        if constexpr (kIsInteger) {
          values[0] = ToFloat(LowShorts(stored)), values[1] = ToFloat(HighShorts(stored));
        } else {
          values[0] = kLaneIndices + key < keys.end ? stored : Vec{};  // An earlier holder may have left NaN.
        }
        TREADLE_UNROLL
        for (int i = 0; i < kRows * kPack; ++i) {
          sums[i / kPack][i % kPack] =
              MulAdd(Load(weights[i / kPack] + key), values[i % kPack], sums[i / kPack][i % kPack]);
        }
      }
      TREADLE_UNROLL
      for (int i = 0; i < kRows * kPack; ++i)
        partials[i / kPack][kWeighted + dim + i % kPack] = SumOfLanes(sums[i / kPack][i % kPack]);
    }
    for (int r = 0; r < kRows; ++r) {
      std::fill(partials[r] + kWeighted + args_.value_dim, partials[r] + kWeighted + RoundUp(args_.value_dim, kPanel),
                0.f);
    }
  }

  const AttendArgs& args_;
  const int64_t first_;
  const T *keys_[kSpanPages], *values_[kSpanPages], *next_keys_[kSpanPages];
  const float* scales_[kSpanPages];
};

}  // namespace treadle
