// Exchanges between the ranks of one machine.
#include <cstring>

#include "npu/kernels/ops/channels.h"
#include "npu/kernels/vector.h"

namespace treadle {
namespace {

constexpr int64_t kPieceFloats = Channel::kSlotBytes / sizeof(float);
constexpr int64_t kTaskFloats = 4096;

// What goes to one member, and what comes from it.
struct Transfer {
  const char* sent;
  int64_t sent_bytes;
  char* received;
  int64_t received_bytes;
};
static_assert(sizeof(Transfer) == kTransferBytes);

// Shows every member's floats to all. Member `m` has `length(m)`, and this one's are `args.x`.
//
// `use(first, end, from)` is called for stretches that cover the longest, where `from(m)` points to that member's float
// number `first`. A decode step's rows are one stretch, so the thread that made them goes on with no barrier.
template <typename Args, typename Length, typename Use>
void ShowToAll(const Args& args, Team& team, Length length, Use use) {
  Channels channels(args);
  int64_t longest = 0;
  for (int64_t member = 0; member < args.members; ++member) longest = std::max(longest, length(member));
  for (int64_t piece = 0; piece < longest; piece += kPieceFloats) {
    const auto for_peers = [&](auto body) { team.ForEach(1, [&](int64_t) { channels.ForPeers(body); }); };
    const auto for_stretches = [&](int64_t total, auto body) {
      team.ForEach(CeilDiv(std::clamp<int64_t>(total - piece, 0, kPieceFloats), kTaskFloats), [&](int64_t task) {
        const int64_t first = piece + task * kTaskFloats;
        if (!channels.HasFailed()) body(first, std::min(first + kTaskFloats, total), (first - piece) * sizeof(float));
      });
    };
    for_peers([&](int64_t peer) { channels.Reserve(peer); });
    for_stretches(length(args.index), [&](int64_t first, int64_t end, int64_t offset) {
      channels.ForPeers([&](int64_t peer) {
        std::memcpy(channels.Outgoing(peer) + offset, args.x + first, (end - first) * sizeof(float));
      });
    });
    for_peers([&](int64_t peer) { channels.Send(peer, length(args.index) * sizeof(float)); });
    for_peers([&](int64_t peer) { channels.Await(peer, length(peer) * sizeof(float)); });
    for_stretches(longest, [&](int64_t first, int64_t end, int64_t offset) {
      use(first, end, [&](int64_t member) {
        return member == args.index ? args.x + first
                                    : reinterpret_cast<const float*>(channels.Incoming(member) + offset);
      });
    });
    for_peers([&](int64_t peer) { channels.Release(peer); });
  }
}

}  // namespace

void Exchange(const ExchangeArgs& args, Team& team) {
  team.ForEach(1, [&](int64_t) {
    const auto* transfers = reinterpret_cast<const Transfer*>(args.transfers);
    Channels channels(args);
    // Every member sends a piece before it waits for one, so a full ring cannot stop them all.
    for (int64_t done = 0, left = 1; left > 0 && !channels.HasFailed(); done += Channel::kSlotBytes) {
      const auto piece = [&](int64_t bytes) {
        left = std::max(left, bytes - done - Channel::kSlotBytes);
        return std::min(bytes - done, Channel::kSlotBytes);
      };
      left = 0;
      channels.ForPeers([&](int64_t peer) {
        const Transfer& transfer = transfers[peer];
        if (const int64_t bytes = piece(transfer.sent_bytes); bytes > 0) {
          channels.Reserve(peer);
          if (!channels.HasFailed()) std::memcpy(channels.Outgoing(peer), transfer.sent + done, bytes);
          channels.Send(peer, transfer.sent_bytes);
        }
      });
      channels.ForPeers([&](int64_t peer) {
        const Transfer& transfer = transfers[peer];
        if (const int64_t bytes = piece(transfer.received_bytes); bytes > 0) {
          channels.Await(peer, transfer.received_bytes);
          std::memcpy(transfer.received + done, channels.Incoming(peer), bytes);
          channels.Release(peer);
        }
      });
    }
  });
}

void AllReduce(const AllReduceArgs& args, Team& team) {
  const auto length = [total = *args.rows * args.width](int64_t) { return total; };
  ShowToAll(args, team, length, [&](int64_t first, int64_t end, auto from) {
    float sums[kTaskFloats];
    const auto add = [count = end - first](const float* a, const float* b, float* out) {
      for (int64_t i = 0; i < count; i += kLanes) {
        Store(out + i, Load(a + i, count - i) + Load(b + i, count - i), count - i);
      }
    };
    const float* total = from(0);
    for (int64_t member = 1; member < args.members; ++member, total = sums) add(total, from(member), sums);
    args.add ? add(total, args.out + first, args.out + first) : void(std::copy_n(total, end - first, args.out + first));
  });
}

void AllGather(const AllGatherArgs& args, Team& team) {
  const int64_t rows = *args.rows;
  const auto width = [&](int64_t member) -> int64_t { return args.bounds[member + 1] - args.bounds[member]; };
  const auto length = [&](int64_t member) { return rows * width(member); };
  ShowToAll(args, team, length, [&](int64_t first, int64_t end, auto from) {
    for (int64_t member = 0; member < args.members; ++member) {
      for (int64_t at = first, last = std::min(end, length(member)); at < last;) {
        const int64_t row = at / width(member), column = at % width(member);
        const int64_t count = std::min(last - at, width(member) - column);
        std::copy_n(from(member) + (at - first), count, args.out + row * args.width + args.bounds[member] + column);
        at += count;
      }
    }
  });
}

}  // namespace treadle
