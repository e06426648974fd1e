// Draws tokens, by the rules of treadle/engine/sampling/sampler.py. Candidates lie in the same order as there, so a
// noise picks the same. The threads share the passes over the vocabulary, a stretch of one row at a time.
#include <cmath>
#include <numeric>
#include <vector>

#include "npu/kernels/ops.h"
#include "npu/kernels/threads/team.h"
#include "npu/kernels/vector.h"

namespace treadle {
namespace {

constexpr int32_t kNoToken = -1;

// A negative temperature asks for no token.
struct Draw {
  double temperature, top_k, top_p, noise, min_p;
};

struct Candidate {
  float weight;
  int32_t id;
};
using Candidates = std::vector<Candidate>;

bool IsLikelier(Candidate a, Candidate b) { return a.weight > b.weight || (a.weight == b.weight && a.id < b.id); }

double Total(Candidates::const_iterator begin, Candidates::const_iterator end) {
  return std::accumulate(begin, end, 0.0, [](double total, Candidate next) { return total + next.weight; });
}

// The lightest weight of the fewest heaviest candidates that weigh `aim`, and how much is missing without its like.
std::pair<float, double> Threshold(const Candidates& candidates, double aim) {
  // Positive floats are ordered as their bits are, so it is found a byte at a time.
  uint32_t found = 0;
  for (int shift = 24; shift >= 0; shift -= 8) {
    double weights[256] = {};
    for (const Candidate& candidate : candidates) {
      const uint32_t bits = Read<uint32_t>(&candidate.weight) >> shift;
      if (bits >> 8 == found) weights[bits & 255] += candidate.weight;
    }
    const int lowest = std::find_if(weights, weights + 255, [](double weight) { return weight > 0; }) - weights;
    int digit = 255;
    for (; digit > lowest && (weights[digit] < aim || weights[digit] == 0); --digit) aim -= weights[digit];
    found = found << 8 | digit;
  }
  return {Read<float>(&found), aim};
}

class Row {
 public:
  Row(const SampleArgs& args, int64_t row)
      : draw_(Read<Draw>(args.draws + row * sizeof(Draw) / sizeof(double))),
        logits_(args.logits + row * args.vocabulary),
        size_(args.vocabulary),
        stretches_(args.stretches),
        peaks_(args.scratch + row * 2 * args.stretches),
        totals_(peaks_ + args.stretches) {}

  bool IsWanted() const { return draw_.temperature >= 0; }
  bool NeedsTotals() const { return !IsGreedy() && !HasTopK(); }

  // NaN counts as infinite.
  void FindPeak(int64_t stretch) const {
    Vec peaks = Splat(-INFINITY);
    ForVectors(stretch, [&](int64_t, Vec x) { peaks = Max(peaks, x == x ? x : Splat(INFINITY)); });
    peaks_[stretch] = MaxOfLanes(peaks);
  }

  // Min-p comes after top-p, so it counts here only without that.
  void FindTotal(int64_t stretch) const {
    const float peak = Peak(), least = draw_.top_p < 1 ? 0 : draw_.min_p;
    Vec totals = {};
    ForVectors(stretch, [&](int64_t, Vec x) {
      const Vec weights = Weights(x, peak);
      totals += weights < least ? Vec{} : weights;
    });
    totals_[stretch] = SumOfLanes(totals);
  }

  int32_t Choose() const {
    const float peak = Peak();
    if (!std::isfinite(peak)) return kNoToken;
    if (IsGreedy()) {
      const float* stretch = logits_ + (std::find(peaks_, peaks_ + stretches_, peak) - peaks_) * kSampledAtOnce;
      return std::find(stretch, logits_ + size_, peak) - logits_;
    }
    Candidates candidates;
    const double total = HasTopK() ? 0 : std::accumulate(totals_, totals_ + stretches_, 0.0);
    if (!HasTopK() && draw_.top_p >= 1) {
      // Only the stretch that the noise falls in is looked at again.
      double aim = draw_.noise * total;
      int64_t last = stretches_ - 1, stretch = 0;
      while (totals_[last] == 0) --last;
      for (; stretch < last && aim >= totals_[stretch]; ++stretch) aim -= totals_[stretch];
      Collect(stretch, peak, draw_.min_p, candidates);
      return Pick(candidates, aim);
    }
    candidates = HasTopK() ? Likeliest(peak) : Nucleus(peak, total);
    const auto is_light = [&](Candidate each) { return each.weight < float(draw_.min_p); };
    candidates.erase(std::remove_if(candidates.begin(), candidates.end(), is_light), candidates.end());
    return Pick(candidates, draw_.noise * Total(candidates.begin(), candidates.end()));
  }

 private:
  bool IsGreedy() const { return draw_.temperature < 1e-30; }
  bool HasTopK() const { return 0 < draw_.top_k && draw_.top_k < size_; }
  float Peak() const { return *std::max_element(peaks_, peaks_ + stretches_); }
  Vec Weights(Vec logits, float peak) const { return Exp((logits - peak) * float(1 / draw_.temperature)); }

  // Lanes past the vocabulary are -infinity.
  template <typename Body>
  TREADLE_INLINE void ForVectors(int64_t stretch, Body body) const {
    const int64_t end = std::min(size_, (stretch + 1) * kSampledAtOnce);
    int64_t id = stretch * kSampledAtOnce;
    for (; id + kLanes <= end; id += kLanes) body(id, Load(logits_ + id));
    if (id < end) body(id, kLaneIndices < int32_t(end - id) ? Load(logits_ + id, end - id) : Splat(-INFINITY));
  }

  // Adds those of a stretch that weigh something, and `least` or more.
  void Collect(int64_t stretch, float peak, float least, Candidates& candidates) const {
    ForVectors(stretch, [&, least = std::max(least, 1e-37f)](int64_t id, Vec x) {
      const Vec weights = Weights(x, peak);
      if (!AnyReaches(weights, Splat(least))) return;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (weights[lane] >= least) candidates.push_back({weights[lane], int32_t(id + lane)});
      }
    });
  }

  // The top k by rank, cut to their nucleus. Until they are chosen, a candidate's weight is its logit.
  Candidates Likeliest(float peak) const {
    const size_t count = draw_.top_k;
    Candidates kept;
    float bar = -0x1.fffffep127f;
    const auto cut = [&] {
      std::nth_element(kept.begin(), kept.begin() + count - 1, kept.end(), IsLikelier);
      kept.resize(count);
      bar = std::nextafter(kept.back().weight, INFINITY);  // A later one that ties would lose.
    };
    for (int64_t stretch = 0; stretch < stretches_; ++stretch) {
      if (peaks_[stretch] < bar) continue;
      ForVectors(stretch, [&](int64_t id, Vec x) {
        if (!AnyReaches(x, Splat(bar))) return;
        for (int lane = 0; lane < kLanes; ++lane) {
          if (x[lane] >= bar) kept.push_back({x[lane], int32_t(id + lane)});
        }
        if (kept.size() >= 2 * count) cut();
      });
    }
    if (kept.size() > count) cut();
    std::sort(kept.begin(), kept.end(), IsLikelier);
    for (Candidate& each : kept) each.weight = Weights(Splat(each.weight), peak)[0];
    if (draw_.top_p < 1) {
      size_t size = 0;
      for (double aim = draw_.top_p * Total(kept.begin(), kept.end()); size < kept.size() && (aim > 0 || !size);) {
        aim -= kept[size++].weight;
      }
      kept.resize(size);
    }
    return kept;
  }

  // The fewest heaviest that hold top-p of the weight. They lie by id, but those that tie for last place come last.
  Candidates Nucleus(float peak, double total) const {
    // What lies under this bound weighs less than 1 - top_p in all.
    const float least = std::min(1.0, total * (1 - draw_.top_p) / size_);
    Candidates heavy, kept;
    for (int64_t stretch = 0; stretch < stretches_; ++stretch) {
      if (totals_[stretch] >= least) Collect(stretch, peak, least, heavy);
    }
    auto [lightest, missing] = Threshold(heavy, draw_.top_p * total);
    for (const Candidate& each : heavy) {
      if (each.weight > lightest) kept.push_back(each);
    }
    for (const Candidate& each : heavy) {
      if (each.weight != lightest) continue;
      kept.push_back(each);
      if ((missing -= lightest) <= 0) break;
    }
    return kept;
  }

  // The first candidate with which the weights add up to more than `aim`.
  static int32_t Pick(const Candidates& candidates, double aim) {
    for (const Candidate& each : candidates) {
      if ((aim -= each.weight) < 0) return each.id;
    }
    return candidates.back().id;
  }

  const Draw draw_;
  const float* const logits_;
  const int64_t size_, stretches_;
  float *const peaks_, *const totals_;
};

}  // namespace

void Sample(const SampleArgs& args, Team& team) {
  const int64_t rows = *args.rows;
  const auto for_stretches = [&](bool (Row::*applies)() const, void (Row::*pass)(int64_t) const) {
    bool any = false;
    for (int64_t row = 0; row < rows; ++row) any |= (Row(args, row).*applies)();
    team.ForEach(any * rows * args.stretches, [&](int64_t task) {
      if (const Row row(args, task / args.stretches); (row.*applies)()) (row.*pass)(task % args.stretches);
    });
  };
  for_stretches(&Row::IsWanted, &Row::FindPeak);
  for_stretches(&Row::NeedsTotals, &Row::FindTotal);
  team.ForEach(rows, [&](int64_t index) {
    if (const Row row(args, index); row.IsWanted()) args.tokens[index] = row.Choose();
  });
}

}  // namespace treadle
