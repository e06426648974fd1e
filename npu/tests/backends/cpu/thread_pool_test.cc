// The pool, under ThreadSanitizer. Its kernels use plain memory, so a task that starts too early is a reported race.
#include "npu/kernels/threads/thread_pool.h"

#include <gtest/gtest.h>

#include <numeric>
#include <random>
#include <vector>

#include "npu/kernels/threads/team.h"

namespace treadle {
namespace {

// Each task reads all that the loop before wrote.
struct Mix {
  const std::vector<uint64_t>* from;
  std::vector<uint64_t>* to;
  int64_t tasks;
  bool by_rows;

  void Task(int64_t task) const {
    (*to)[task] = (*to)[task] * 31 + std::accumulate(from->begin(), from->end(), uint64_t(task + 1));
  }
};

void RunMix(const void* args, Team& team) {
  const Mix& mix = *static_cast<const Mix*>(args);
  const auto body = [&](int64_t task) { mix.Task(task); };
  mix.by_rows ? team.ForRows(mix.tasks, body) : team.ForEach(mix.tasks, body);
}

class PoolOf : public testing::TestWithParam<int> {};

TEST_P(PoolOf, RunsEachTaskOnceAndLoopsInOrder) {
  constexpr int kSizes[] = {0, 1, 1, 2, 3, 5, 63, 64, 130}, kLoops = 40;
  ThreadPool pool(GetParam(), nullptr);
  std::mt19937 random(0);
  std::vector<uint64_t> actual[2] = {std::vector<uint64_t>(130), std::vector<uint64_t>(130)};
  std::vector<uint64_t> expected[2] = {actual[0], actual[1]};
  for (int run = 0; run < 30; ++run) {
    Mix mixes[kLoops];
    Call calls[kLoops];
    int barriers = 0;
    for (int i = 0; i < kLoops; ++i) {
      mixes[i] = {&actual[i % 2], &actual[1 - i % 2], kSizes[random() % std::size(kSizes)], random() % 2 == 0};
      calls[i] = {0, &mixes[i]};
      barriers += mixes[i].tasks > (mixes[i].by_rows ? Team::kFewRows : 1);
      const Mix alone = {&expected[i % 2], &expected[1 - i % 2], 0, false};
      for (int64_t task = 0; task < mixes[i].tasks; ++task) alone.Task(task);
    }
    ASSERT_EQ(pool.Run(calls, kLoops), barriers);
    ASSERT_EQ(actual[0], expected[0]);
    ASSERT_EQ(actual[1], expected[1]);
    if (run % 10 == 9) std::this_thread::sleep_for(std::chrono::milliseconds(20));  // The workers go to sleep.
  }
}

INSTANTIATE_TEST_SUITE_P(Threads, PoolOf, testing::Values(1, 2, 3, 64));

}  // namespace

const Kernel kKernels[] = {RunMix};

}  // namespace treadle
