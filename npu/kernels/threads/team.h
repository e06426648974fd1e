// How the threads inside a kernel share its work.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

namespace treadle {

struct alignas(128) Counter {  // Processors fetch lines in pairs.
  std::atomic<int64_t> value{0};
};

// Spins through a short wait. A long one means that the awaited thread has lost its core, so this one offers its own.
template <typename Condition>
void WaitUntil(Condition ready) {
  for (int spins = 0; !ready(); ++spins) {
    if (spins > 2000) std::this_thread::yield();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
}

// What a pool's threads share. Loops and tasks are numbered from the pool's first, so nothing is ever cleared.
struct Progress {
  explicit Progress(int threads) : next_tasks(threads) {}

  std::vector<Counter> next_tasks;  // In each thread's stretch.
  Counter tasks_done, loops_done;
};

// How far a thread has come.
struct Position {
  int64_t loops = 0, tasks = 0, barriers = 0;
};

// One thread's view of the threads that run a list of calls. Each thread calls every kernel.
//
// A loop's tasks start when those of the loop before are done, not when every thread has arrived, so a thread without a
// core holds nobody up. Outside its tasks a thread may thus be ahead of the data, or far behind it. There a kernel may
// read only its arguments, the step's inputs, and what is written once in a step by a kernel that ends with Wait.
class Team {
 public:
  // Up to so many rows take less time than a barrier and the moves between caches that follow it.
  static constexpr int kFewRows = 4;

  Team(int rank, Progress& progress, Position start)
      : rank_(rank), size_(progress.next_tasks.size()), progress_(progress), at_(start), ended_last_loop_(rank == 0) {}

  int size() const { return size_; }
  Position position() const { return at_; }

  // Where this thread's stretch begins, in a loop of that many tasks.
  int64_t FirstTask(int64_t tasks) const { return FirstTask(tasks, rank_); }

  bool IsUpToDate() const { return progress_.loops_done.value.load(std::memory_order_acquire) >= at_.loops; }

  // Returns when all loops so far are done.
  void Wait() const {
    WaitUntil([&] { return IsUpToDate(); });
  }

  // Has body(0) to body(tasks - 1) run once each. A thread starts on its own stretch of tasks, so that it reads memory
  // in order, and then helps with the others'. A lone task needs no barrier: it falls to the thread that ended the loop
  // before, and the others go straight on.
  template <typename Body>
  void ForEach(int64_t tasks, Body body) {
    if (tasks == 0) return;
    if (tasks > 1) {
      ended_last_loop_ = Share(tasks, body);
    } else {
      ++at_.loops;
      if (ended_last_loop_) body(0);
    }
    if (ended_last_loop_) progress_.loops_done.value.store(at_.loops, std::memory_order_release);
  }

  // As ForEach, for rows that each take little work. A few are one task.
  template <typename Body>
  void ForRows(int64_t rows, Body body) {
    const int64_t size = rows <= kFewRows ? kFewRows : std::max<int64_t>(rows / (16 * size_), 1);
    ForEach((rows + size - 1) / size, [&](int64_t task) {
      for (int64_t row = task * size; row < std::min(rows, (task + 1) * size); ++row) body(row);
    });
  }

 private:
  int64_t FirstTask(int64_t tasks, int rank) const { return (tasks * rank + size_ - 1) / size_; }

  // Returns whether it was this thread that ended the loop.
  template <typename Body>
  bool Share(int64_t tasks, Body& body) {
    Wait();
    const int64_t first = at_.tasks;
    at_ = {at_.loops + 1, first + tasks, at_.barriers + 1};
    for (int i = 0; i < size_ && (i == 0 || !IsUpToDate()); ++i) {
      const int owner = (rank_ + i) % size_;
      const int64_t begin = first + FirstTask(tasks, owner), end = first + FirstTask(tasks, owner + 1);
      int64_t done = 0;
      for (int64_t task; (task = Claim(owner, begin, end)) < end; ++done) body(task - first);
      if (done && progress_.tasks_done.value.fetch_add(done, std::memory_order_acq_rel) + done == at_.tasks)
        return true;
    }
    return false;
  }

  // The next task of a stretch, or at least `end` if it has none left.
  int64_t Claim(int owner, int64_t begin, int64_t end) {
    std::atomic<int64_t>& next = progress_.next_tasks[owner].value;
    for (int64_t seen = next.load(std::memory_order_relaxed);;) {
      const int64_t task = std::max(seen, begin);
      if (task >= end || next.compare_exchange_weak(seen, task + 1, std::memory_order_relaxed)) return task;
    }
  }

  const int rank_, size_;
  Progress& progress_;
  Position at_;
  bool ended_last_loop_;
};

}  // namespace treadle
