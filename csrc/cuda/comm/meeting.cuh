// The signals of peers.h, and the waits for them. Each function is for one warp.
//
// Why one release is enough, by the PTX memory model. A store comes before a later load if a chain
// of program order and synchronization leads from one to the other ("causality order"). Each link
// needs only a scope that holds its own two threads: a barrier in a block, a release and an acquire
// in a GPU, the end of a kernel in a stream. So stores from any block, to any GPU, need no system
// fence of their own. Their chain must lead to the warp that signals, and go on from the warp that
// waits. No proxy fence is needed: within a kernel, stores and cp.async are both generic.
#pragma once

#include "cuda/comm/peers.h"
#include "cuda/ptx/system.cuh"

namespace moe::cuda {

class Meeting {
 public:
  MOE_DEVICE Meeting(const Peers& peers, uint64_t round) : peers_(peers), round_(round) {}

  // The number that the next round has. Call it after the previous kernel has ended.
  static MOE_DEVICE uint64_t next_round(const Peers& peers) {
    return __ldcg(peers.signals(peers.rank).rounds + blockIdx.x) + 1;
  }

  // By one warp of every block, once all of the block has called next_round.
  MOE_DEVICE void count_round() const {
#pragma unroll 1
    for (int first = blockIdx.x; first < kMaxMultiprocessors; first += kWarpSize * gridDim.x) {
      if (const int at = first + lane_id() * gridDim.x; at < kMaxMultiprocessors)
        own().rounds[at] = round_;
      __syncwarp();
    }
  }

  MOE_DEVICE void announce(uint32_t signature, int tokens) const {
    const Announcement word{static_cast<uint16_t>(round_), static_cast<uint16_t>(tokens),
                            signature};
    ptx::warp_release_system_if(is_peer(), peers_.signals(peer()).announced + peers_.rank,
                                bit_cast<uint64_t>(word));
  }

  // Lane r gets the tokens of rank r.
  [[nodiscard]] MOE_DEVICE Fault await_announcements(uint32_t signature, int& tokens) const {
    Announcement word;
    const Fault late = await(peer(), [&] {
      word = bit_cast<Announcement>(ptx::load_acquire_system(own().announced + peer()));
      return word.round == static_cast<uint16_t>(round_);
    });
    tokens = word.tokens;
    return late.cause ? late : blame(Fault::kDifferentCall, peer(), word.signature != signature);
  }

  // Each lane that is `wanted` signals a row of some rank's inbox.
  MOE_DEVICE void signal_row(bool wanted, int rank, int row) const {
    ptx::warp_release_system_if(wanted, peers_.signals(rank).arrived + row, round_);
  }

  // Each lane waits for a row of this rank's.
  [[nodiscard]] MOE_DEVICE Fault await_rows(int row, int sender) const {
    return await(sender, [&] { return ptx::load_acquire_system(own().arrived + row) == round_; });
  }

  MOE_DEVICE void finish(bool wanted = true) const {
    ptx::warp_release_system_if(wanted && is_peer(), peers_.signals(peer()).finished + peers_.rank,
                                round_);
  }

  [[nodiscard]] MOE_DEVICE Fault await_finish() const {
    return await(peer(),
                 [&] { return ptx::load_acquire_system(own().finished + peer()) == round_; });
  }

  MOE_DEVICE void report(Fault fault) const {
    ptx::store_relaxed_system(&peers_.report->fault, bit_cast<uint32_t>(fault));
  }

  // A trap is the only error that reaches a host which replays a graph. It carries no message, and
  // printf would serialize the wgmmas, so the host first gets a moment to print one.
  MOE_DEVICE void require(Fault fault) const {
    constexpr uint64_t kGraceNs = 2'000'000'000;
    if (!fault.cause) return;
    fault.fatal = true, report(fault);
    const uint64_t deadline = ptx::nanoseconds() + kGraceNs;
    while (__all_sync(kAllLanes, !ptx::load_relaxed_system(&peers_.report->heard) &&
                                     ptx::nanoseconds() < deadline))
      continue;
    __trap();
  }

 private:
  // Spare lanes repeat the last rank, so that the warp stays converged.
  MOE_DEVICE int peer() const { return min(lane_id(), peers_.ranks - 1); }
  MOE_DEVICE bool is_peer() const { return lane_id() < peers_.ranks; }
  MOE_DEVICE Signals& own() const { return peers_.signals(peers_.rank); }

  static MOE_DEVICE Fault blame(Fault::Cause cause, int rank, bool guilty) {
    const uint8_t ranks = __reduce_or_sync(kAllLanes, guilty << rank);
    return {ranks ? cause : Fault::kNone, ranks};
  }

  // What any lane has acquired is then visible to the whole warp.
  template <typename IsThere>
  MOE_DEVICE Fault await(int rank, IsThere is_there) const {
    constexpr int kPollsForEachLook = 64;  // at the time
    uint64_t deadline = 0;
#pragma unroll 1
    for (uint32_t polls = 1;; ++polls) {
      const bool missing = !is_there();
      if (!__any_sync(kAllLanes, missing)) return __syncwarp(), Fault{};
      if (polls % kPollsForEachLook) continue;
      const uint64_t now = ptx::nanoseconds();
      deadline = deadline ? deadline : now + peers_.timeout_ns;
      if (__any_sync(kAllLanes, now > deadline)) return blame(Fault::kTimeOut, rank, missing);
    }
  }

  const Peers& peers_;
  uint64_t round_;
};

}  // namespace moe::cuda
