// From packed words to MMA fragments, exactly: a code times its scale has six significant bits.
#pragma once

#include "cuda/ptx.cuh"
#include "format/packed.h"

namespace moe::cuda::gemm {

// Fragments hold the weights divided by this, which is what lets code and scale each fit a 16-bit
// float: 2^-126 and 2^119 times their values in bfloat16, 2^-14 and 2^7 times in float16.
constexpr float kDecodeDivisor = 128;

// The scales of rows g and g + 8 of one m64 half.
template <typename T>
MOE_DEVICE uint32_t decode_scales(uint32_t word, int half) {
  if constexpr (kIsBf16<T>) {
    // As one lop3: the compiler would spend an instruction on each constant.
    uint32_t scales;
    asm("lop3.b32 %0, %1, 0x0FF00FF0, 0x70007000, 0xEA;"
        : "=r"(scales)
        : "r"(half ? packed::rotate_right(word, 8) : word));
    return scales;
  } else {
    return (half ? packed::rotate_right(word, 5) : word << 3) & 0x7F807F80;
  }
}

template <typename T>
MOE_DEVICE void decode(uint32_t codes, uint32_t scales, uint32_t (&fragment)[4]) {
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    uint32_t pair = packed::pair_of(codes, i);
    // Times 9 copies the magnitudes three bits up, to float16's place, and leaves the signs.
    if constexpr (!kIsBf16<T>) pair = pair * 9 & 0x8E008E00;
    fragment[i] = ptx::scale_pair<T>(pair, scales, i % 2);
  }
}

}  // namespace moe::cuda::gemm
