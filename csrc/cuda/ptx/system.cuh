// Loads and stores of system scope, which other GPUs and the host take part in, and the time.
#pragma once

#include "cuda/ptx/warp.cuh"

namespace moe::cuda::ptx {

MOE_DEVICE uint64_t load_acquire_system(const uint64_t* from) {
  uint64_t word;
  asm volatile("ld.acquire.sys.global.b64 %0, [%1];" : "=l"(word) : "l"(from) : "memory");
  return word;
}

// Publishes what the whole warp has written, and what it has acquired from others. It is predicated
// for the reason given at warp_release.
MOE_DEVICE void warp_release_system_if(bool wanted, uint64_t* to, uint64_t word) {
  __syncwarp();
  asm volatile(
      "{\n.reg .pred wanted;\nsetp.ne.s32 wanted, %2, 0;\n"
      "@wanted st.release.sys.global.b64 [%0], %1;\n}" ::"l"(to),
      "l"(word), "r"(int{wanted})
      : "memory");
}

MOE_DEVICE uint32_t load_relaxed_system(const uint32_t* from) {
  uint32_t word;
  asm volatile("ld.relaxed.sys.global.b32 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
  return word;
}

MOE_DEVICE void store_relaxed_system(uint32_t* to, uint32_t word) {
  asm volatile("st.relaxed.sys.global.b32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}

// Unlike clock(), it runs on while the GPU serves another process.
MOE_DEVICE uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

}  // namespace moe::cuda::ptx
