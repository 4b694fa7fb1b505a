// NVFP4 blocks whose scale is chosen for the least squared error.
//
// ModelOpt's scale takes a block's largest magnitude to 6. A smaller one clips that element for the
// sake of the rest, and a larger one takes it near 4, below which the codes lie closer together.
#pragma once

#include "common/arithmetic.h"
#include "formats/nvfp4.h"

namespace moe {

// The scale bytes that are tried on each side of ModelOpt's. Going further gains under 0.01%.
constexpr int kScalesBelow = 2, kScalesAbove = 6;

// What a block loses between quantizing and dequantize_block. Host and device get the same bits:
// the product cannot be contracted, and a float's square is exact in double, FMA or not. There it
// also neither overflows nor vanishes.
MOE_INLINE double squared_error(const float* magnitudes, float step) {
  float rounded[kBlockSize];
  // GCC vectorizes this only as a loop, and with a minimum of integers.
#ifndef __CUDACC__
#pragma GCC unroll 4
#endif
  for (int i = 0; i < kBlockSize; ++i) {
    const uint32_t clipped = min(magnitude_bits(magnitudes[i] / step), magnitude_bits(e2m1::kMax));
    rounded[i] = Minifloat<1, 1>::round(bit_cast<float>(clipped));
  }
  double sum = 0;
  for (int i = 0; i < kBlockSize; ++i) {
    const double error = magnitudes[i] - arithmetic::product(rounded[i], step);
    sum += error * error;
  }
  return sum;
}

// A tie goes to ModelOpt's scale, and then to the smaller one. No error is less than NaN, so a
// block that holds one keeps its NaN scale.
template <typename T>
MOE_INLINE void search_block(const T* x, float global, BlockCodes& codes, uint8_t& scale) {
  float magnitudes[kBlockSize];
  for (int i = 0; i < kBlockSize; ++i) magnitudes[i] = fabsf(to_float(x[i]));

  uint8_t nearest;
  BlockCodes all;
  quantize_block(x, global, all, nearest);  // for its scale alone
  const int first = max(nearest - kScalesBelow, 1);
  const int last = min(nearest + kScalesAbove, e4m3::kNaN - 1);
  int best = nearest;
  double least = squared_error(magnitudes, e4m3::decode(nearest) * global);
  for (int candidate = first; candidate <= last; ++candidate) {
    if (candidate == nearest) continue;
    const double error = squared_error(magnitudes, e4m3::decode(candidate) * global);
    if (error < least) best = candidate, least = error;
  }

  const float step = e4m3::decode(best) * global;
  all = 0;
  for (int i = 0; i < kBlockSize; ++i)
    all |= BlockCodes{e2m1::encode(to_float(x[i]) / step)} << 4 * i;
  codes = all, scale = best;
}

}  // namespace moe
