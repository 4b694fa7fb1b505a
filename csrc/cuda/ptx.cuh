// One wrapper for each PTX instruction that C++ cannot spell. wgmma is in gemm/wgmma.cuh.
#pragma once

#include <type_traits>

#include "format/numbers.h"

#define MOE_DEVICE __device__ __forceinline__
// For a lambda too large for the compiler to inline by itself.
#define MOE_LAMBDA __attribute__((always_inline))

namespace moe::cuda {

constexpr int kWarpSize = 32;
constexpr int kWarpGroupSize = 128;
constexpr uint32_t kAllLanes = 0xFFFFFFFF;

// A word that is still to be written. As a float, or as two 16-bit floats, it is a NaN that no
// conversion gives.
constexpr uint32_t kBlank = 0xFFFFFFFF;

template <typename T>
constexpr bool kIsBf16 = std::is_same_v<T, bf16>;

MOE_DEVICE int lane_id() { return threadIdx.x % kWarpSize; }

// Tells the compiler that all lanes hold the same value, so that it may use uniform registers.
MOE_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// The sum over this lane and those below it.
template <typename Integer>
MOE_DEVICE Integer warp_prefix_sum(Integer x) {
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const Integer lower = __shfl_up_sync(kAllLanes, x, distance);
    if (lane_id() >= distance) x += lower;
  }
  return x;
}

template <int kCount>
MOE_DEVICE bool any_blank_in_warp(const uint4 (&vectors)[kCount]) {
  uint32_t highest = 0;
#pragma unroll
  for (const uint4 v : vectors) highest = max(highest, max(max(v.x, v.y), max(v.z, v.w)));
  return __any_sync(kAllLanes, highest == kBlank);
}

namespace ptx {

// Whether this pass of the compiler is for sm_90 or later, and whether it has Hopper's wgmma.
#if __CUDA_ARCH__ >= 900
constexpr bool kFromSm90 = true;
#else
constexpr bool kFromSm90 = false;
#endif
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
constexpr bool kHasWgmma = true;
#else
constexpr bool kHasWgmma = false;
#endif

MOE_DEVICE uint32_t shared_address(const void* p) { return __cvta_generic_to_shared(p); }

// base + row * pitch, as one instruction. The compiler would keep each product in two registers.
template <typename Byte>
MOE_DEVICE Byte* row_at(Byte* base, uint32_t row, uint32_t pitch) {
  Byte* address;
  asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(address) : "r"(row), "r"(pitch), "l"(base));
  return address;
}

// True in one lane. Unlike a test of the lane id, it lets ptxas issue uniform instructions
// directly.
MOE_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xFFFFFFFF;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected;
}

// ---- Programmatic dependent launch ----

// Before sm_90, a kernel starts only when the previous one has ended.

MOE_DEVICE void wait_for_previous_grid() {
  if constexpr (kFromSm90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

MOE_DEVICE void allow_next_grid() {
  if constexpr (kFromSm90) asm volatile("griddepcontrol.launch_dependents;");
}

// ---- Barriers in shared memory ----

class Barrier {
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

  // Arrives, and holds the phase open until bulk copies have delivered `bytes`.
  MOE_DEVICE void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's earlier 16-byte copies have landed.
  MOE_DEVICE void arrive_after_copies() {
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
MOE_DEVICE void arrive(int threads) {
  asm volatile("barrier.arrive %0, %1;" ::"n"(kName), "r"(threads) : "memory");
}

template <int kName>
MOE_DEVICE void sync(int threads) {
  asm volatile("barrier.sync %0, %1;" ::"n"(kName), "r"(threads) : "memory");
}

// These show the copy engine what ordinary stores have written.
MOE_DEVICE void fence_shared_for_bulk() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
MOE_DEVICE void fence_global_for_bulk() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

MOE_DEVICE void load_matrices(uint32_t (&to)[2][2], uint32_t from) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0][0]), "=r"(to[0][1]), "=r"(to[1][0]), "=r"(to[1][1])
               : "r"(from));
}

// ---- Asynchronous copies from global to shared memory ----

// If `wanted`, writes 16 bytes: those at `from`, or else `zeros`. It takes no cache hint, with
// which ptxas can emit an illegal instruction.
MOE_DEVICE void copy_16_if(bool wanted, uint32_t to, const void* from, bool zeros) {
  asm volatile(
      "{\n.reg .pred wanted, zeros;\nsetp.ne.s32 wanted, %2, 0;\nsetp.ne.s32 zeros, %3, 0;\n"
      "@wanted cp.async.cg.shared.global [%0], [%1], 16, zeros;\n}" ::"r"(to),
      "l"(from), "r"(int{wanted}), "r"(int{zeros})
      : "memory");
}

MOE_DEVICE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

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

// Copies the box of `map` that begins at (column, row).
MOE_DEVICE void copy_box(void* to, const void* map, int column, int row, Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to)),
      "l"(map), "r"(column), "r"(row), "r"(done.address())
      : "memory");
}

MOE_DEVICE void prefetch_line(const void* at) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
}

MOE_DEVICE void prefetch_bulk(const void* from, int bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

// ---- Atomics in shared memory, predicated for the reason given at warp_release ----

// Returns the word as it was.
MOE_DEVICE uint32_t or_shared_if(bool wanted, uint32_t* word, uint32_t bits) {
  uint32_t before = 0;
  asm volatile(
      "{\n.reg .pred wanted;\nsetp.ne.s32 wanted, %3, 0;\n"
      "@wanted atom.shared.or.b32 %0, [%1], %2;\n}"
      : "+r"(before)
      : "r"(shared_address(word)), "r"(bits), "r"(int{wanted}));
  return before;
}

MOE_DEVICE void increment_shared_if(bool wanted, int* counter) {
  asm volatile(
      "{\n.reg .pred wanted;\nsetp.ne.s32 wanted, %1, 0;\n"
      "@wanted red.shared.add.s32 [%0], 1;\n}" ::"r"(shared_address(counter)),
      "r"(int{wanted}));
}

// ---- Words that pass between blocks, each on its own ----

MOE_DEVICE void store_relaxed(void* to, uint4 v) {
  asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(v.x), "r"(v.y),
               "r"(v.z), "r"(v.w)
               : "memory");
}

MOE_DEVICE void store_relaxed(void* to, uint32_t word) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to), "r"(word));
}

MOE_DEVICE void store_relaxed(void* to, uint2 v) {
  asm volatile("st.relaxed.gpu.global.v2.b32 [%0], {%1, %2};" ::"l"(to), "r"(v.x), "r"(v.y));
}

// Gives zeros unless `wanted`.
MOE_DEVICE uint4 load_relaxed_if(bool wanted, const uint4* from) {
  uint4 v{};
  asm volatile(
      "{\n.reg .pred wanted;\nsetp.ne.s32 wanted, %5, 0;\n"
      "@wanted ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];\n}"
      : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
      : "l"(from), "r"(int{wanted}));
  return v;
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

MOE_DEVICE void warp_release(int* counter, int amount) {
  __syncwarp();
  asm volatile(
      "{\n.reg .pred first;\nsetp.eq.s32 first, %1, 0;\n"
      "@first red.release.gpu.global.add.s32 [%0], %2;\n}" ::"l"(counter),
      "r"(lane_id()), "r"(amount)
      : "memory");
}

// Returns the count before.
MOE_DEVICE int warp_add(int* counter, int amount) {
  int before = 0;
  __syncwarp();
  asm volatile(
      "{\n.reg .pred first;\nsetp.eq.s32 first, %2, 0;\n"
      "@first atom.release.gpu.global.add.s32 %0, [%1], %3;\n}"
      : "+r"(before)
      : "l"(counter), "r"(lane_id()), "r"(amount)
      : "memory");
  return uniform(before);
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
  if constexpr (kIsBf16<T>)  // plus -0, as there is no mul.bf16x2 before sm_90
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(product) : "r"(pair), "r"(factor), "r"(0x80008000));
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
