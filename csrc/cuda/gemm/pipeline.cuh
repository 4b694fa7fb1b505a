// The two rings in shared memory that connect a block's warps: one of work tiles, one of stages.
#pragma once

#include "cuda/gemm/traits.h"
#include "cuda/ptx/barrier.cuh"

namespace moe::cuda {

constexpr int kRowWarps = 2;  // the producers that load tokens. They are the block's last warps
constexpr int kRowThreads = kRowWarps * kWarpSize;

enum NamedBarrier { kBlockBarrier = 1, kGroupBarrier, kFinalizeBarrier };

// A position in a ring.
struct PipelineState {
  int size;
  int index = 0;
  uint32_t phase = 0;

  MOE_DEVICE void advance() {
    if (++index == size) index = 0, phase ^= 1;
  }
};

// An mbarrier for each entry of a ring.
template <int kSize>
class BarrierRing {
 public:
  // By one warp.
  MOE_DEVICE void init(int index, int arrivals) {
    if (lane_id() == 0) barriers_[index].init(arrivals);
  }

  MOE_DEVICE ptx::MBarrier& operator[](PipelineState at) { return barriers_[at.index]; }

  // Each thread arrives for itself. One lane for its warp is no faster, and racecheck cannot
  // follow it.
  MOE_DEVICE void arrive(PipelineState at) { barriers_[at.index].arrive(); }
  MOE_DEVICE void wait(PipelineState at) { barriers_[at.index].wait(at.phase); }
  MOE_DEVICE void sleep(PipelineState at) { barriers_[at.index].sleep(at.phase); }

  // For a producer: waits until the entry's previous use has ended. The first lap passes at once.
  MOE_DEVICE void acquire(PipelineState at) { barriers_[at.index].sleep(at.phase ^ 1); }

 private:
  ptx::MBarrier barriers_[kSize];
};

template <typename Traits>
struct ProductAddresses {
  typename Traits::Products of;
  BarrierRing<kWorkTiles> ready;
};

template <typename Traits>
struct Pipeline {
  WorkTile work[kWorkTiles];
  BarrierRing<kWorkTiles> work_full, work_empty;
  BarrierRing<kWorkTiles> stored;  // the consumers have stored the first GEMM's results
  BarrierRing<kMaxStages> full, empty;
  BarrierRing<kMaxStages> issued;  // kTakesTurns: the first consumer has issued the stage
  std::conditional_t<Traits::kFp8, typename Traits::Fp8Scales, char> fp8;
  std::conditional_t<Traits::kMega, ProductAddresses<Traits>, char> products;
  typename Traits::Stage stages[kMaxStages];  // only as many exist as fit the shared memory

  // By the whole block, which it syncs. One thread also calls init_others(), for the kernel's own
  // barriers. The work is spread over warps: one warp's lanes would take turns, for over 1 us.
  template <typename InitOthers>
  MOE_DEVICE void init(int warp, InitOthers init_others) {
#pragma unroll
    for (int first = 0; first < kMaxStages + kWorkTiles; first += Traits::kWarps) {
      if (const int stage = first + warp; stage < kMaxStages) {
        full.init(stage, (Traits::kHopper ? 1 : kWarpSize) + kRowThreads);
        empty.init(stage, Traits::kConsumerThreads), issued.init(stage, kWarpGroupSize);
        // TMA will complete its bytes on `full`, through the async proxy.
        if constexpr (Traits::kHopper) ptx::fence_proxy_async_shared();
      } else if (const int entry = stage - kMaxStages; entry < kWorkTiles) {
        // One warp pushes the work tiles, and all the others read them.
        work_full.init(entry, kWarpSize), work_empty.init(entry, Traits::kThreads - kWarpSize);
        stored.init(entry, Traits::kConsumerThreads);
        if constexpr (Traits::kMega) products.ready.init(entry, kRowThreads);
        if (entry == 0 && lane_id() == 0) init_others();
      }
    }
    __syncthreads();
  }

  // For a consumer, between its wait for a stage and its first wgmma there. `gathered` is Gemm's.
  static MOE_DEVICE void fence_tokens(bool gathered) {
    if (Traits::kProxyFence == ProxyFence::kByConsumer && gathered) ptx::fence_proxy_async_shared();
  }

  MOE_DEVICE void push(const WorkTile& tile, PipelineState& at) {
    work_empty.acquire(at);
    if (lane_id() == 0) work[at.index] = tile;
    work_full.arrive(at);
    at.advance();
  }

  MOE_DEVICE void push_end(PipelineState& at) {
    WorkTile end{};
    end.gemm = kMaxGemms;
    push(end, at);
  }

  // Calls use(work tile, its place in the ring) until the work has run out. By one warp.
  template <typename Use>
  MOE_DEVICE void for_each_work_tile(Use use) {
#pragma unroll 1
    for (PipelineState at{kWorkTiles};; at.advance()) {
      work_full.sleep(at);
      if (uniform(work[at.index].gemm) == kMaxGemms) return;
      use(work[at.index], at);
      __syncwarp();
      work_empty.arrive(at);
    }
  }
};

// Calls body(first k-tile) for each stage of a work tile, with `at` on that stage.
template <typename Traits, typename Body>
MOE_DEVICE void for_each_stage(PipelineState& at, const Span& span, Body body) {
  const int first = uniform(span.first_k_tile), end = first + uniform(span.k_tiles);
#pragma unroll 1
  for (int k_tile = first, n_tiles = uniform(span.end_n_tile - span.first_n_tile); n_tiles > 0;
       at.advance()) {
    body(k_tile);
    if ((k_tile += Traits::kStageKTiles) >= end) k_tile = first, n_tiles -= Traits::kConsumers;
  }
}

}  // namespace moe::cuda
