#include "ops/quantize.h"
#include "binding/call.h"

namespace moe::binding {
namespace {

Shape matrix_shape(const Tensor& x) {
  const Shape shape = shape_of(x, "x", 2, "[..., N, K]");
  require_width(shape.back(), "K, the last size of x,");
  return shape;
}

std::vector<Tensor> global_scale(const Tensor& x, float given) {
  Call call(x, "x");
  const Shape shape = matrix_shape(x);
  Tensor scales = call.empty(ending_in(shape, 2), DataType::FLOAT32);
  const GlobalScaleParams p{call.input(x, "x"),
                            float_type(x, "x"),
                            scales.numel(),
                            shape.end()[-2] * shape.back(),
                            given,
                            data_of<float>(scales)};
  if (p.matrices > 0)
    call.run(p, cpu::global_scale, [&](auto stream) {
      cuda::global_scale(p, call.workspace(cuda::global_scale_workspace_bytes(p)), stream);
    });
  return {scales};
}

std::vector<Shape> global_scale_shapes(const Shape& x) { return {ending_in(x, 2)}; }
std::vector<DataType> global_scale_dtypes(const DataType&) { return {DataType::FLOAT32}; }

QuantizeParams describe(Call& call, Tensor x, Tensor codes, Tensor scales, const Tensor& global) {
  const Shape shape = x.shape();
  return {call.input(x, "x"),
          float_type(x, "x"),
          call.input<BlockCodes>(codes, "codes"),
          call.input<uint8_t>(scales, "scales"),
          call.global_scale(global, "global_scale", ending_in(shape, 1)),
          count_of(ending_in(shape, 2)),
          shape.end()[-2],
          shape.back()};
}

std::vector<Shape> quantize_shapes(const Shape& x, const Shape&) {
  return {ending_in(x, 1, {scaled(x.back(), 1, 2)}),
          ending_in(x, 1, {scaled(x.back(), 1, kBlockSize)})};
}

std::vector<DataType> quantize_dtypes(const DataType&, const DataType&) {
  return {DataType::UINT8, DataType::UINT8};
}

std::vector<Tensor> quantize(const Tensor& x, const Tensor& global, bool search) {
  Call call(x, "x");
  const std::vector<Shape> shapes = quantize_shapes(matrix_shape(x), {});
  const Tensor codes = call.empty(shapes[0], DataType::UINT8);
  const Tensor scales = call.empty(shapes[1], DataType::UINT8);
  const QuantizeParams p = describe(call, x, codes, scales, global);
  if (p.blocks() > 0)
    call.run(p, search ? cpu::quantize_search : cpu::quantize, [&](auto stream) {
      search ? cuda::quantize_search(p, stream) : cuda::quantize(p, stream);
    });
  return {codes, scales};
}

std::vector<Tensor> quantize_nearest(const Tensor& x, const Tensor& global) {
  return quantize(x, global, false);
}

std::vector<Tensor> quantize_search(const Tensor& x, const Tensor& global) {
  return quantize(x, global, true);
}

std::vector<Shape> dequantize_shapes(const Shape& codes, const Shape&, const Shape&) {
  return {ending_in(codes, 1, {scaled(codes.back(), 2, 1)})};
}

std::vector<DataType> dequantize_dtypes(const DataType&, const DataType&, const DataType&,
                                        const std::string& dtype) {
  return {float_type_named(dtype)};
}

std::vector<Tensor> dequantize(const Tensor& codes, const Tensor& scales, const Tensor& global,
                               const std::string& dtype) {
  Call call(codes.numel() > 0 ? codes : global, "codes");
  const Tensor x = call.empty(nvfp4_shape(codes, scales, ""), float_type_named(dtype));
  const QuantizeParams p = describe(call, x, codes, scales, global);
  if (p.blocks() > 0)
    call.run(p, cpu::dequantize, [&](auto stream) { cuda::dequantize(p, stream); });
  return {x};
}

// A copy that uses none of Paddle's kernels. Of float8, it gives the bytes.
std::vector<DataType> copy_dtypes(const DataType& dtype) {
  return {phi::SizeOf(dtype) == 1 ? DataType::UINT8 : dtype};
}

std::vector<Shape> copy_shapes(const Shape& x) { return {x}; }

std::vector<Tensor> copy(const Tensor& x) {
  Call call(x, "x");
  Tensor out = call.empty(x.shape(), copy_dtypes(x.dtype())[0]);
  call.copy(data_of(out), call.input(x, "x"), x.numel() * phi::SizeOf(x.dtype()));
  return {out};
}

}  // namespace
}  // namespace moe::binding

PD_BUILD_OP(moe_ops_global_scale)
    .Inputs({"x"})
    .Attrs({"given: float"})
    .Outputs({"global_scale"})
    .SetKernelFn(PD_KERNEL(moe::binding::global_scale))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::global_scale_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::global_scale_dtypes));

PD_BUILD_OP(moe_ops_quantize)
    .Inputs({"x", "global_scale"})
    .Outputs({"codes", "scales"})
    .SetKernelFn(PD_KERNEL(moe::binding::quantize_nearest))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::quantize_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::quantize_dtypes));

PD_BUILD_OP(moe_ops_quantize_search)
    .Inputs({"x", "global_scale"})
    .Outputs({"codes", "scales"})
    .SetKernelFn(PD_KERNEL(moe::binding::quantize_search))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::quantize_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::quantize_dtypes));

PD_BUILD_OP(moe_ops_dequantize)
    .Inputs({"codes", "scales", "global_scale"})
    .Attrs({"dtype: std::string"})
    .Outputs({"x"})
    .SetKernelFn(PD_KERNEL(moe::binding::dequantize))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::dequantize_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::dequantize_dtypes));

PD_BUILD_OP(moe_ops_copy)
    .Inputs({"x"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(moe::binding::copy))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::copy_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::copy_dtypes));
