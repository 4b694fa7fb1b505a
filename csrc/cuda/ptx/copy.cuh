// Moving data: cp.async and TMA into shared memory, loads from it, and stores to a peer's.
#pragma once

#include "cuda/ptx/barrier.cuh"

namespace moe::cuda::ptx {

// If `wanted`, writes 16 bytes: those at `from`, or else `zeros`. It takes no cache hint, with
// which ptxas can emit an illegal instruction.
MOE_DEVICE void cp_async_16_if(bool wanted, uint32_t to, const void* from, bool zeros) {
  asm volatile(
      "{\n.reg .pred wanted, zeros;\nsetp.ne.s32 wanted, %2, 0;\nsetp.ne.s32 zeros, %3, 0;\n"
      "@wanted cp.async.cg.shared.global [%0], [%1], 16, zeros;\n}" ::"r"(to),
      "l"(from), "r"(int{wanted}), "r"(int{zeros})
      : "memory");
}

MOE_DEVICE void cp_async_4_if(bool wanted, uint32_t to, const void* from) {
  asm volatile(
      "{\n.reg .pred wanted;\nsetp.ne.s32 wanted, %2, 0;\n"
      "@wanted cp.async.ca.shared.global [%0], [%1], 4;\n}" ::"r"(to),
      "l"(from), "r"(int{wanted})
      : "memory");
}

MOE_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Until only the last kPending of this thread's committed groups are under way.
template <int kPending>
MOE_DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

MOE_DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

MOE_DEVICE uint64_t l2_policy(bool evict_first) {
  uint64_t first, normal;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  return evict_first ? first : normal;
}

MOE_DEVICE void tma_load_1d(void* to, const void* from, int bytes, MBarrier& done,
                            uint64_t policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(done.address()), "l"(policy)
      : "memory");
}

// Loads the box of `map` that begins at (column, row).
MOE_DEVICE void tma_load_2d(void* to, const void* map, int column, int row, MBarrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
      "l"(map), "r"(column), "r"(row), "r"(done.address())
      : "memory");
}

// The same, into every block of the cluster that has a bit in `blocks`. Each gets the box at its
// own `to`, and counts it on its own `done`.
MOE_DEVICE void tma_multicast_2d(void* to, const void* map, int column, int row, MBarrier& done,
                                 uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(shared_address(to)),
      "l"(map), "r"(column), "r"(row), "r"(done.address()), "h"(blocks)
      : "memory");
}

MOE_DEVICE void tma_load_4d(void* to, const void* map, int4 at, MBarrier& done, uint64_t policy) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(shared_address(to)),
      "l"(map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(done.address()), "l"(policy)
      : "memory");
}

MOE_DEVICE void prefetch_tensor_map(const void* map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(map));
}

MOE_DEVICE void prefetch_line(const void* at) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
}

MOE_DEVICE void tma_prefetch(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

MOE_DEVICE void ldmatrix_x4(uint32_t (&to)[4], uint32_t from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(from));
}

// From global memory, past L1. Gives zero unless `wanted`.
MOE_DEVICE int32_t load_if(bool wanted, const int32_t* from) {
  int32_t word = 0;
  asm volatile(
      "{\n.reg .pred wanted;\nsetp.ne.s32 wanted, %2, 0;\n@wanted ld.global.cg.b32 %0, [%1];\n}"
      : "+r"(word)
      : "l"(from), "r"(int{wanted}));
  return word;
}

MOE_DEVICE float2 load_shared(uint32_t from) {
  float2 v;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(v.x), "=f"(v.y) : "r"(from));
  return v;
}

MOE_DEVICE uint4 load_shared_16(uint32_t from) {
  uint4 v;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "r"(from));
  return v;
}

// Where a block of the cluster has what this one has at `local`.
MOE_DEVICE uint32_t peer_address(uint32_t local, int rank) {
  uint32_t address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(local), "r"(rank));
  return address;
}

// Arrives at the same barrier of a block in the cluster, which may be this one.
MOE_DEVICE void arrive_at_peer(MBarrier& barrier, int rank) {
  asm volatile(
      "mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(peer_address(barrier.address(), rank))
      : "memory");
}

// Writes to another block's shared memory, and completes 16 bytes on that block's barrier.
MOE_DEVICE void store_to_peer(uint32_t to, float4 v, uint32_t barrier) {
  asm volatile(
      "st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, "
      "[%5];" ::"r"(to),
      "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w), "r"(barrier)
      : "memory");
}

}  // namespace moe::cuda::ptx
