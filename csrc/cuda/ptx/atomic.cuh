// Atomics, and the loads and stores with which blocks signal each other.
#pragma once

#include "cuda/ptx/warp.cuh"

namespace moe::cuda::ptx {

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

// Adds eight bfloat16 numbers to those in global memory, and waits for nothing. It needs sm_90.
MOE_DEVICE void add_bf16(uint4* to, uint4 v) {
  asm volatile("red.global.add.noftz.v4.bf16x2 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(v.x),
               "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

// ---- Words that pass between blocks with no flag: the reader polls the data itself ----

// Marks a word that is still to be written. As a float, or as two 16-bit floats, it is a NaN that
// no conversion gives.
constexpr uint32_t kSentinel = 0xFFFFFFFF;
MOE_DEVICE uint4 sentinels() { return {kSentinel, kSentinel, kSentinel, kSentinel}; }

// Across the warp.
template <int kCount>
MOE_DEVICE bool any_sentinel(const uint4 (&vectors)[kCount]) {
  uint32_t highest = 0;
#pragma unroll
  for (const uint4 v : vectors) highest = max(highest, max(max(v.x, v.y), max(v.z, v.w)));
  return __any_sync(kAllLanes, highest == kSentinel);
}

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

MOE_DEVICE uint32_t load_relaxed(const uint32_t* from) {
  uint32_t word;
  asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(word) : "l"(from));
  return word;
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

// These count once for the calling warp. They are predicated rather than branched: after a branch
// around an atomic, ptxas stops trusting that the warp is converged, and takes the main loop's
// addresses out of the uniform registers.

// Publishes what all the lanes have written.
MOE_DEVICE void warp_release(int* counter, int amount) {
  __syncwarp();
  asm volatile(
      "{\n.reg .pred first;\nsetp.eq.s32 first, %1, 0;\n"
      "@first red.release.gpu.global.add.s32 [%0], %2;\n}" ::"l"(counter),
      "r"(lane_id()), "r"(amount)
      : "memory");
}

// Orders nothing, and returns the count before. With no amount it does nothing, and returns 0.
MOE_DEVICE int warp_add(int* counter, int amount) {
  int before = 0;
  asm volatile(
      "{\n.reg .pred first;\nsetp.ne.s32 first, %2, 0;\n"
      "@first atom.relaxed.gpu.global.add.s32 %0, [%1], %3;\n}"
      : "+r"(before)
      : "l"(counter), "r"(int{lane_id() == 0 && amount}), "r"(amount)
      : "memory");
  return uniform(before);
}

// A release and an acquire, for all the lanes. Returns the count before.
MOE_DEVICE int warp_add_ordered(int* counter, int amount) {
  int before = 0;
  __syncwarp();
  asm volatile(
      "{\n.reg .pred first;\nsetp.eq.s32 first, %2, 0;\n"
      "@first atom.acq_rel.gpu.global.add.s32 %0, [%1], %3;\n}"
      : "+r"(before)
      : "l"(counter), "r"(lane_id()), "r"(amount)
      : "memory");
  __syncwarp();
  return uniform(before);
}

}  // namespace moe::cuda::ptx
