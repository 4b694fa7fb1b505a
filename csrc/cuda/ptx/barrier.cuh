// Barriers in a block and in a cluster, and the fences between memory proxies.
#pragma once

#include "cuda/ptx/warp.cuh"

namespace moe::cuda::ptx {

class MBarrier {
 public:
  MOE_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  MOE_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  MOE_DEVICE void arrive(int count) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(address()), "r"(count)
                 : "memory");
  }

  // Arrives, and holds the phase open until TMA has delivered `bytes`.
  MOE_DEVICE void arrive_expect_tx(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // The same, but the arrival is still to come.
  MOE_DEVICE void expect_tx(int bytes) {
    asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's earlier cp.async copies have landed.
  MOE_DEVICE void arrive_on_cp_async() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

#define MOE_WAIT(test, pause)                                           \
  asm volatile("{\n.reg .pred done;\nretry: mbarrier." test ";\n" pause \
               "@!done bra retry;\n}" ::"r"(address()),                 \
               "r"(parity)                                              \
               : "memory")

  MOE_DEVICE void wait(uint32_t parity) {
    if constexpr (kFromSm90)
      MOE_WAIT("try_wait.parity.shared::cta.b64 done, [%0], %1", "");
    else
      MOE_WAIT("test_wait.parity.shared::cta.b64 done, [%0], %1", "");
  }

  // Also acquires what other blocks of the cluster have stored.
  MOE_DEVICE void wait_for_peers(uint32_t parity) {
    MOE_WAIT("try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1", "");
  }

  // For long waits: the warp leaves its issue slots to the others.
  MOE_DEVICE void sleep(uint32_t parity) {
    if constexpr (kFromSm90)
      MOE_WAIT("try_wait.parity.shared::cta.b64 done, [%0], %1, 10000000", "");
    else
      MOE_WAIT("test_wait.parity.shared::cta.b64 done, [%0], %1", "@!done nanosleep.u32 64;\n");
  }

#undef MOE_WAIT

  MOE_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// A named barrier, for the first `threads` of the block. Those that only arrive do not wait. Warps
// meet it from different places in the code, which the aligned `bar` does not allow.
template <int kName>
MOE_DEVICE void named_barrier_arrive(int threads) {
  asm volatile("barrier.arrive %0, %1;" ::"n"(kName), "r"(threads) : "memory");
}

template <int kName>
MOE_DEVICE void named_barrier_sync(int threads) {
  asm volatile("barrier.sync %0, %1;" ::"n"(kName), "r"(threads) : "memory");
}

// Lets the next cluster barrier publish the mbarriers that this thread has initialised.
MOE_DEVICE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// A barrier of all threads in the cluster. Arriving releases no stores, since that would take a
// fence for the whole GPU.
MOE_DEVICE void cluster_sync_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::: "memory");
}

// TMA and wgmma go through the async proxy. Stores and cp.async go through the generic one, and no
// barrier orders the two: one of these must lie between such a write and such a read.
MOE_DEVICE void fence_proxy_async_shared() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
MOE_DEVICE void fence_proxy_async_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

}  // namespace moe::cuda::ptx
