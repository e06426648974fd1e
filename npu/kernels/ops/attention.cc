// Attention over the paged cache, with one order of additions for prefill and decode.
//
// A context is cut into spans at fixed positions. Each span gives a softmax of its own, and those are merged from first
// to last. One thread may do all that, or several may take a span each: the bits are the same.
#include "npu/kernels/ops/span.h"
#include "npu/kernels/threads/team.h"

namespace treadle {
namespace {

// A block of queries meets a span, tile by tile, while that is in the processor's cache.
constexpr int kBlockQueries = 8 * kTileRows;
// Of the heads that share a key head, a task takes no more than these, so that a latent cache too gives many tasks.
constexpr int kMostHeadsInTask = 2 * kTileRows;
constexpr int kMostPartial = kWeighted + kMostHeadDim;

template <typename T>
class Attention {
 public:
  Attention(const AttendArgs& args, const Pages<T>& pages, int threads)
      : args_(args),
        pages_(pages),
        tokens_(*args.rows),
        group_(args.heads / args.kv_heads),
        parts_(CeilDiv(group_, kMostHeadsInTask)),
        task_tokens_(std::clamp<int64_t>(tokens_ * args.kv_heads * parts_ / (8 * threads), 1,
                                         kBlockQueries / CeilDiv(group_, parts_))),
        tasks_(CeilDiv(tokens_, task_tokens_) * parts_ * args.kv_heads),
        partial_size_(kWeighted + RoundUp(args.value_dim, kPanel)) {}

  void Run(Team& team) const {
    const int32_t* last = args_.last_visible;
    const int64_t spans = *std::max_element(last, last + tokens_) / kSpan + 1;
    const bool too_few_tasks = team.size() > 1 && tasks_ < 4 * team.size();
    if (too_few_tasks && spans > 1 && tokens_ * args_.heads * spans * partial_size_ <= args_.partial_floats) {
      return RunSplit(team, spans);
    }
    team.ForEach(tasks_, [&](int64_t task) { ForBlocks(task, [&](const Block& block) { AttendWhole(block); }); });
  }

 private:
  // Queries of one sequence that share a key head, in order of position.
  struct Block {
    int count;
    int64_t kv_head;
    const int32_t* page_table;
    Query<T> queries[kBlockQueries];

    int64_t FirstSpan() const { return queries[0].begin / kSpan; }
    int64_t LastSpan() const { return (queries[count - 1].end - 1) / kSpan; }
  };

  int64_t FirstVisible(int64_t position) const {
    return args_.window ? std::max<int64_t>(position + 1 - args_.window, 0) : 0;
  }

  // Calls `body` for each sequence that has queries in a task.
  template <typename Body>
  void ForBlocks(int64_t task, Body body) const {
    const int64_t stretches = CeilDiv(tokens_, task_tokens_), part = task / stretches % parts_;
    const int64_t end = std::min(tokens_, (task % stretches + 1) * task_tokens_);
    Block block;
    block.kv_head = task / stretches / parts_;
    // The tokens' queries lie far apart, where the processor would not look.
    for (int64_t token = task % stretches * task_tokens_ + 1; token < end; ++token) {
      const float* first = args_.queries + (token * args_.all_heads + block.kv_head * group_) * args_.head_dim;
      for (int64_t i = group_ * part / parts_ * args_.head_dim; i < group_ * (part + 1) / parts_ * args_.head_dim;
           i += kCacheLine / sizeof(float)) {
        __builtin_prefetch(first + i);
      }
    }
    for (int64_t token = task % stretches * task_tokens_; token < end;) {
      const int32_t table_start = args_.table_starts[token];
      block.page_table = args_.page_tables + table_start;
      for (block.count = 0; token < end && args_.table_starts[token] == table_start; ++token) {
        for (int64_t shared = group_ * part / parts_; shared < group_ * (part + 1) / parts_; ++shared) {
          Read(token, block.kv_head * group_ + shared, block.queries[block.count++]);
        }
      }
      body(block);
    }
  }

  void Read(int64_t token, int64_t head, Query<T>& query) const {
    query.vector.Set(args_.queries + (token * args_.all_heads + head) * args_.head_dim, args_.head_dim);
    query.vector.scale *= args_.scale * kLog2E;
    query.begin = FirstVisible(args_.positions[token]);
    query.end = args_.last_visible[token] + 1;
    query.id = token * args_.heads + head;
  }

  // `partial(i)` says where query i's goes, and `then(i)` is called once it is there.
  template <typename Partial, typename Then>
  void AttendSpan(const Block& block, int64_t index, Partial partial, Then then) const {
    const Query<T>* queries = block.queries;
    const Span<T> span(args_, pages_, block.page_table, block.kv_head, index, queries[0].begin,
                       queries[block.count - 1].end);
    const int tiles = CeilDiv(block.count, kTileRows);
    for (int tile = 0; tile < tiles; ++tile) {
      const int first = block.count * tile / tiles, end = block.count * (tile + 1) / tiles;
      float* partials[kTileRows];
      for (int i = first; i < end; ++i) partials[i - first] = partial(i);
      if (tile && end - first == kTileRows) {
        span.template Attend<false, kTileRows>(queries + first, partials);
      } else {
        WithConstant<kTileRows>(end - first,
                                [&](auto rows) { span.template Attend<true, rows>(queries + first, partials); });
      }
      for (int i = first; i < end; ++i) then(i);
    }
  }

  void AttendWhole(const Block& block) const {
    alignas(kCacheLine) float storage[(kBlockQueries + kTileRows) * kMostPartial];
    const auto merged = [&](int i) { return storage + (kTileRows + i) * partial_size_; };
    for (int64_t span = block.FirstSpan(); span <= block.LastSpan(); ++span) {
      const auto is_first = [&](int i) { return span == block.queries[i].begin / kSpan; };
      const auto partial = [&](int i) { return is_first(i) ? merged(i) : storage + i % kTileRows * partial_size_; };
      AttendSpan(block, span, partial, [&](int i) {
        const Query<T>& query = block.queries[i];
        if (query.begin < span * kSpan && span * kSpan < query.end) Merge(merged(i), partial(i));
      });
    }
    for (int i = 0; i < block.count; ++i) Finish(merged(i), block.queries[i].id);
  }

  void RunSplit(Team& team, int64_t spans) const {
    const auto partial = [&](int64_t id, int64_t span) { return args_.partials + (id * spans + span) * partial_size_; };
    // A head's spans are neighbours, since each fetches the keys of the next.
    team.ForEach(tasks_ * spans, [&](int64_t task) {
      ForBlocks(task / spans, [&, span = task % spans](const Block& block) {
        if (span < block.FirstSpan() || span > block.LastSpan()) return;
        AttendSpan(block, span, [&](int i) { return partial(block.queries[i].id, span); }, [](int) {});
      });
    });
    constexpr int64_t kMergesInTask = 128;
    const int64_t ids = tokens_ * args_.heads, size = CeilDiv(kMergesInTask, spans);
    team.ForEach(CeilDiv(ids, size), [&](int64_t task) {
      for (int64_t id = task * size; id < std::min(ids, (task + 1) * size); ++id) {
        const int64_t token = id / args_.heads, first = FirstVisible(args_.positions[token]) / kSpan;
        const int64_t last = args_.last_visible[token] / kSpan;
        for (int64_t span = first + 1; span <= last; ++span) Merge(partial(id, first), partial(id, span));
        Finish(partial(id, first), id);
      }
    });
  }

  void Merge(float* merged, const float* next) const {
    const float peak = std::max(merged[kPeak], next[kPeak]);
    const Vec factors = Exp2(Vec{merged[kPeak] - peak, next[kPeak] - peak});
    merged[kPeak] = peak;
    merged[kTotal] = merged[kTotal] * factors[0] + next[kTotal] * factors[1];
    for (int64_t i = kWeighted; i < partial_size_; i += kLanes) {
      Store(merged + i, MulAdd(Load(merged + i), Splat(factors[0]), Load(next + i) * factors[1]));
    }
  }

  void Finish(const float* merged, int64_t id) const {
    const int64_t dim = args_.value_dim;
    const float inverse = 1 / merged[kTotal];
    if (args_.lse) args_.lse[id] = merged[kPeak] / kLog2E + std::log(merged[kTotal]);
    for (int64_t i = 0; i < dim; i += kLanes) {
      Store(args_.out + id * dim + i, Load(merged + kWeighted + i) * inverse, dim - i);
    }
  }

  const AttendArgs& args_;
  const Pages<T>& pages_;
  const int64_t tokens_, group_, parts_, task_tokens_, tasks_, partial_size_;
};

}  // namespace

void Attend(const AttendArgs& args, Team& team) {
  if (*args.rows) WithPages(args, [&](const auto& pages) { Attention(args, pages, team.size()).Run(team); });
}

}  // namespace treadle
