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

// The A fragments of two k16 steps, for both halves of a panel.
struct Batch {
  uint32_t fragments[2][2][4];  // [step][half]

  template <typename T>
  MOE_DEVICE void decode(uint4 codes, uint2 scales) {
    gemm::decode<T>(codes.x, decode_scales<T>(scales.x, 0), fragments[0][0]);
    gemm::decode<T>(codes.y, decode_scales<T>(scales.x, 1), fragments[0][1]);
    gemm::decode<T>(codes.z, decode_scales<T>(scales.y, 0), fragments[1][0]);
    gemm::decode<T>(codes.w, decode_scales<T>(scales.y, 1), fragments[1][1]);
  }
};

// Reads a consumer thread's words of a unit.
class UnitReader {
 public:
  // The shuffles keep ptxas from working the offsets out again in every stage.
  MOE_DEVICE UnitReader()
      : codes_(__shfl_xor_sync(kAllLanes, threadIdx.x % kWarpGroupSize * 16, 0)),
        scales_(__shfl_xor_sync(kAllLanes, threadIdx.x % kWarpGroupSize / 4 * 16, 0)) {}

  MOE_DEVICE uint4 codes(const packed::Unit& unit, int batch) const {
    return at<uint4>(unit.codes[batch], codes_);
  }
  MOE_DEVICE uint4 scales(const packed::Unit& unit) const {
    return at<uint4>(unit.scales, scales_);
  }
  MOE_DEVICE uint2 scales(const packed::Unit& unit, int batch) const {
    return at<uint2>(&unit.scales[0][2 * batch], scales_);
  }

 private:
  template <typename Vector>
  static MOE_DEVICE Vector at(const void* base, int offset) {
    return *reinterpret_cast<const Vector*>(static_cast<const char*>(base) + offset);
  }

  int codes_, scales_;
};

}  // namespace moe::cuda::gemm
