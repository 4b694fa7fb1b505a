// One wrapper for each PTX instruction that C++ cannot spell. wgmma is in gemm/wgmma.cuh.
#pragma once

#include <type_traits>

#include "format/numbers.h"

#define MOE_DEVICE __device__ __forceinline__

namespace moe::cuda {

constexpr int kWarpSize = 32;
constexpr int kWarpGroupSize = 128;
constexpr uint32_t kAllLanes = 0xFFFFFFFF;

template <typename T>
constexpr bool kIsBf16 = std::is_same_v<T, bf16>;

MOE_DEVICE int lane_id() { return threadIdx.x % kWarpSize; }

// Tells the compiler that all lanes hold the same value, so that it may use uniform registers.
MOE_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

namespace ptx {

MOE_DEVICE uint32_t shared_address(const void* p) { return __cvta_generic_to_shared(p); }

// True in one lane. Unlike a test of the lane id, it lets ptxas issue uniform instructions
// directly.
MOE_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xFFFFFFFF;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected;
}

// ---- Programmatic dependent launch ----

MOE_DEVICE void wait_for_previous_grid() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
MOE_DEVICE void allow_next_grid() { asm volatile("griddepcontrol.launch_dependents;"); }

// ---- Barriers in shared memory ----

class Barrier {
 public:
  MOE_DEVICE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
  }

  MOE_DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives, and holds the phase open until bulk copies have delivered `bytes`.
  MOE_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's earlier copy_16 calls have landed.
  MOE_DEVICE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  MOE_DEVICE void wait(uint32_t parity) {
    asm volatile(
        "{\n.reg .pred done;\n"
        "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra retry;\n}" ::"r"(address()),
        "r"(parity)
        : "memory");
  }

  MOE_DEVICE uint32_t address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// Makes initialised barriers visible to the copy engine.
MOE_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Asynchronous copies from global to shared memory ----

// Reads `valid_bytes`, 16 or 0, and fills the rest with zeros.
MOE_DEVICE void copy_16(uint32_t to, const void* from, int valid_bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "r"(valid_bytes)
               : "memory");
}

MOE_DEVICE uint64_t l2_policy(bool evict_first) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return evict_first ? first : normal;
}

MOE_DEVICE void copy_bulk(void* to, const void* from, int bytes, Barrier& done, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(done.address()), "l"(policy)
      : "memory");
}

// ---- Counters that order work between blocks ----

MOE_DEVICE int load_acquire(const int* counter) {
  int value;
  asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// These count once for the calling warp, and publish what all its lanes have written. They are
// predicated rather than branched: after a branch around an atomic, ptxas stops trusting that the
// warp is converged, and takes the main loop's addresses out of the uniform registers.

MOE_DEVICE void warp_increment(int* counter) {
  __syncwarp();
  asm volatile(
      "{\n.reg .pred first;\nsetp.eq.s32 first, %1, 0;\n"
      "@first red.release.gpu.global.add.s32 [%0], 1;\n}" ::"l"(counter),
      "r"(lane_id())
      : "memory");
}

// Returns the new count, and acquires what those who counted before have published.
MOE_DEVICE int warp_increment_and_fetch(int* counter) {
  int before = 0;
  __syncwarp();
  asm volatile(
      "{\n.reg .pred first;\nsetp.eq.s32 first, %2, 0;\n"
      "@first atom.acq_rel.gpu.global.add.s32 %0, [%1], 1;\n}"
      : "+r"(before)
      : "l"(counter), "r"(lane_id())
      : "memory");
  __syncwarp();
  return uniform(before) + 1;
}

// ---- Moving registers between warp groups ----

template <int kRegisters>
MOE_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
MOE_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// ---- Pairs of 16-bit floats ----

template <typename T>
MOE_DEVICE uint32_t round_pair(float low, float high) {
  uint32_t pair;
  if constexpr (kIsBf16<T>)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

// Both halves of `pair` times one half of `factors`. Subnormals are kept.
template <typename T>
MOE_DEVICE uint32_t scale_pair(uint32_t pair, uint32_t factors, int half) {
  uint16_t low, high;
  uint32_t factor, product;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(factors));
  asm("mov.b32 %0, {%1, %1};" : "=r"(factor) : "h"(half ? high : low));
  if constexpr (kIsBf16<T>)
    asm("mul.rn.bf16x2 %0, %1, %2;" : "=r"(product) : "r"(pair), "r"(factor));
  else
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(product) : "r"(pair), "r"(factor));
  return product;
}

// ---- Warp-level MMA: d += a * b ----

template <typename T>
MOE_DEVICE void mma_m16n8k16(float (&d)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
#define MOE_MMA_SYNC(type)                                                   \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (kIsBf16<T>)
    MOE_MMA_SYNC("bf16");
  else
    MOE_MMA_SYNC("f16");
#undef MOE_MMA_SYNC
}

// Ignores the low 13 bits of each operand.
MOE_DEVICE void mma_m16n8k8_tf32(float (&d)[4], const float (&a)[4], const float (&b)[2]) {
  const auto bits = [](float x) { return bit_cast<uint32_t>(x); };
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(bits(a[0])), "r"(bits(a[1])), "r"(bits(a[2])), "r"(bits(a[3])), "r"(bits(b[0])),
        "r"(bits(b[1])));
}

}  // namespace ptx
}  // namespace moe::cuda
