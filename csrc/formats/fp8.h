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
  static MOE_INLINE Fp8Rounding of_token(uint32_t largest) {
    const float bounded = bit_cast<float>(max(largest, uint32_t{kLeast}));
    return {bounded / e4m3::kMax, e4m3::kMax / bounded};
  }

  // The scale is a power of two, so sums can move from one scale to the next with no error.
  static MOE_INLINE Fp8Rounding of_channels(uint32_t largest) {
    constexpr uint32_t kInfinity = 0x7F800000, kOne = 0x3F800000;
    if (largest >= kInfinity) return {NAN, NAN};
    const uint32_t scale = (max(largest, uint32_t{kLeast}) - kLeast + 0xFFFFFF) & kInfinity;
    return {bit_cast<float>(scale), bit_cast<float>(2 * kOne - scale)};
  }

  MOE_INLINE float scale() const { return scale_; }
  MOE_INLINE float inverse() const { return inverse_; }

  // The E4M3 number nearest to x over the scale, times the scale.
  MOE_INLINE float value(float x) const {
    return copysignf(e4m3::round(fabsf(x) * inverse_), x) * scale_;
  }

 private:
  // The bits of 448 * 2^-126. This floor keeps a scale and its inverse normal, also for zeros.
  static constexpr uint32_t kLeast = 0x04E00000;

  MOE_INLINE Fp8Rounding(float scale, float inverse) : scale_(scale), inverse_(inverse) {}

  float scale_, inverse_;
};

}  // namespace moe
