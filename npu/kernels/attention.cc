// Causal attention over the paged cache, with one order of additions for prefill and decode.
//
// A context is cut into spans at fixed positions. Each span gives a softmax of its own, and those are merged from first
// to last. One thread may do all that, or several may take a span each: the bits are the same.
#include <cmath>

#include "npu/kernels/float_tile.h"

namespace treadle {
namespace {

static_assert(kPageSize == kPanel, "a page of keys is multiplied as one panel");

constexpr int kSpan = 128, kSpanPages = kSpan / kPageSize;

// One query's softmax over some keys is a row of floats: these two, then the values weighted by exp(score - peak).
constexpr int kPeak = 0, kTotal = 1, kWeighted = kLanes;
constexpr int kMostPartial = kWeighted + kMostHeadDim;

// Queries of one sequence that share a key head, in order of position.
struct Queries {
  int count;
  int64_t kv_head;
  const int32_t* page_table;
  const float* vectors[kTileRows];
  int32_t positions[kTileRows];
  int64_t ids[kTileRows];  // token * heads + head
};

template <typename T>
class Attention {
 public:
  explicit Attention(const AttendArgs& args)
      : args_(args),
        group_(args.heads / args.kv_heads),
        queries_(*args.rows * group_),
        tiles_(CeilDiv(queries_, kTileRows)),
        partial_size_(kWeighted + CeilDiv(args.value_dim, kPanel) * kPanel) {}

  void Run(Team& team) const {
    const int64_t tokens = *args_.rows, tasks = tiles_ * args_.kv_heads;
    const int64_t spans = *std::max_element(args_.positions, args_.positions + tokens) / kSpan + 1;
    const bool too_few_tasks = team.size() > 1 && tasks < 4 * team.size();
    if (too_few_tasks && spans > 1 && tokens * args_.heads * spans * partial_size_ <= args_.partial_floats) {
      return RunSplit(team, spans);
    }
    team.ForEach(tasks, [&](int64_t task) { ForQueries(task, [&](const Queries& queries) { AttendWhole(queries); }); });
  }

 private:
  int64_t FirstVisible(int64_t position) const {
    return args_.window ? std::max<int64_t>(position + 1 - args_.window, 0) : 0;
  }
  bool Sees(int64_t position, int64_t span) const {
    return FirstVisible(position) / kSpan <= span && span <= position / kSpan;
  }

  void RunSplit(Team& team, int64_t spans) const {
    const auto partial = [&](int64_t id, int64_t span) { return args_.partials + (id * spans + span) * partial_size_; };
    // Span by span, because the heads of a cache page share pages of memory, and so misses of the TLB.
    const int64_t tasks = tiles_ * args_.kv_heads;
    team.ForEach(tasks * spans, [&](int64_t task) {
      ForQueries(task % tasks, [&](const Queries& queries) {
        const int64_t span = task / tasks;
        if (span < FirstVisible(queries.positions[0]) / kSpan || span > queries.positions[queries.count - 1] / kSpan)
          return;
        float* partials[kTileRows];
        for (int r = 0; r < queries.count; ++r) partials[r] = partial(queries.ids[r], span);
        AttendSpan(queries, span, partials);
      });
    });
    team.ForEach(*args_.rows * args_.heads, [&](int64_t id) {
      const int64_t position = args_.positions[id / args_.heads], first = FirstVisible(position) / kSpan;
      for (int64_t span = first + 1; Sees(position, span); ++span) Merge(partial(id, first), partial(id, span));
      Finish(partial(id, first), id);
    });
  }

  void AttendWhole(const Queries& queries) const {
    alignas(32) float storage[2][kTileRows * kMostPartial];
    const auto merged = [&](int r) { return storage[0] + r * partial_size_; };
    const int64_t last = queries.positions[queries.count - 1] / kSpan;
    for (int64_t span = FirstVisible(queries.positions[0]) / kSpan; span <= last; ++span) {
      float* partials[kTileRows];
      for (int r = 0; r < queries.count; ++r) {
        partials[r] = storage[span != FirstVisible(queries.positions[r]) / kSpan] + r * partial_size_;
      }
      AttendSpan(queries, span, partials);
      for (int r = 0; r < queries.count; ++r) {
        if (partials[r] != merged(r) && Sees(queries.positions[r], span)) Merge(merged(r), partials[r]);
      }
    }
    for (int r = 0; r < queries.count; ++r) Finish(merged(r), queries.ids[r]);
  }

  // Calls `body` for each sequence that has queries in a task's tile.
  template <typename Body>
  void ForQueries(int64_t task, Body body) const {
    const int64_t kv_head = task / tiles_, end = std::min(queries_, (task % tiles_ + 1) * kTileRows);
    for (int64_t query = task % tiles_ * kTileRows; query < end;) {
      const int32_t table_start = args_.table_starts[query / group_];
      Queries queries = {0, kv_head, args_.page_tables + table_start, {}, {}, {}};
      for (; query < end && args_.table_starts[query / group_] == table_start; ++query, ++queries.count) {
        const int64_t token = query / group_, head = kv_head * group_ + query % group_;
        queries.vectors[queries.count] = args_.queries + (token * args_.all_heads + head) * args_.head_dim;
        queries.positions[queries.count] = args_.positions[token];
        queries.ids[queries.count] = token * args_.heads + head;
      }
      body(queries);
    }
  }

  void AttendSpan(const Queries& queries, int64_t span, float* const* partials) const {
    WithConstant<kTileRows>(queries.count, [&](auto rows) { AttendSpan<rows>(queries, span, partials); });
  }

  // One head's pages for a span.
  struct Pages {
    int keys, first, count;  // The pages before `first` are outside every query's window, and may be another's by now.
    const T* of_keys[kSpanPages];
    const T* of_values[kSpanPages];
    // In decoding the cache comes from memory, and its pages may lie anywhere. So scoring fetches the values, and
    // summing the values fetches these: the next span's keys, if there are any.
    const T* of_next_keys[kSpanPages];
  };

  template <int kRows>
  __attribute__((noinline)) void AttendSpan(const Queries& queries, int64_t span, float* const* partials) const {
    const int64_t first = span * kSpan, left = queries.positions[kRows - 1] + 1 - first;
    Pages pages = {static_cast<int>(std::min<int64_t>(kSpan, left)), 0, 0, {}, {}, {}};
    pages.first = std::max<int64_t>(FirstVisible(queries.positions[0]) - first, 0) / kPageSize;
    pages.count = CeilDiv(pages.keys, kPageSize);
    const auto index = [&](int page) {
      return queries.page_table[first / kPageSize + page] * args_.kv_heads + queries.kv_head;
    };
    const T *keys = static_cast<const T*>(args_.keys.data), *values = static_cast<const T*>(args_.values.data);
    for (int page = 0; page < pages.count; ++page) {
      const int next = page + ((page + kSpanPages) * kPageSize < left ? kSpanPages : 0);
      pages.of_keys[page] = keys + index(page) * KeyPageSize();
      pages.of_next_keys[page] = keys + index(next) * KeyPageSize();
      pages.of_values[page] = values ? values + index(page) * ValuePageSize() : pages.of_next_keys[page];
    }
    if (PanelsFor(kRows) > 1 && span == 0) {
      for (int page = 0; page < pages.count; ++page) Prefetch(pages.of_keys[page], KeyPageSize());
    }
    alignas(32) float scores[kRows][kSpan];
    const float* weights[kRows];
    Score<kRows>(queries, pages, scores);
    for (int r = 0; r < kRows; ++r) {
      const int64_t position = queries.positions[r];
      Softmax(scores[r], pages.keys, FirstVisible(position) - first, position + 1 - first, partials[r]);
      weights[r] = scores[r];
    }
    // A key that only another query may see has weight 0, and leaves this one's sums as they were.
    args_.values.data ? SumValues<kRows>(weights, pages, partials) : SumKeys<kRows>(weights, pages, partials);
  }

  int64_t KeyPageSize() const { return args_.head_dim * kPageSize; }
  int64_t ValuePageSize() const { return args_.value_panels * kPageSize * kPanel; }

  static constexpr int PanelsFor(int rows) { return rows <= kTileRows / 2 ? 2 : 1; }

  template <int kRows>
  TREADLE_INLINE void Score(const Queries& queries, const Pages& pages, float (&scores)[kRows][kSpan]) const {
    constexpr int kPanels = PanelsFor(kRows);
    for (int page = pages.first / kPanels * kPanels; page < pages.count; page += kPanels) {
      const T *panels[kPanels], *later[kPanels];
      for (int p = 0; p < kPanels; ++p) {
        panels[p] = pages.of_keys[std::min(page + p, pages.count - 1)];
        later[p] = pages.of_values[std::min(page + p, pages.count - 1)];
      }
      F8 sums[kRows][kPanels * kPanelVectors] = {};
      Accumulate<kRows, kPanels>(queries.vectors, 0, panels, later, args_.head_dim, sums);
      TREADLE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        TREADLE_UNROLL
        for (int v = 0; v < kPanels * kPanelVectors; ++v) {
          Store(scores[r] + page * kPageSize + v * kLanes, sums[r][v] * args_.scale);
        }
      }
    }
  }

  template <int kRows>
  TREADLE_INLINE void SumValues(const float* const* weights, const Pages& pages, float* const* partials) const {
    constexpr int kPanels = PanelsFor(kRows);
    for (int panel = 0; panel < args_.value_panels; panel += kPanels) {
      F8 sums[kRows][kPanels * kPanelVectors] = {};
      int held[kPanels];
      for (int p = 0; p < kPanels; ++p) held[p] = std::min<int>(panel + p, args_.value_panels - 1);
      for (int page = pages.first; page < pages.count; ++page) {
        const T *panels[kPanels], *later[kPanels];
        for (int p = 0; p < kPanels; ++p) {
          panels[p] = pages.of_values[page] + held[p] * kPageSize * kPanel;
          later[p] = pages.of_next_keys[page] + held[p] * kPageSize * kPanel;
        }
        const int keys = std::min(kPageSize, pages.keys - page * kPageSize);
        Accumulate<kRows, kPanels>(weights, page * kPageSize, panels, later, keys, sums);
      }
      TREADLE_UNROLL
      for (int r = 0; r < kRows; ++r) {
        TREADLE_UNROLL
        for (int v = 0; v < kPanels * kPanelVectors; ++v) {
          Store(partials[r] + kWeighted + held[v / 2] * kPanel + v % 2 * kLanes, sums[r][v]);
        }
      }
    }
  }

  // For a latent cache, whose values are its keys. Those lie transposed, so each lane sums every eighth of them.
  template <int kRows>
  void SumKeys(const float* const* weights, const Pages& pages, float* const* partials) const {
    for (int64_t dim = 0; dim < args_.value_dim; ++dim) {
      F8 sums[kRows] = {};
      for (int key = 0; key < pages.keys; key += kLanes) {
        F8 values = Load(pages.of_keys[key / kPageSize] + dim * kPageSize + key % kPageSize);
        // What a page's earlier holder left may be NaN.
        if (key + kLanes > pages.keys) values = I8{0, 1, 2, 3, 4, 5, 6, 7} < pages.keys - key ? values : F8{};
        TREADLE_UNROLL
        for (int r = 0; r < kRows; ++r) sums[r] = MulAdd(Load(weights[r] + key), values, sums[r]);
      }
      TREADLE_UNROLL
      for (int r = 0; r < kRows; ++r) partials[r][kWeighted + dim] = SumOfLanes(sums[r]);
    }
    for (int r = 0; r < kRows; ++r)
      std::fill(partials[r] + kWeighted + args_.value_dim, partials[r] + partial_size_, 0.f);
  }

  static void Prefetch(const T* from, int64_t count) {
    for (int64_t i = 0; i < count; i += kCacheLine / sizeof(T)) __builtin_prefetch(from + i, 0, 2);
  }

  // Turns the scores from `visible_from` up to `visible_to` into unnormalised weights, and the others into 0.
  void Softmax(float* scores, int keys, int64_t visible_from, int64_t visible_to, float* partial) const {
    const int64_t end = CeilDiv(keys, kLanes) * kLanes;
    if (const float cap = args_.soft_cap) {
      for (int64_t i = std::max<int64_t>(visible_from, 0) / kLanes * kLanes; i < end; i += kLanes) {
        Store(scores + i, Capped(Load(scores + i), cap));
      }
    }
    for (int64_t i = 0; i < std::min(visible_from, end); ++i) scores[i] = -INFINITY;
    for (int64_t i = std::max<int64_t>(visible_to, 0); i < end; ++i) scores[i] = -INFINITY;
    F8 peaks = Splat(-0x1p127f), totals = {};
    for (int i = 0; i < end; i += kLanes) peaks = Max(peaks, Load(scores + i));
    const float peak = MaxOfLanes(peaks);
    for (int i = 0; i < end; i += kLanes) {
      const F8 weights = Exp(Load(scores + i) - peak);
      Store(scores + i, weights);
      totals += weights;
    }
    partial[kPeak] = peak;
    partial[kTotal] = SumOfLanes(totals);
  }

  void Merge(float* merged, const float* next) const {
    const float peak = std::max(merged[kPeak], next[kPeak]);
    const F8 factors = Exp(F8{merged[kPeak] - peak, next[kPeak] - peak});
    merged[kPeak] = peak;
    merged[kTotal] = merged[kTotal] * factors[0] + next[kTotal] * factors[1];
    for (int64_t i = kWeighted; i < partial_size_; i += kLanes) {
      Store(merged + i, MulAdd(Load(merged + i), Splat(factors[0]), Load(next + i) * factors[1]));
    }
  }

  void Finish(const float* merged, int64_t id) const {
    const int64_t dim = args_.value_dim;
    const float inverse = 1 / merged[kTotal];
    if (args_.lse) args_.lse[id] = merged[kPeak] + std::log(merged[kTotal]);
    for (int64_t i = 0; i < dim; i += kLanes)
      Store(args_.out + id * dim + i, Load(merged + kWeighted + i) * inverse, dim - i);
  }

  const AttendArgs& args_;
  const int64_t group_, queries_, tiles_, partial_size_;
};

}  // namespace

void Attend(const AttendArgs& args, Team& team) {
  if (*args.rows == 0) return;
  args.keys.type == Floats::Type::kFloat32 ? Attention<float>(args).Run(team) : Attention<Half>(args).Run(team);
}

}  // namespace treadle
