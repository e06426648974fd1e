#include "npu/kernels/threads/thread_pool.h"

#include <linux/futex.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>
#include <climits>
#include <system_error>

#include "npu/kernels/threads/team.h"

namespace treadle {

struct ThreadPool::State {
  // Longer than Python takes between two steps, so that no step waits for a thread to wake.
  static constexpr auto kStayAwake = std::chrono::milliseconds(2);

  explicit State(int threads) : progress(threads) {}

  Progress progress;
  Position start;
  const Call* calls = nullptr;
  int64_t count = 0;

  alignas(Counter) std::atomic<uint32_t> phase{0};  // Odd while a run is open to workers.
  alignas(Counter) std::atomic<int> inside{0}, asleep{0};
  std::atomic<bool> stopping{false};

  Position Replay(int rank) {
    Team team(rank, progress, start);
    for (int64_t i = 0; i < count; ++i) kKernels[calls[i].kernel](calls[i].args, team);
    if (rank == 0) team.Wait();
    return team.position();
  }

  void Announce(uint32_t steps) {
    phase += steps;
    if (asleep) syscall(SYS_futex, &phase, FUTEX_WAKE_PRIVATE, INT_MAX, nullptr, nullptr, 0);
  }

  void Work(int rank) {
    for (uint32_t seen = 0; !stopping;) {
      const auto bedtime = std::chrono::steady_clock::now() + kStayAwake;
      WaitUntil([&] { return phase != seen || std::chrono::steady_clock::now() > bedtime; });
      if (phase == seen) {
        ++asleep;
        syscall(SYS_futex, &phase, FUTEX_WAIT_PRIVATE, seen, nullptr, nullptr, 0);
        --asleep;
      }
      seen = phase;
      if (seen % 2 == 0) continue;
      ++inside;
      if (phase == seen) Replay(rank);
      --inside;
    }
  }
};

ThreadPool::ThreadPool(int threads, const cpu_set_t* places) : state_(std::make_shared<State>(threads)) {
  try {
    for (int rank = 1; rank < threads; ++rank) {
      std::thread worker([state = state_, rank] { state->Work(rank); });
      if (places) pthread_setaffinity_np(worker.native_handle(), sizeof *places, places + rank);
      worker.detach();
    }
  } catch (const std::system_error&) {
    state_->stopping = true;
    state_->Announce(2);
    throw;
  }
}

ThreadPool::~ThreadPool() {
  state_->stopping = true;
  state_->Announce(2);
}

int64_t ThreadPool::Run(const Call* calls, int64_t count) {
  State& state = *state_;
  state.calls = calls;
  state.count = count;
  state.Announce(1);
  const Position end = state.Replay(0);
  ++state.phase;
  WaitUntil([&] { return state.inside == 0; });
  state.start = {end.loops, end.tasks, 0};
  return end.barriers;
}

}  // namespace treadle
