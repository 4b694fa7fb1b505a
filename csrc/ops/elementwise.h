// The small steps between a layer's products, for host and device. Each works on blocks of 16.
#pragma once

#include "formats/nvfp4.h"

namespace moe {

struct AddParams {
  const void *x, *y;
  void* out;
  DType dtype;
  int64_t blocks;

  MOE_INLINE int64_t size() const { return blocks; }

  template <typename T>
  MOE_INLINE void compute(int64_t i) const {
    Block<T> sum = static_cast<const Block<T>*>(x)[i];
    const Block<T> other = static_cast<const Block<T>*>(y)[i];
    for (int j = 0; j < kBlockSize; ++j)
      sum.values[j] = from_float<T>(to_float(sum.values[j]) + to_float(other.values[j]));
    static_cast<Block<T>*>(out)[i] = sum;
  }
};

// W4A4's rounding. The result is code times block scale, which every float type holds exactly.
struct RoundParams {
  const void* x;
  const float* input_scale;  // one. It and its reciprocal are positive and normal
  void* out;
  DType dtype;
  int64_t blocks;

  MOE_INLINE int64_t size() const { return blocks; }

  template <typename T>
  MOE_INLINE void compute(int64_t i) const {
    Block<T> block = static_cast<const Block<T>*>(x)[i];
    float wide[kBlockSize];
    for (int j = 0; j < kBlockSize; ++j) wide[j] = to_float(block.values[j]);
    round_block(wide, 1 / *input_scale);
    for (int j = 0; j < kBlockSize; ++j) block.values[j] = from_float<T>(wide[j]);
    static_cast<Block<T>*>(out)[i] = block;
  }
};

namespace cpu {
MOE_EXPORT void add(const AddParams& p);
MOE_EXPORT void round_activations(const RoundParams& p);
}  // namespace cpu

namespace cuda {
MOE_EXPORT void add(const AddParams& p, Stream stream);
MOE_EXPORT void round_activations(const RoundParams& p, Stream stream);
}  // namespace cuda

}  // namespace moe
