// The threads that replay a list of kernel calls.
#pragma once

#include <sched.h>

#include <memory>

#include "npu/kernels/abi.h"

namespace treadle {

// The caller of Run is one of the threads, and finishes the work alone if no other turns up, as after a fork.
class ThreadPool {
 public:
  // `places` is null, or has the CPUs that each thread may use. The caller of Run, which is thread 0, is left free.
  ThreadPool(int threads, const cpu_set_t* places);
  ~ThreadPool();

  // Runs the calls in order. One caller at a time. Returns how many barriers they had.
  int64_t Run(const Call* calls, int64_t count);

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace treadle
