// NVFP4 as checkpoints store it: blocks of 16 E2M1 codes along k, the even element in the low
// nibble, under one E4M3 scale, under a float32 global scale.
//
// The order of the float32 operations is ModelOpt's. Any other moves inputs across rounding ties.
#pragma once

#include "format/numbers.h"

namespace moe {

constexpr int kBlockSize = 16;

using BlockCodes = uint64_t;  // element i is nibble i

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

// A NaN in the block makes its scale NaN, which packing refuses.
template <typename T>
MOE_INLINE void quantize_block(const T* x, float global, BlockCodes& codes, uint8_t& scale) {
  uint32_t largest = 0;
  for (int i = 0; i < kBlockSize; ++i) largest = greater(largest, magnitude_bits(to_float(x[i])));
  const float ideal = bit_cast<float>(largest) / (e2m1::kMax * global);
  scale = e4m3::encode(ideal == 0 ? 1 : greater(ideal, e4m3::kMin));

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

}  // namespace moe
