// The C interface of a kernel library.
#include <sys/auxv.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <cstring>
#include <system_error>

#include "npu/kernels/threads/thread_pool.h"

#define TREADLE_EXPORT extern "C" __attribute__((visibility("default")))

// Whether this processor can run the library of that name. Ask the portable library.
TREADLE_EXPORT bool treadle_supports(const char* instruction_set) {
#ifdef __x86_64__
  // Every processor with AVX2 has F16C, which older compilers cannot ask about.
  if (!std::strcmp(instruction_set, "avx2")) return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  if (!std::strcmp(instruction_set, "avx_vnni")) {
    unsigned a, b, c, d;
    return treadle_supports("avx2") && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
  }
  if (!std::strcmp(instruction_set, "avx512_vnni")) {
    return treadle_supports("avx2") && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni");
  }
#elif defined(__aarch64__)
  if (!std::strcmp(instruction_set, "arm_dotprod")) return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
  return !std::strcmp(instruction_set, "portable");
}

// Null if the system refuses the threads.
TREADLE_EXPORT treadle::ThreadPool* treadle_pool_create(int threads, const cpu_set_t* places) {
  try {
    return new treadle::ThreadPool(threads, places);
  } catch (const std::system_error&) {
    return nullptr;
  }
}

TREADLE_EXPORT void treadle_pool_destroy(treadle::ThreadPool* pool) { delete pool; }

TREADLE_EXPORT int64_t treadle_run(treadle::ThreadPool* pool, const treadle::Call* calls, int64_t count) {
  return pool->Run(calls, count);
}
