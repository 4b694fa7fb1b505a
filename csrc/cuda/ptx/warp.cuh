// Warps, and the few instructions that every kernel uses.
#pragma once

#include "common/numbers.h"

#define MOE_DEVICE __device__ __forceinline__
// For a lambda too large for the compiler to inline by itself.
#define MOE_LAMBDA __attribute__((always_inline))

namespace moe::cuda {

constexpr int kWarpSize = 32;
constexpr int kWarpGroupSize = 128;
constexpr uint32_t kAllLanes = 0xFFFFFFFF;

template <typename T>
constexpr bool kIsBf16 = std::is_same_v<T, bf16>;

MOE_DEVICE int lane_id() { return threadIdx.x % kWarpSize; }

// Tells the compiler that all lanes hold the same value, so that it may use uniform registers.
MOE_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// Hides where a value comes from, so that ptxas neither works it out again nor hoists its uses.
MOE_DEVICE uint32_t opaque(uint32_t value) { return __shfl_xor_sync(kAllLanes, value, 0); }

MOE_DEVICE float warp_sum(float x) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
    x += __shfl_xor_sync(kAllLanes, x, distance);
  return x;
}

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

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls body(Constant<n>()) for the warp-uniform n in [kLow, kHigh], by bisection. In this order
// ptxas lays out the code of the low ones first.
template <int kLow, int kHigh, typename Body>
MOE_DEVICE void with_constant(int n, Body body) {
  constexpr int kMiddle = (kLow + kHigh) / 2;
  if constexpr (kLow == kHigh)
    body(Constant<kLow>());
  else if (n > kMiddle)
    with_constant<kMiddle + 1, kHigh>(n, body);
  else
    with_constant<kLow, kMiddle>(n, body);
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

// base + row * pitch, as one instruction. The compiler would keep each product in two registers,
// and ptxas makes three instructions of a mad.wide.
template <typename Byte>
MOE_DEVICE Byte* row_at(Byte* base, uint32_t row, uint32_t pitch) {
  Byte* address;
  asm("{\n.reg .u32 low, high;\nmov.b64 {low, high}, %3;\nmad.lo.cc.u32 low, %1, %2, low;\n"
      "madc.hi.u32 high, %1, %2, high;\nmov.b64 %0, {low, high};\n}"
      : "=l"(address)
      : "r"(row), "r"(pitch), "l"(base));
  return address;
}

// x & kMask | bits, as one instruction. The compiler would spend one on each constant.
template <uint32_t kMask>
MOE_DEVICE uint32_t and_or(uint32_t x, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(x) : "n"(kMask), "r"(bits));
  return x;
}

// PRMT. Unlike __byte_perm, it does not mask its selectors.
MOE_DEVICE uint32_t permute(uint32_t low, uint32_t high, uint32_t selectors) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selectors));
  return low;
}

// True in one lane. Unlike a test of the lane id, it lets ptxas issue uniform instructions
// directly.
MOE_DEVICE bool elect_one() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xFFFFFFFF;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected;
}

// Moves registers between the warp groups of a block.
template <int kRegisters>
MOE_DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
MOE_DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace ptx
}  // namespace moe::cuda
