// NVFP4 as checkpoints store it: blocks of 16 E2M1 codes along k, the even element in the low
// nibble, under one E4M3 scale, under a float32 global scale.
//
// The order of the float32 operations is ModelOpt's for weights, and that of serving code for
// activations. Any other moves inputs across rounding ties.
#pragma once

#include <cfloat>

#include "common/numbers.h"

namespace moe {

constexpr int kBlockSize = 16;

using BlockCodes = uint64_t;  // element i is nibble i

template <typename T>
struct alignas(16) Block {
  T values[kBlockSize];
};

// One multiplier for each matrix of a stack, or for each of its rows.
struct GlobalScale {
  const float* values;
  int64_t rows;  // in a matrix; 0 if they all share one value

  MOE_INLINE float at(int64_t matrix, int64_t row) const {
    return values[rows ? matrix * rows + row : matrix];
  }
};

// ModelOpt gives an all-zero tensor the scale 0, and then NaN block scales. We give it 1.
MOE_INLINE float global_scale_for(float largest_magnitude) {
  const float scale = largest_magnitude / (e2m1::kMax * e4m3::kMax);
  return scale == 0 ? 1 : scale;
}

template <typename T>
MOE_INLINE float largest_in_block(const T* x) {
  uint32_t largest = 0;
  for (int i = 0; i < kBlockSize; ++i) largest = max(largest, magnitude_bits(to_float(x[i])));
  return bit_cast<float>(largest);
}

// A NaN in the block makes its scale NaN, which packing refuses.
template <typename T>
MOE_INLINE void quantize_block(const T* x, float global, BlockCodes& codes, uint8_t& scale) {
  const float ideal = largest_in_block(x) / (e2m1::kMax * global);
  scale = e4m3::encode(ideal == 0 ? 1 : max(ideal, e4m3::kMin));

  const float step = e4m3::decode(scale) * global;
  BlockCodes all = 0;
  for (int i = 0; i < kBlockSize; ++i)
    all |= BlockCodes{e2m1::encode(to_float(x[i]) / step)} << 4 * i;
  codes = all;
}

template <typename T>
MOE_INLINE void dequantize_block(BlockCodes codes, uint8_t scale, float global, T* x) {
  const float step = e4m3::decode(scale) * global;
  for (int i = 0; i < kBlockSize; ++i)
    x[i] = from_float<T>(e2m1::decode(codes >> 4 * i & 15) * step);
}

// How W4A4 rounds one block of activations. Unlike a weight's, its scale may be 0.
class BlockRounding {
 public:
  // `largest` is the block's largest magnitude, and `inverse_global` is 1 / the input scale. If
  // `largest` is NaN (see magnitude_bits), so are the scale and all the values.
  MOE_INLINE BlockRounding(float largest, float inverse_global)
      : scale_(e4m3::round(inverse_global * (largest / e2m1::kMax))),
        to_code_(scale_ > 0 ? fminf(inverse_global / scale_, FLT_MAX) : 0) {}

  MOE_INLINE uint8_t scale() const { return e4m3::encode(scale_); }
  MOE_INLINE uint32_t code(float x) const { return e2m1::encode(x * to_code_); }

  // Code times block scale, which both 16-bit types hold exactly. The input scale is left to the
  // GEMM's epilogue.
  MOE_INLINE float value(float x) const { return e2m1::round(x * to_code_) * scale_; }

 private:
  float scale_, to_code_;
};

// Replaces a block by its BlockRounding::value()s.
MOE_INLINE void round_block(float* x, float inverse_global) {
  const BlockRounding rounding(largest_in_block(x), inverse_global);
  for (int i = 0; i < kBlockSize; ++i) x[i] = rounding.value(x[i]);
}

}  // namespace moe
