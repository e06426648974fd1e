// How the ranks of one machine pass bytes to each other, in memory that they all map.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <chrono>

#include "npu/kernels/ops.h"
#include "npu/kernels/threads/team.h"

namespace treadle {

// A ring of slots from one rank to another. Zeroed memory is an empty one. A longer message goes in pieces.
struct Channel {
  static constexpr int kSlots = 4;
  static constexpr int64_t kSlotBytes = 256 << 10;

  // One side raises it, and the other may sleep on it.
  struct alignas(Counter) Count {
    std::atomic<uint32_t> value, has_sleeper;
  };

  Count sent, taken;
  struct alignas(Counter) {
    int64_t bytes;
  } messages[kSlots];  // The length of the whole that each piece belongs to.
  alignas(4096) char slots[kSlots][kSlotBytes];
};
static_assert(sizeof(Channel) == kChannelBytes);

// One rank's ends of a group's channels. Only one thread at a time may call what is not const.
//
// A wait spins for `spin_seconds` and then sleeps. It fails after `patience_seconds`, or once `lost` is set for the
// member that it awaits. `failure` then has the reason and that member, and nothing waits or is sent again: the step
// runs on to its end, and the caller discards it.
class Channels {
 public:
  template <typename Args>
  explicit Channels(const Args& args)
      : channels_(reinterpret_cast<Channel*>(args.channels)),
        members_(args.members),
        index_(args.index),
        spin_(args.spin_seconds),
        patience_(args.patience_seconds),
        lost_(args.lost),
        failure_(args.failure) {}

  // Starts with the next member, so that they do not all turn to the same one first.
  template <typename Body>
  void ForPeers(Body body) const {
    for (int64_t i = 1; i < members_; ++i) body((index_ + i) % members_);
  }

  bool HasFailed() const { return failure_[0]; }

  // A piece is written to Outgoing between Reserve and Send.
  void Reserve(int64_t peer) { WaitWhile(To(peer).taken, To(peer).sent.value - Channel::kSlots, peer); }

  char* Outgoing(int64_t peer) const { return To(peer).slots[To(peer).sent.value % Channel::kSlots]; }

  void Send(int64_t peer, int64_t message_bytes) {
    if (HasFailed()) return;
    To(peer).messages[To(peer).sent.value % Channel::kSlots].bytes = message_bytes;
    Raise(To(peer).sent);
  }

  // A piece is read from Incoming between Await and Release.
  void Await(int64_t peer, int64_t message_bytes) {
    Channel& from = From(peer);
    WaitWhile(from.sent, from.taken.value, peer);
    if (!HasFailed() && from.messages[from.taken.value % Channel::kSlots].bytes != message_bytes) {
      Fail(Failure::kOutOfStep, peer);
    }
  }

  const char* Incoming(int64_t peer) const { return From(peer).slots[From(peer).taken.value % Channel::kSlots]; }

  void Release(int64_t peer) {
    if (!HasFailed()) Raise(From(peer).taken);
  }

 private:
  using Seconds = std::chrono::duration<float>;
  static constexpr timespec kNap = {0, 100'000'000};

  Channel& To(int64_t peer) const { return channels_[index_ * members_ + peer]; }
  Channel& From(int64_t peer) const { return channels_[peer * members_ + index_]; }

  static void Raise(Channel::Count& count) {
    ++count.value;
    if (count.has_sleeper) syscall(SYS_futex, &count.value, FUTEX_WAKE, 1, nullptr, nullptr, 0);
  }

  void WaitWhile(Channel::Count& count, uint32_t value, int64_t peer) {
    if (HasFailed() || count.value != value) return;
    const auto start = std::chrono::steady_clock::now();
    WaitUntil([&] { return count.value != value || std::chrono::steady_clock::now() - start >= spin_; });
    // Naps are counted and not timed, so that a job which is suspended as a whole can go on afterwards.
    for (int64_t naps = 0; count.value == value && !HasFailed(); ++naps) {
      count.has_sleeper = 1;
      syscall(SYS_futex, &count.value, FUTEX_WAIT, value, &kNap, nullptr, 0);
      count.has_sleeper = 0;
      // A member may have done its part just before it left.
      if (__atomic_load_n(lost_ + peer, __ATOMIC_ACQUIRE) && count.value == value) Fail(Failure::kLost, peer);
      if (naps * std::chrono::nanoseconds(kNap.tv_nsec) > patience_) Fail(Failure::kTimedOut, peer);
    }
  }

  void Fail(Failure reason, int64_t peer) {
    failure_[0] = static_cast<int32_t>(reason);
    failure_[1] = peer;
  }

  Channel* const channels_;
  const int64_t members_, index_;
  const Seconds spin_, patience_;
  const int32_t* const lost_;
  int32_t* const failure_;
};

}  // namespace treadle
