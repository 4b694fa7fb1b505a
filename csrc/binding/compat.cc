#include "binding/compat.h"

#include "binding/operands.h"
#include "paddle/phi/core/tensor_utils.h"

namespace moe::binding {
namespace {

phi::DenseTensor& dense_of(const Tensor& tensor) {
  require(tensor.is_dense_tensor(), "a sparse or distributed tensor cannot be an operand");
  return static_cast<phi::DenseTensor&>(*tensor.impl());
}

const std::shared_ptr<phi::Allocation>& allocation_of(const Tensor& tensor) {
  return phi::DenseTensorUtils::GetHolder(dense_of(tensor));
}

RepackParams describe(Call& call, const Tensor& codes, const Tensor& scales, const Tensor& tiles,
                      const std::string& name) {
  const Shape shape = codes.shape();
  RepackParams p{};
  p.codes[0] = call.input<BlockCodes>(codes, name);
  p.scales[0] = call.input<uint8_t>(scales, "the block scales of " + name);
  p.matrices = shape[0], p.parts = 1, p.rows = shape[1], p.k = 2 * shape[2], p.swizzled = true;
  p.tiles = tiles_of(call, tiles, "the pack", {p.matrices}, p.rows, p.k);
  return p;
}

}  // namespace

Memory::Memory(const Tensor& tensor) : allocation_(allocation_of(tensor)), tensor_(tensor.impl()) {}

bool Memory::holds(const Tensor& tensor) const {
  return !is_freed() && allocation_.lock() == allocation_of(tensor);
}

std::vector<Tensor> view(const Tensor& tensor, const Shape& shape, const Shape& strides,
                         [[maybe_unused]] bool float8) {
  phi::DenseTensorMeta meta = dense_of(tensor).meta();
  meta.dims = common::make_ddim(shape), meta.strides = common::make_ddim(strides);
  if (phi::SizeOf(meta.dtype) == 1) meta.dtype = DataType::UINT8;
#if MOE_PADDLE_MAJOR >= 3
  if (float8) meta.dtype = DataType::FLOAT8_E4M3FN;
#endif
  // Paddle must construct the DenseTensor: see Call::empty.
  const Tensor out = paddle::empty({0}, DataType::UINT8, phi::CPUPlace());
  dense_of(out) = dense_of(tensor);  // shares the memory
  dense_of(out).set_meta(meta);
  return {out};
}

std::vector<Tensor> pack_swizzled(const Tensor& codes, const Tensor& scales,
                                  const OptionalTensor& tiles, const std::string& name) {
  Call call(codes, name);
  const Shape shape = codes.shape();
  const int64_t n = shape[1], k = 2 * shape[2];
  require(shape[0] > 0, name, " must hold an expert, but has shape ", shape);
  require_width(n, "the number of rows of " + name);
  require_width(k, "twice the number of columns of " + name);
  const Tensor to = tiles ? *tiles : call.empty(packed_shape({shape[0]}, n, k), DataType::UINT8);
  pack_or_refuse(call, describe(call, codes, scales, to, name), {name},
                 {shape[0], n, k / kBlockSize});
  return {to};
}

std::vector<Tensor> refresh_swizzled(const Tensor& codes, const Tensor& scales, const Tensor& tiles,
                                     const Tensor& masked_m) {
  Call call(codes, "the weight");
  const RepackParams weight = describe(call, codes, scales, tiles, "the weight");
  // A capacity of 1 is enough to tell the idle groups from the others.
  const Groups groups = groups_of(call, Groups::kMasked, masked_m, weight.matrices, 1);
  call.run([&] { cpu::refresh_all(weight, groups); },
           [&](auto stream) { cuda::refresh_all(weight, groups, stream); });
  return {};
}

std::vector<Tensor> multiply_swizzled(const Tensor& x_codes, const Tensor& x_scales,
                                      const Tensor& codes, const Tensor& scales,
                                      const Tensor& tiles, const Tensor& alpha,
                                      const Tensor& masked_m, const OptionalTensor& out) {
  Call call(codes, "the weight");
  const RepackParams weight = describe(call, codes, scales, tiles, "the weight");
  const int64_t capacity = x_codes.shape()[1];
  GemmParams p{};
  p.groups = groups_of(call, Groups::kMasked, masked_m, weight.matrices, capacity);
  require_rows(p.groups);
  p.weights =
      Weights::nvfp4(weight.tiles, weight.rows, weight.k, {call.input<float>(alpha, "alpha"), 0});
  Tensor result =
      out ? *out : call.empty({weight.matrices, capacity, weight.rows}, DataType::BFLOAT16);
  p.dtype = call.activation_type(result, "out"), p.out = data_of(result);
  require(call.input(result, "out") == p.out, "out must be aligned to 16 bytes");
  if (capacity == 0) return {result};

  DequantizeRowsParams x{};
  x.codes = call.input<BlockCodes>(x_codes, "the activations");
  x.scales = call.input<uint8_t>(x_scales, "the activations' block scales");
  x.layout = {capacity, weight.k / kBlockSize, true};
  call.run([&] { cpu::refresh(weight, p.groups); },
           [&](auto stream) { cuda::refresh(weight, p.groups, stream); });
  dequantize_and_multiply(call, x, p);
  return {result};
}

}  // namespace moe::binding
