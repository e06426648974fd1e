#include <cstring>

#include "npu/kernels/ops.h"
#include "npu/kernels/threads/team.h"

namespace treadle {

// A page lies on the NUMA node of the thread that first writes to it.
void FirstTouch(const FirstTouchArgs& args, Team& team) {
  constexpr int64_t kTaskBytes = 256 << 10;
  team.ForEach((args.bytes + kTaskBytes - 1) / kTaskBytes, [&](int64_t task) {
    const int64_t first = task * kTaskBytes, size = std::min(kTaskBytes, args.bytes - first);
    args.source ? std::memcpy(args.out + first, args.source + first, size) : std::memset(args.out + first, 0, size);
  });
}

}  // namespace treadle
