// The two rings in shared memory that connect a block's warps: one of items, one of stages.
#pragma once

#include "cuda/gemm/problem.h"
#include "cuda/ptx.cuh"

namespace moe::cuda::gemm {

constexpr int kGatherWarps = 2;
constexpr int kGatherThreads = kGatherWarps * kWarpSize;
constexpr int kItems = 4;

// A position in a ring: which entry, and the parity of the laps completed.
struct Cursor {
  int size;
  int index = 0;
  uint32_t lap = 0;

  MOE_DEVICE void advance() {
    if (++index == size) index = 0, lap ^= 1;
  }
};

// A barrier for each entry of a ring.
template <int kSize>
class Signals {
 public:
  // By one warp.
  MOE_DEVICE void init(int index, int arrivals) {
    if (lane_id() == 0) barriers_[index].init(arrivals);
  }

  MOE_DEVICE ptx::Barrier& operator[](Cursor at) { return barriers_[at.index]; }

  // Each thread arrives for itself. One lane for its warp is no faster, and racecheck cannot
  // follow.
  MOE_DEVICE void signal(Cursor at) { barriers_[at.index].arrive(); }
  MOE_DEVICE void wait(Cursor at) { barriers_[at.index].wait(at.lap); }
  MOE_DEVICE void sleep(Cursor at) { barriers_[at.index].sleep(at.lap); }
  // Passes at once on the first lap.
  MOE_DEVICE void sleep_for_last_lap(Cursor at) { barriers_[at.index].sleep(at.lap ^ 1); }

 private:
  ptx::Barrier barriers_[kSize];
};

template <typename Blocking>
struct Pipeline {
  Item items[kItems];
  Signals<kItems> posted, read;
  Signals<kItems> stored;  // by the consumers, in the first GEMM of a chain
  Signals<kMaxStages> full, empty;
  Signals<kMaxStages> led;       // wide kernel: the first consumer has issued all of the stage
  ptx::Barrier wants_item;       // wide kernel: the weights of the last item are nearly all copied
  ptx::Barrier counted;          // narrow kernel: the census is taken
  ptx::Barrier blanked, opened;  // narrow kernel: this block has blanked its relays; all have
  typename Blocking::Stage stages[kMaxStages];  // of which Params::stages exist

  // By the whole block, an entry for each warp: one warp's lanes would take turns, for over a
  // microsecond. All warps but the one that posts the items read them.
  MOE_DEVICE void init(int warp) {
    static_assert(Blocking::kWarps >= kMaxStages + kItems);
    constexpr int kConsumerThreads = Blocking::kConsumerWarps * kWarpSize;
    if (warp < kMaxStages) {
      full.init(warp, (Blocking::kHopper ? 1 : kWarpSize) + kGatherThreads);
      empty.init(warp, kConsumerThreads), led.init(warp, kWarpGroupSize);
      if constexpr (Blocking::kHopper) ptx::fence_shared_for_bulk();
    } else if (const int item = warp - kMaxStages; item < kItems) {
      posted.init(item, kWarpSize), read.init(item, Blocking::kThreads - kWarpSize);
      stored.init(item, kConsumerThreads);
      if (item == 0 && lane_id() == 0)
        wants_item.init(1), counted.init(kConsumerThreads), blanked.init(1), opened.init(1);
    }
    __syncthreads();
  }

  MOE_DEVICE void post(const Item& item, Cursor& at) {
    read.sleep_for_last_lap(at);
    if (lane_id() == 0) items[at.index] = item;
    posted.signal(at);
    at.advance();
  }

  MOE_DEVICE void post_end(Cursor& at) {
    Item end{};
    end.gemm = kChain;
    post(end, at);
  }

  // Calls use(item, its place in the ring) until the work has run out. By one warp.
  template <typename Use>
  MOE_DEVICE void for_each_item(Use use) {
#pragma unroll 1
    for (Cursor at{kItems};; at.advance()) {
      posted.sleep(at);
      if (uniform(items[at.index].gemm) == kChain) return;
      use(items[at.index], at);
      __syncwarp();
      read.signal(at);
    }
  }
};

}  // namespace moe::cuda::gemm
