// wgmma with A in registers, for every width of B from 8 to 160, and with A in shared memory.
#pragma once

#include "cuda/ptx/warp.cuh"

namespace moe::cuda::wgmma {

// Orders register writes before the wgmmas that follow.
MOE_DEVICE void fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
MOE_DEVICE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kInFlight>
MOE_DEVICE void wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kInFlight) : "memory");
}

// The compiler does not know that wait() writes the accumulators. This keeps their uses after it.
MOE_DEVICE void pin(float& accumulator) { asm volatile("" : "+f"(accumulator)::"memory"); }

// What descriptor() takes. Each MMA's 32 bytes along a row add 2.
MOE_DEVICE uint32_t start_of(const void* rows) { return ptx::shared_address(rows) / 16 & 0x3FFF; }

// Describes an operand: rows of 128 bytes along k, with the 128-byte swizzle, 1024 bytes for each 8
// rows.
MOE_DEVICE uint64_t descriptor(uint32_t start) {
  return uint64_t{1} << 62 | uint64_t{1024 / 16} << 32 | start;
}

// mma<T>(d, a, b) adds a * b to d, whose size selects the width. Inline PTX takes no arrays, so
// each width lists its accumulators, then numbers its other operands.
// clang-format off
#define MOE_D1(X) X(1) X(2) X(3)
#define MOE_D2(X) MOE_D1(X) X(4) X(5) X(6) X(7)
#define MOE_D3(X) MOE_D2(X) X(8) X(9) X(10) X(11)
#define MOE_D4(X) MOE_D3(X) X(12) X(13) X(14) X(15)
#define MOE_D5(X) MOE_D4(X) X(16) X(17) X(18) X(19)
#define MOE_D6(X) MOE_D5(X) X(20) X(21) X(22) X(23)
#define MOE_D7(X) MOE_D6(X) X(24) X(25) X(26) X(27)
#define MOE_D8(X) MOE_D7(X) X(28) X(29) X(30) X(31)
#define MOE_D9(X) MOE_D8(X) X(32) X(33) X(34) X(35)
#define MOE_D10(X) MOE_D9(X) X(36) X(37) X(38) X(39)
#define MOE_D11(X) MOE_D10(X) X(40) X(41) X(42) X(43)
#define MOE_D12(X) MOE_D11(X) X(44) X(45) X(46) X(47)
#define MOE_D13(X) MOE_D12(X) X(48) X(49) X(50) X(51)
#define MOE_D14(X) MOE_D13(X) X(52) X(53) X(54) X(55)
#define MOE_D15(X) MOE_D14(X) X(56) X(57) X(58) X(59)
#define MOE_D16(X) MOE_D15(X) X(60) X(61) X(62) X(63)
#define MOE_D17(X) MOE_D16(X) X(64) X(65) X(66) X(67)
#define MOE_D18(X) MOE_D17(X) X(68) X(69) X(70) X(71)
#define MOE_D19(X) MOE_D18(X) X(72) X(73) X(74) X(75)
#define MOE_D20(X) MOE_D19(X) X(76) X(77) X(78) X(79)
#define MOE_NAME(i) ", %" #i
#define MOE_BIND(i) , "+f"(d[i])

// Only 16-bit types take the last operand, which says whether B is transposed.
#define MOE_ASM(k, type, last, n8s, a0, a1, a2, a3, b_, n)                                 \
  asm volatile("wgmma.mma_async.sync.aligned.m64n%" #n k ".f32." type "." type             \
               " {%0" MOE_D##n8s(MOE_NAME) "}, {%" #a0 ", %" #a1 ", %" #a2 ", %" #a3 "},"  \
               " %" #b_ ", 1, 1, 1" last ";"                                               \
               : "+f"(d[0]) MOE_D##n8s(MOE_BIND)                                           \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(8 * n8s))

#define MOE_MMA(n8s, ...)                                                                  \
  template <typename T>                                                                       \
  MOE_DEVICE void mma(float (&d)[4 * n8s], const uint32_t (&a)[4], uint64_t b) {           \
    if constexpr (sizeof(T) == 1) MOE_ASM("k32", "e4m3", "", n8s, __VA_ARGS__);            \
    else if constexpr (kIsBf16<T>) MOE_ASM("k16", "bf16", ", 0", n8s, __VA_ARGS__);        \
    else MOE_ASM("k16", "f16", ", 0", n8s, __VA_ARGS__);                                   \
  }

MOE_MMA(1, 4, 5, 6, 7, 8, 9)
MOE_MMA(2, 8, 9, 10, 11, 12, 13)
MOE_MMA(3, 12, 13, 14, 15, 16, 17)
MOE_MMA(4, 16, 17, 18, 19, 20, 21)
MOE_MMA(5, 20, 21, 22, 23, 24, 25)
MOE_MMA(6, 24, 25, 26, 27, 28, 29)
MOE_MMA(7, 28, 29, 30, 31, 32, 33)
MOE_MMA(8, 32, 33, 34, 35, 36, 37)
MOE_MMA(9, 36, 37, 38, 39, 40, 41)
MOE_MMA(10, 40, 41, 42, 43, 44, 45)
MOE_MMA(11, 44, 45, 46, 47, 48, 49)
MOE_MMA(12, 48, 49, 50, 51, 52, 53)
MOE_MMA(13, 52, 53, 54, 55, 56, 57)
MOE_MMA(14, 56, 57, 58, 59, 60, 61)
MOE_MMA(15, 60, 61, 62, 63, 64, 65)
MOE_MMA(16, 64, 65, 66, 67, 68, 69)
MOE_MMA(17, 68, 69, 70, 71, 72, 73)
MOE_MMA(18, 72, 73, 74, 75, 76, 77)
MOE_MMA(19, 76, 77, 78, 79, 80, 81)
MOE_MMA(20, 80, 81, 82, 83, 84, 85)

#define MOE_ASM_SHARED(type, n8s, a_, b_, n)                                               \
  asm volatile("wgmma.mma_async.sync.aligned.m64n%" #n "k16.f32." type "." type            \
               " {%0" MOE_D##n8s(MOE_NAME) "}, %" #a_ ", %" #b_ ", 1, 1, 1, 0, 0;"         \
               : "+f"(d[0]) MOE_D##n8s(MOE_BIND)                                           \
               : "l"(a), "l"(b), "n"(8 * n8s))

#define MOE_MMA_SHARED(n8s, ...)                                                           \
  template <typename T>                                                                    \
  MOE_DEVICE void mma(float (&d)[4 * n8s], uint64_t a, uint64_t b) {                       \
    if constexpr (kIsBf16<T>) MOE_ASM_SHARED("bf16", n8s, __VA_ARGS__);                    \
    else MOE_ASM_SHARED("f16", n8s, __VA_ARGS__);                                          \
  }

MOE_MMA_SHARED(4, 16, 17, 18)
MOE_MMA_SHARED(8, 32, 33, 34)
MOE_MMA_SHARED(16, 64, 65, 66)
// clang-format on

}  // namespace moe::cuda::wgmma
