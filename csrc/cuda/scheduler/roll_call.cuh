// Who takes which Stream-K range, on a GPU where not all of the grid may be resident.
//
// Blocks claim the ranges from the last to the first, in the order in which they start. A pass's
// owner waits only for later ranges, and so only for blocks that are running. If some blocks keep
// the others waiting, one of those closes the roll. The ranges that are left are *orphans*, and
// whoever has time adopts them piece by piece, again from the last.
//
// The ranges follow from the routing alone, so who multiplies one does not change a bit.
#pragma once

#include "cuda/ptx/atomic.cuh"
#include "cuda/scheduler/launch_state.cuh"
#include "cuda/scheduler/stream_k.h"

namespace moe::cuda {

// Each function is for one warp of a block.
class alignas(128) RollCall {
 public:
  // Returns the block's range, or -1 if it has come too late.
  MOE_DEVICE int claim() { return max<int>(gridDim.x - 1 - ptx::warp_add(&arrivals_, 1), -1); }

  // A barrier of the grid that does without the absent blocks. By its end prepare(range) has been
  // called once for every range, and what that wrote is visible. Returns the number of orphans.
  template <typename Prepare>
  MOE_DEVICE int meet(int range, Prepare prepare) {
    constexpr uint32_t kPatienceClocks = 8000;
    const int ranges = gridDim.x;
    const uint32_t start = clock();
#pragma unroll 1
    for (bool closed = false, helps = true;;) {
      if (range >= 0) prepare(range), ptx::warp_release(&prepared_, 1), range = -1;
      const int word = uniform(ptx::load_acquire(&prepared_)), orphans = word / kOrphan;
      if (word % kOrphan == ranges) return orphans;
      if (orphans) {
        range = helps ? orphans - 1 - ptx::warp_add(&orphans_taken_, 1) : -1;
        helps = range >= 0;
      } else if (!closed && uniform(static_cast<uint32_t>(clock()) - start > kPatienceClocks)) {
        // Only the first block to close the roll finds any range left.
        ptx::warp_add(&prepared_, kOrphan * max(ranges - ptx::warp_add(&arrivals_, ranges), 0));
        closed = true;
      }
    }
  }

  // Takes the next piece of a phase's orphans. Its range is negative if there is none.
  MOE_DEVICE StreamKClaim adopt(int phase, int orphans) {
    const int index = orphans * kRangePieces - 1 - ptx::warp_add(adopted_ + phase, orphans > 0);
    return {index < 0 ? -1 : index / kRangePieces, index % kRangePieces, index % kRangePieces + 1};
  }

  // Publishes the results of a block's pieces of the last GEMM, and waits for all the others.
  MOE_DEVICE void finish(int pieces) {
    ptx::warp_release(&finished_, pieces);
    while (__any_sync(kAllLanes, ptx::load_acquire(&finished_) < gridDim.x * kRangePieces))
      continue;
  }

  // In place of finish(), and with no wait. The last block has acquired all the others' results.
  MOE_DEVICE bool is_last_to_finish(int pieces) {
    return pieces && ptx::warp_add_ordered(&finished_, pieces) + pieces == gridDim.x * kRangePieces;
  }

  // Numbers other work that must not be left to a block which may be absent.
  MOE_DEVICE int claim_task() { return ptx::warp_add(&tasks_, 1); }

 private:
  static constexpr uint32_t kOrphan = 1 << 16;

  int arrivals_;
  int prepared_;                        // ranges, plus kOrphan for each orphan that there is
  int orphans_taken_;                   // to be prepared
  int adopted_[kMaxPhases], finished_;  // pieces
  int tasks_;
};

}  // namespace moe::cuda
