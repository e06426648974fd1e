// Sends tokens to their experts, and gathers the answers. The products in between are the linear kernels'.
#include <cmath>

#include "npu/kernels/ops.h"
#include "npu/kernels/threads/team.h"
#include "npu/kernels/vector.h"

namespace treadle {
namespace {

constexpr int kMostExperts = 4096;

// Marks the `count` largest of the `open` merits as taken. Ties go to the lower index. NaN cannot upset the count.
void TakeLargest(const float* merits, const bool* open, int64_t size, int64_t count, bool* taken) {
  std::fill_n(taken, size, false);
  while (count--) {
    int64_t best = -1;
    for (int64_t i = 0; i < size; ++i) {
      if ((!open || open[i]) && !taken[i] && (best < 0 || merits[i] > merits[best])) best = i;
    }
    taken[best] = true;
  }
}

void Score(const RouteArgs& args, const float* logits, float* scores) {
  const float peak = *std::max_element(logits, logits + args.experts);
  for (int64_t i = 0; i < args.experts; i += kLanes) {
    const Vec x = Load(logits + i, args.experts - i);
    Store(scores + i, args.sigmoid ? 1.f / (1.f + Exp(-x)) : Exp(x - peak), args.experts - i);
  }
  if (args.sigmoid) return;
  float total = 0;
  for (int64_t i = 0; i < args.experts; ++i) total += scores[i];
  for (int64_t i = 0; i < args.experts; ++i) scores[i] /= total;
}

// A group's merit is the sum of its two best experts'.
void OpenBestGroups(const RouteArgs& args, const float* merits, bool* open) {
  const int64_t size = args.experts / args.groups;
  float group_merits[kMostExperts];
  bool kept[kMostExperts];
  for (int64_t group = 0; group < args.groups; ++group) {
    TakeLargest(merits + group * size, nullptr, size, std::min<int64_t>(size, 2), kept);
    group_merits[group] = 0;
    for (int64_t i = 0; i < size; ++i) group_merits[group] += kept[i] ? merits[group * size + i] : 0;
  }
  TakeLargest(group_merits, nullptr, args.groups, args.kept_groups, kept);
  for (int64_t i = 0; i < args.experts; ++i) open[i] = kept[i / size];
}

// Leaves the token's experts, in order, in its row of `choices`.
void Choose(const RouteArgs& args, int64_t token) {
  float scores[kMostExperts], merits[kMostExperts];
  bool open[kMostExperts], taken[kMostExperts];
  Score(args, args.logits + token * args.experts, scores);
  for (int64_t i = 0; i < args.experts; ++i) merits[i] = scores[i] + (args.choice_bias ? args.choice_bias[i] : 0);
  const bool grouped = args.kept_groups < args.groups;
  if (grouped) OpenBestGroups(args, merits, open);
  TakeLargest(merits, grouped ? open : nullptr, args.experts, args.chosen, taken);

  float total = 1e-20f;
  for (int64_t i = 0; i < args.experts; ++i) total += taken[i] ? scores[i] : 0;
  for (int64_t i = 0, at = token * args.chosen; i < args.experts; ++i) {
    if (!taken[i]) continue;
    args.choices[at] = i;
    args.weights[at++] = (args.normalize ? scores[i] / total : scores[i]) * args.scale;
  }
}

void ChooseByRoots(const RouteByRootsArgs& args, int64_t token) {
  const auto score = [&](int64_t expert) {
    return std::sqrt(Softplus(Splat(args.logits[token * args.experts + expert]))[0]);
  };
  int32_t* choices = args.choices + token * args.chosen;
  if (args.listed) {
    std::copy_n(args.listed + args.token_ids[token] * args.chosen, args.chosen, choices);
  } else {
    float merits[kMostExperts] = {};
    bool taken[kMostExperts];
    for (int64_t i = 0; i < args.experts; ++i) merits[i] = score(i) + args.choice_bias[i];
    TakeLargest(merits, nullptr, args.experts, args.chosen, taken);
    for (int64_t i = 0, at = 0; i < args.experts; ++i) {
      if (taken[i]) choices[at++] = i;
    }
  }
  float total = 1e-20f, *weights = args.weights + token * args.chosen;
  for (int64_t i = 0; i < args.chosen; ++i) total += weights[i] = score(choices[i]);
  for (int64_t i = 0; i < args.chosen; ++i) weights[i] = weights[i] / total * args.scale;
}

// A counting sort, which gives each pair its place.
void SortByExpert(const SortPairsArgs& args) {
  const int32_t pairs = *args.pairs = *args.rows * args.chosen;
  int32_t next[kMostExperts];
  std::fill_n(next, args.experts, 0);
  for (int32_t pair = 0; pair < pairs; ++pair) ++next[args.choices[pair]];
  int32_t bands = 0;
  for (int32_t expert = 0, begin = 0; expert < args.experts; ++expert) {
    const int32_t count = next[expert], parts = CeilDiv(count, kBandRows);
    for (int32_t part = 0; part < parts; ++part) {
      int32_t* band = args.bands + 3 * ++bands;
      band[0] = expert;
      band[1] = begin + int64_t{count} * part / parts;
      band[2] = begin + int64_t{count} * (part + 1) / parts;
    }
    next[expert] = begin;
    begin += count;
  }
  args.bands[0] = bands;
  for (int32_t pair = 0; pair < pairs; ++pair) {
    args.slots[pair] = next[args.choices[pair]]++;
    args.sources[args.slots[pair]] = pair / args.chosen;
  }
}

}  // namespace

void Route(const RouteArgs& args, Team& team) {
  team.ForRows(*args.rows, [&](int64_t token) { Choose(args, token); });
}

void RouteByRoots(const RouteByRootsArgs& args, Team& team) {
  team.ForRows(*args.rows, [&](int64_t token) { ChooseByRoots(args, token); });
}

void ScaleChoices(const ScaleChoicesArgs& args, Team& team) {
  team.ForRows(*args.rows, [&](int64_t token) {
    for (int64_t pair = token * args.chosen; pair < (token + 1) * args.chosen; ++pair) {
      args.weights[pair] *= args.scales[args.choices[pair]];
    }
  });
}

void SplitZeroExperts(const SplitZeroExpertsArgs& args, Team& team) {
  team.ForRows(*args.rows, [&](int64_t token) {
    int32_t* choices = args.choices + token * args.chosen;
    const int32_t stand_in = std::min<int32_t>(*std::min_element(choices, choices + args.chosen), args.experts - 1);
    args.totals[token] = 0;
    for (int64_t i = 0; i < args.chosen; ++i) {
      if (choices[i] < args.experts) continue;
      args.totals[token] += std::exchange(args.weights[token * args.chosen + i], 0.f);
      choices[i] = stand_in;
    }
  });
}

void SortPairs(const SortPairsArgs& args, Team& team) {
  team.ForEach(1, [&](int64_t) { SortByExpert(args); });
  team.Wait();  // Later kernels size their loops by what it wrote.
}

void Combine(const CombineArgs& args, Team& team) {
  team.ForRows(*args.rows, [&](int64_t token) {
    float* out = args.out + token * args.width;
    for (int64_t i = 0; i < args.width; i += kLanes) {
      const int64_t left = args.width - i;
      Vec sum = {};
      for (int64_t pair = token * args.chosen; pair < (token + 1) * args.chosen; ++pair) {
        sum = MulAdd(Splat(args.weights[pair]), Load(args.x + args.slots[pair] * args.width + i, left), sum);
      }
      Store(out + i, args.add ? Load(out + i, left) + sum : sum, left);
    }
  });
}

}  // namespace treadle
