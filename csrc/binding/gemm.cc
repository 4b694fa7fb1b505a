// The dense, the contiguous and the masked GEMM, as one operator.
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
  const auto dtype = paddle::any_cast<std::string>(attributes.back());
  return {dtype.empty() ? inputs[0] : float_type_named(dtype)};
}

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

void multiply(Call& call, const GroupedGemmParams& p) {
  call.run(p, cpu::grouped_gemm, [&](auto stream) {
    cuda::grouped_gemm(p, call.scratch(cuda::grouped_gemm_scratch_bytes(p)), stream);
  });
}

}  // namespace

void decode_and_multiply(Call& call, DecodeRowsParams x, GroupedGemmParams p) {
  const int64_t rows = p.groups.total_rows();
  x.dtype = p.dtype;
  x.groups = p.groups.layout == Groups::kMasked ? p.groups : dense_group(rows);
  p.x = x.x = call.scratch(rows * p.k * with_type(p.dtype, [](auto type) { return sizeof(type); }));
  if (x.global.values)
    p.x_scale = x.row_scales = static_cast<float*>(call.scratch(rows * sizeof(float)));
  call.run(x, cpu::decode_rows, [&](auto stream) { cuda::decode_rows(x, stream); });
  multiply(call, p);
}

std::vector<Tensor> gemm(const Tensor& x, const OptionalTensor& x_scales,
                         const OptionalTensor& x_global, const OptionalTensor& counts,
                         const OptionalTensor& bias, const Tensor& weight, const Tensor& scale,
                         int64_t n, int64_t k, int64_t layout, const std::string& grouping,
                         const std::string& dtype) {
  require_layout(layout);
  require_width(n, "N");
  require_width(k, "K");
  Call call(weight, "weight");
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

  GroupedGemmParams p{};
  p.groups = groups_in(call, shape, matrices, counts, grouping);
  require_rows(p.groups);
  require(shape.back() == k, "x must have shape ", ending_in(shape, 1, {k}), ", but has ", shape);
  p.n = n, p.k = k;
  p.weight = units_of(call, weight, "weight", matrices, n, k);
  p.scale = call.global_scale(scale, "weight scale", columns);
  if (bias) {
    require_shape(*bias, "bias", columns);
    p.bias_dtype = float_type(*bias, "bias"), p.bias = call.input(*bias, "bias");
  }
  if (!is_nvfp4) p.dtype = call.activation_type(x, "x");
  Tensor out = call.empty(ending_in(shape, 1, {n}), is_nvfp4 ? float_type_named(dtype) : x.dtype());
  p.out = data_of(out);
  if (is_nvfp4) p.dtype = call.activation_type(out, "dtype");
  if (p.groups.total_rows() == 0) return {out};

  if (is_nvfp4) {
    DecodeRowsParams rows{};
    rows.codes = call.input<BlockCodes>(x, "x.codes");
    rows.scales = call.input<uint8_t>(*x_scales, "x.scales");
    rows.layout = {shape.end()[-2], p.k / kBlockSize, false};
    rows.global = call.global_scale(*x_global, "x.global_scale", ending_in(shape, 1));
    decode_and_multiply(call, rows, p);
  } else {
    p.x = call.input(x, "x");
    multiply(call, p);
  }
  return {out};
}

}  // namespace moe::binding

PD_BUILD_OP(moe_ops_gemm)
    .Inputs({"x", paddle::Optional("x_scales"), paddle::Optional("x_global_scale"),
             paddle::Optional("counts"), paddle::Optional("bias"), "weight", "weight_scale"})
    .Attrs({"n: int64_t", "k: int64_t", "layout: int64_t", "grouping: std::string",
            "dtype: std::string"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(moe::binding::gemm))
    .SetInferShapeFn(moe::binding::gemm_shapes)
    .SetInferDtypeFn(moe::binding::gemm_dtypes);
