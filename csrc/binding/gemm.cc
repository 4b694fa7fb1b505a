// The dense, the contiguous and the masked GEMM of NVFP4 weights, and the dense one of floats.
#include "binding/operands.h"
#include "binding/ops.h"

namespace moe::binding {
namespace {

std::vector<Shape> gemm_shapes(const std::vector<Shape>& inputs,
                               const std::vector<std::vector<Shape>>&,
                               const Attributes& attributes) {
  const auto n = paddle::any_cast<int64_t>(attributes.front());
  return {ending_in(inputs[0], 1, {n})};
}

std::vector<DataType> gemm_dtypes(const std::vector<DataType>& inputs,
                                  const std::vector<std::vector<DataType>>&,
                                  const Attributes& attributes) {
  constexpr int kDtype = 4;  // its place among the attributes
  const auto dtype = paddle::any_cast<std::string>(attributes.at(kDtype));
  return {dtype.empty() ? inputs[0] : float_type_named(dtype)};
}

std::vector<Shape> linear_shapes(const Shape& x, const Shape& weight) {
  return {ending_in(x, 1, {weight[0]})};
}

std::vector<DataType> linear_dtypes(const DataType& x, const DataType&) { return {x}; }

// `matrices` is the weight's shape, less its last two axes.
Groups groups_in(Call& call, const Shape& x, const Shape& matrices, const OptionalTensor& counts,
                 const std::string& grouping) {
  if (grouping == "dense") {
    require(matrices.empty(), "weight must be one matrix [N, K], but is a stack of ", matrices);
    require(!x.empty(), "x must have shape [..., K], but has ", x);
    return dense_group(count_of(ending_in(x, 1)));
  }
  require(matrices.size() == 1, "weight must be a stack [E, N, K], but is one matrix");
  require(counts.is_initialized(), grouping, " groups need their sizes");
  if (grouping == "contiguous") {
    require(x.size() == 2, "x must have shape [R, K], but has ", x);
    return groups_of(call, Groups::kContiguous, *counts, matrices[0], x[0]);
  }
  require(x.size() == 3 && x[0] == matrices[0],
          "x must have shape [E, M, K] with E = ", matrices[0], ", but has ", x);
  return groups_of(call, Groups::kMasked, *counts, matrices[0], x[1]);
}

void multiply(Call& call, const GemmParams& p) {
  call.run(p, cpu::gemm, [&](auto stream) {
    cuda::gemm(p, call.workspace(cuda::gemm_workspace_bytes(p)), stream);
  });
}

}  // namespace

void dequantize_and_multiply(Call& call, DequantizeRowsParams x, GemmParams p) {
  const int64_t rows = p.groups.total_rows();
  x.dtype = p.dtype;
  x.groups = p.groups.layout == Groups::kMasked ? p.groups : dense_group(rows);
  p.x = x.x = call.workspace(rows * p.weights.k * size_of(p.dtype));
  if (x.global.values)
    p.x_scale = x.row_scales = static_cast<float*>(call.workspace(rows * sizeof(float)));
  call.run(x, cpu::dequantize_rows, [&](auto stream) { cuda::dequantize_rows(x, stream); });
  multiply(call, p);
}

std::vector<Tensor> gemm(const OptionalTensor& out, const Tensor& x, const OptionalTensor& x_scales,
                         const OptionalTensor& x_global, const OptionalTensor& counts,
                         const OptionalTensor& bias, const Tensor& weight, const Tensor& scale,
                         int64_t n, int64_t k, int64_t layout, const std::string& grouping,
                         const std::string& dtype, bool w4a8, bool batch_invariant) {
  require_layout(layout);
  require_width(n, "N");
  require_width(k, "K");
  Call call(weight, "weight", out.get_ptr());
  // The registry turns an optional tensor with no elements into none, so those of x cannot tell.
  const bool is_nvfp4 = !dtype.empty();
  Shape shape = x.shape();
  if (is_nvfp4 && x.numel() == 0 && !shape.empty()) {
    shape.back() *= 2;
  } else if (is_nvfp4) {
    require(x_scales && x_global, "x in NVFP4 needs its scales and its global scale");
    shape = nvfp4_shape(x, *x_scales, "x.");
  }
  const Shape matrices = ending_in(weight.shape(), 3), columns = ending_in(matrices, 0, {n});

  GemmParams p{};
  p.batch_invariant = batch_invariant;
  p.groups = groups_in(call, shape, matrices, counts, grouping);
  require_rows(p.groups);
  require(shape.back() == k, "x must have shape ", ending_in(shape, 1, {k}), ", but has ", shape);
  const packed::Tile* const tiles = tiles_of(call, weight, "weight", matrices, n, k);
  p.weights = Weights::nvfp4(tiles, n, k, call.global_scale(scale, "weight scale", columns));
  p.weights.w4a8 = w4a8;
  if (bias) {
    require_shape(*bias, "bias", columns);
    p.bias_dtype = float_type(*bias, "bias"), p.bias = call.input(*bias, "bias");
  }
  if (!is_nvfp4) p.dtype = call.activation_type(x, "x");
  Tensor result =
      call.output(ending_in(shape, 1, {n}), is_nvfp4 ? float_type_named(dtype) : x.dtype());
  p.out = data_of(result);
  if (is_nvfp4) p.dtype = call.activation_type(result, "dtype");
  if (p.groups.total_rows() == 0) return {result};

  if (is_nvfp4) {
    DequantizeRowsParams rows{};
    rows.codes = call.input<BlockCodes>(x, "x.codes");
    rows.scales = call.input<uint8_t>(*x_scales, "x.scales");
    rows.layout = {shape.end()[-2], p.weights.k / kBlockSize, false};
    rows.global = call.global_scale(*x_global, "x.global_scale", ending_in(shape, 1));
    dequantize_and_multiply(call, rows, p);
  } else {
    p.x = call.input(x, "x");
    multiply(call, p);
  }
  return {result};
}

std::vector<Tensor> float_linear(const Tensor& x, const Tensor& weight, bool batch_invariant) {
  Call call(weight, "weight");
  const Shape size = weight.shape(), shape = shape_of(x, "x", 1, "[..., K]");
  require(size.size() == 2, "weight must have shape [N, K], but has ", size);
  require_width(size[0], "N");
  require_width(size[1], "K");
  require_shape(x, "x", ending_in(shape, 1, {size[1]}));

  GemmParams p{};
  p.batch_invariant = batch_invariant;
  p.groups = dense_group(x.numel() / size[1]);
  require_rows(p.groups);
  p.dtype = call.activation_type(x, "x");
  const DType weight_dtype = float_type(weight, "weight");
  p.x = call.input(x, "x");
  p.weights = Weights::floats(call.input(weight, "weight"), weight_dtype, size[0], size[1]);
  Tensor out = call.empty(linear_shapes(shape, size)[0], x.dtype());
  p.out = data_of(out);
  if (p.groups.capacity > 0) multiply(call, p);
  return {out};
}

static std::vector<Tensor> gemm_v1(const Tensor& x, const OptionalTensor& x_scales,
                                   const OptionalTensor& x_global, const OptionalTensor& counts,
                                   const OptionalTensor& bias, const Tensor& weight,
                                   const Tensor& scale, int64_t n, int64_t k, int64_t layout,
                                   const std::string& grouping, const std::string& dtype) {
  return gemm(paddle::none, x, x_scales, x_global, counts, bias, weight, scale, n, k, layout,
              grouping, dtype, false, false);
}

static std::vector<Tensor> float_linear_v1(const Tensor& x, const Tensor& weight) {
  return float_linear(x, weight, false);
}

}  // namespace moe::binding

#define MOE_GEMM_INPUTS                                                  \
  "x", paddle::Optional("x_scales"), paddle::Optional("x_global_scale"), \
      paddle::Optional("counts"), paddle::Optional("bias"), "weight", "weight_scale"
#define MOE_GEMM_ATTRIBUTES \
  "n: int64_t", "k: int64_t", "layout: int64_t", "grouping: std::string", "dtype: std::string"

PD_BUILD_OP(moe_ops_gemm_v2)
    .Inputs({MOE_GEMM_INPUTS})
    .Attrs({MOE_GEMM_ATTRIBUTES, "w4a8: bool", "batch_invariant: bool"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(moe::binding::Allocating<moe::binding::gemm>::run))
    .SetInferShapeFn(moe::binding::gemm_shapes)
    .SetInferDtypeFn(moe::binding::gemm_dtypes);

PD_BUILD_OP(moe_ops_float_linear_v2)
    .Inputs({"x", "weight"})
    .Attrs({"batch_invariant: bool"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(moe::binding::float_linear))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::linear_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::linear_dtypes));

// Programs that were exported by release 1 hold these signatures.

PD_BUILD_OP(moe_ops_gemm)
    .Inputs({MOE_GEMM_INPUTS})
    .Attrs({MOE_GEMM_ATTRIBUTES})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(moe::binding::gemm_v1))
    .SetInferShapeFn(moe::binding::gemm_shapes)
    .SetInferDtypeFn(moe::binding::gemm_dtypes);

PD_BUILD_OP(moe_ops_float_linear)
    .Inputs({"x", "weight"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(moe::binding::float_linear_v1))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::linear_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::linear_dtypes));
