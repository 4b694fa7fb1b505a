// Arithmetic that gives the same bits on host and device: each operation rounds once, to nearest,
// in the type of its operands, and no compiler may contract two of them into an FMA.
//
// The host computes 16-bit results in float32 and rounds again. That changes nothing, as float32
// has at least 2p + 2 bits for a format of p.
#pragma once

#include <type_traits>

#include "common/numbers.h"

namespace moe::arithmetic {

#ifdef __CUDA_ARCH__

// sm_80 has no other bfloat16 arithmetic. A product adds -0, which keeps the sign of a zero.
MOE_INLINE bf16 fma(bf16 a, bf16 b, bf16 c) {
  asm("fma.rn.bf16 %0, %1, %2, %0;" : "+h"(c.bits) : "h"(a.bits), "h"(b.bits));
  return c;
}
MOE_INLINE bf16 product(bf16 a, bf16 b) { return fma(a, b, bf16{0x8000}); }
MOE_INLINE bf16 sum(bf16 a, bf16 b) { return fma(a, bf16{0x3F80}, b); }

MOE_INLINE f16 product(f16 a, f16 b) {
  asm("mul.rn.f16 %0, %0, %1;" : "+h"(a.bits) : "h"(b.bits));
  return a;
}
MOE_INLINE f16 sum(f16 a, f16 b) {
  asm("add.rn.f16 %0, %0, %1;" : "+h"(a.bits) : "h"(b.bits));
  return a;
}

MOE_INLINE float product(float a, float b) { return __fmul_rn(a, b); }
MOE_INLINE float sum(float a, float b) { return __fadd_rn(a, b); }

template <typename T>
MOE_INLINE T rounded(float x) {
  if constexpr (std::is_same_v<T, float>) {
    return x;
  } else {
    T narrow;
    if constexpr (std::is_same_v<T, bf16>)
      asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
    else
      asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow.bits) : "f"(x));
    return narrow;
  }
}

#else

template <typename T>
MOE_INLINE T rounded(float x) {
  return from_float<T>(x);
}

template <typename T>
MOE_INLINE T product(T a, T b) {
  const volatile float uncontracted = to_float(a) * to_float(b);
  return rounded<T>(uncontracted);
}

template <typename T>
MOE_INLINE T sum(T a, T b) {
  return rounded<T>(to_float(a) + to_float(b));
}

#endif

MOE_INLINE float negated(float x) { return -x; }

template <typename T>
MOE_INLINE T negated(T x) {
  return {static_cast<uint16_t>(x.bits ^ 0x8000)};
}

template <typename To, typename From>
MOE_INLINE To convert(From x) {
  if constexpr (std::is_same_v<To, From>)
    return x;
  else
    return rounded<To>(to_float(x));
}

}  // namespace moe::arithmetic
