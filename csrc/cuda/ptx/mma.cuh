// mma.sync, and arithmetic on the pairs of 16-bit floats that it takes.
#pragma once

#include "cuda/ptx/warp.cuh"

namespace moe::cuda::ptx {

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

template <typename T>
MOE_DEVICE float2 widen_pair(uint32_t pair) {
  return {to_float(T{static_cast<uint16_t>(pair)}), to_float(T{static_cast<uint16_t>(pair >> 16)})};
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

// Half by half. NaN wins, and the signs mean nothing. It needs sm_86.
template <typename T>
MOE_DEVICE uint32_t larger_magnitudes(uint32_t a, uint32_t b) {
  if constexpr (kIsBf16<T>)
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else
    asm("max.NaN.xorsign.abs.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Four E4M3 numbers. It saturates, keeps NaN, and needs sm_89.
MOE_DEVICE uint32_t round_to_e4m3(float4 v) {
  uint32_t bytes;
  asm("{\n.reg .b16 low, high;\ncvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\nmov.b32 %0, {low, high};\n}"
      : "=r"(bytes)
      : "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w));
  return bytes;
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

// What tf32 keeps of x. It holds either 16-bit type exactly, and 21 bits of a float32 as the sum of
// this and the remainder.
MOE_DEVICE float tf32_head(float x) { return bit_cast<float>(bit_cast<uint32_t>(x) & 0xFFFFE000); }

// Ignores the low 13 bits of each operand.
MOE_DEVICE void mma_m16n8k8_tf32(float (&d)[4], const float (&a)[4], const float (&b)[2]) {
  const auto bits = [](float x) { return bit_cast<uint32_t>(x); };
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(bits(a[0])), "r"(bits(a[1])), "r"(bits(a[2])), "r"(bits(a[3])), "r"(bits(b[0])),
        "r"(bits(b[1])));
}

}  // namespace moe::cuda::ptx
