// What paddle_moe_ops.compat needs beyond the operators. It is eager only, and has checked the
// tensors: they are dense, expert first, and of matching shapes.
#pragma once

#include <memory>

#include "binding/checks.h"

namespace moe::binding {

// Follows a tensor's memory without keeping it alive. An address cannot do that, since Paddle
// hands it out again, and nor can a Python object, since every view is a new one.
class Memory {
 public:
  explicit Memory(const Tensor& tensor);

  bool holds(const Tensor& tensor) const;
  bool is_freed() const { return allocation_.expired(); }
  // Whether the tensor that this was made from is all that keeps the memory.
  bool has_one_owner() const { return allocation_.use_count() == 1 && tensor_.use_count() == 1; }

 private:
  std::weak_ptr<void> allocation_, tensor_;
};

// The same memory under another shape and strides. One-byte elements become float8_e4m3fn if that
// is asked for and Paddle has it, and otherwise uint8.
std::vector<Tensor> view(const Tensor& tensor, const Shape& shape, const Shape& strides,
                         bool float8);

// Packs codes [E, N, K / 2] and their swizzled scales, into `tiles` if that is given.
std::vector<Tensor> pack_swizzled(const Tensor& codes, const Tensor& scales,
                                  const OptionalTensor& tiles, const std::string& name);

// Compares all of each matrix that has rows under `masked_m` with `tiles`, and repacks what
// differs.
std::vector<Tensor> refresh_swizzled(const Tensor& codes, const Tensor& scales, const Tensor& tiles,
                                     const Tensor& masked_m);

// A masked GEMM of two NVFP4 operands with swizzled scales, into `out` or a new bfloat16 tensor.
// `tiles` is the pack of the weight, and is first refreshed from it.
std::vector<Tensor> multiply_swizzled(const Tensor& x_codes, const Tensor& x_scales,
                                      const Tensor& codes, const Tensor& scales,
                                      const Tensor& tiles, const Tensor& alpha,
                                      const Tensor& masked_m, const OptionalTensor& out);

}  // namespace moe::binding
