// How W4A8 rounds activations to E4M3.
#pragma once

#include "common/numbers.h"

namespace moe {

// The second GEMM's input has a scale for this many channels. A whole row's largest magnitude is
// not known in the first GEMM's epilogue.
constexpr int kFp8Channels = 128;

// For values that share a scale. The factories take their largest magnitude_bits. If that is NaN or
// infinity, all the values become NaN.
class Fp8Rounding {
 public:
  // The largest value is exact. Otherwise an outlier or a common offset would be rounded by up to
  // 6%, which the product of gate and up doubles.
  static MOE_INLINE Fp8Rounding of_token(uint32_t largest) { return Fp8Rounding(largest); }

  // The scale is a power of two, so sums can move from one scale to the next with no error.
  static MOE_INLINE Fp8Rounding of_channels(uint32_t largest) {
    constexpr uint32_t kExponent = 0x7F800000, kMantissaOf448 = 0x600000;
    const uint32_t binade = (min(largest, kExponent) + (0x7FFFFF - kMantissaOf448)) & kExponent;
    return Fp8Rounding(binade | kMantissaOf448);
  }

  // The E4M3 number nearest to x over the scale, times the scale.
  MOE_INLINE float value(float x) const {
    return copysignf(e4m3::round(fabsf(x) * inverse_), x) * scale_;
  }

 private:
  // The floor keeps the scale and its inverse normal, also for a row of zeros.
  explicit MOE_INLINE Fp8Rounding(uint32_t largest_bits) {
    const float largest = max(bit_cast<float>(largest_bits), e4m3::kMax * 0x1p-126f);
    scale_ = largest / e4m3::kMax, inverse_ = e4m3::kMax / largest;
  }

  float scale_, inverse_;
};

}  // namespace moe
