// Loops that measure what the processor can do at best.
#include "npu/kernels/ops.h"
#include "npu/kernels/threads/team.h"
#include "npu/kernels/vector.h"

namespace treadle {

// One stream a thread leaves bandwidth unused, so each reads four, with prefetch.
void ReadMemory(const ReadMemoryArgs& args, Team& team) {
  constexpr int64_t kBlock = 65536, kStreams = 4, kStream = kBlock / kStreams, kAhead = 256, kLine = kCacheLine / 4;
  team.ForEach(args.blocks, [&](int64_t block) {
    BitVec sums = {};
    for (int64_t i = 0; i < kStream; i += kLine) {
      TREADLE_UNROLL
      for (int64_t stream = 0; stream < kStreams; ++stream) {
        const int32_t* line = args.data + block * kBlock + stream * kStream + i;
        __builtin_prefetch(line + kAhead + (i + kAhead < kStream ? 0 : kBlock - kStream));
        TREADLE_UNROLL
        for (int first = 0; first < kLine; first += kLanes) sums += Read<BitVec>(line + first);
      }
    }
    uint32_t total = 0;
    for (int lane = 0; lane < kLanes; ++lane) total += sums[lane];
    args.out[block] = total;
  });
}

// Nothing but the instruction that multiplies bytes, on enough sums to hide its latency.
void MultiplyBytes(const MultiplyBytesArgs& args, Team& team) {
  constexpr int kSums = 12;
  team.ForEach(args.tasks, [&](int64_t task) {
    const IntVec inputs = SplatInt(args.out[task]);
    IntVec sums[kSums], total = {};
    TREADLE_UNROLL
    for (int i = 0; i < kSums; ++i) sums[i] = inputs + i;
    for (int64_t left = args.products; left > 0; left -= kSums * sizeof(IntVec)) {
      TREADLE_UNROLL
      for (IntVec& sum : sums) sum = AddQuads(sum, (BitVec)sum, inputs);
    }
    TREADLE_UNROLL
    for (const IntVec& sum : sums) total ^= sum;
    args.out[task] = Fold(total, [](IntVec a, IntVec b) { return a ^ b; })[0];
  });
}

}  // namespace treadle
