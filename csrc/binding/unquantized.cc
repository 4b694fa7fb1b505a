#include "binding/moe_operands.h"
#include "binding/ops.h"

namespace moe::binding {
namespace {

constexpr int64_t kScratchElements = 1 << 28;  // more tokens than fit go in batches

std::vector<Shape> linear_shapes(const Shape& x, const Shape& weight) {
  return {ending_in(x, 1, {weight[0]})};
}

std::vector<DataType> linear_dtypes(const DataType& x, const DataType&) { return {x}; }

FloatMatrices matrices_of(Call& call, const Tensor& values, const OptionalTensor& bias,
                          const std::string& name, const Shape& shape, DataType dtype) {
  require_dtype(values, name, {dtype});
  require_shape(values, name, shape);
  return {call.input(values, name),
          floats_of(call, bias, (name + "_bias").c_str(), ending_in(shape, 1))};
}

template <typename T>
T* advanced(T* pointer, int64_t bytes) {
  return pointer ? reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(pointer) + bytes) : nullptr;
}

FloatMoeParams batch_of(FloatMoeParams p, int64_t first, int tokens) {
  const int64_t bytes = first * p.hidden * size_of(p.dtype), choices = first * p.routes.top_k;
  p.x = advanced(p.x, bytes), p.out = advanced(p.out, bytes), p.tokens = tokens;
  p.routes.ids = advanced(p.routes.ids, choices * (p.routes.wide_ids ? 8 : 4));
  p.routes.weights = advanced(p.routes.weights, choices * sizeof(float));
  p.routes.shared_weights = advanced(p.routes.shared_weights, first * sizeof(float));
  if (p.is_dense()) p.results = p.out;
  return p;
}

}  // namespace

std::vector<Tensor> float_linear(const Tensor& x, const Tensor& weight) {
  Call call(weight, "weight");
  const Shape size = weight.shape(), shape = shape_of(x, "x", 1, "[..., K]");
  require(size.size() == 2, "weight must have shape [N, K], but has ", size);
  require_width(size[0], "N");
  require_width(size[1], "K");
  require_shape(x, "x", ending_in(shape, 1, {size[1]}));
  require_rows(dense_group(x.numel() / size[1]));

  FloatGemmParams p{};
  p.dtype = call.activation_type(x, "x"), p.weight_dtype = float_type(weight, "weight");
  p.x = call.input(x, "x"), p.linear.values = call.input(weight, "weight");
  p.rows = x.numel() / size[1], p.rows_per_input = 1, p.n = size[0], p.k = size[1];
  p.routes = dense_routes();
  Tensor out = call.empty(linear_shapes(shape, size)[0], x.dtype());
  p.out = data_of(out);
  if (p.rows > 0) call.run(p, cpu::float_gemm, [&](auto stream) { cuda::float_gemm(p, stream); });
  return {out};
}

std::vector<Tensor> float_moe(const Tensor& x, const OptionalTensor& ids,
                              const OptionalTensor& weights, const OptionalTensor& gate,
                              const Tensor& up, const Tensor& down, const OptionalTensor& gate_bias,
                              const OptionalTensor& up_bias, const OptionalTensor& down_bias,
                              const std::string& activation, float limit, int64_t expert_offset,
                              bool weigh_inputs) {
  Call call(up, "experts");
  const Shape size = up.shape(), shape = shape_of(x, "x", 1, "[..., H]");
  require(size.size() == 3, "up must have shape [E, I, H], but has ", size);
  const int64_t experts = size[0], intermediate = size[1], hidden = size[2];
  require(experts > 0 && experts <= kMaxExperts, "up must hold 1 to ", kMaxExperts,
          " experts (the limit), but holds ", experts);
  require_width(hidden, "H");
  require_width(intermediate, "I");
  require_shape(x, "x", ending_in(shape, 1, {hidden}));
  require(expert_offset >= 0, "expert_offset must not be negative, but is ", expert_offset);

  FloatMoeParams p{};
  p.dtype = call.activation_type(x, "x"), p.weight_dtype = float_type(up, "up");
  p.x = call.input(x, "x"), p.hidden = hidden, p.intermediate = intermediate;
  if (gate) p.gate = matrices_of(call, *gate, gate_bias, "gate", size, up.dtype());
  p.up = matrices_of(call, up, up_bias, "up", size, up.dtype());
  p.down = matrices_of(call, down, down_bias, "down", {experts, hidden, intermediate}, up.dtype());
  p.activation = {activation_named(activation), limit};
  Tensor out = call.empty(shape, x.dtype());
  p.out = data_of(out);
  if (x.numel() == 0) return {out};  // the registry would have turned empty ids into none

  if (ids) {
    require(weights.is_initialized(), "topk_ids needs topk_weights");
    p.routes = routes_of(call, shape, *ids, *weights);
    p.routes.routed = experts, p.routes.expert_offset = expert_offset;
  } else {
    require(experts == 1, "without topk_ids there must be one expert, but there are ", experts);
    p.routes = dense_routes(floats_of(call, weights, "topk_weights", ending_in(shape, 1, {1})));
  }
  p.routes.weigh_inputs = weigh_inputs;

  const int64_t tokens = x.numel() / hidden, fan_out = p.routes.fan_out();
  p.tokens = clamp<int64_t>(kScratchElements / (fan_out * (hidden + intermediate)), 1, tokens);
  p.activations = call.scratch(p.rows() * intermediate * size_of(p.dtype));
  if (!p.is_dense()) p.results = call.scratch(p.rows() * hidden * size_of(p.dtype));
  for (int64_t first = 0; first < tokens; first += p.tokens) {
    const FloatMoeParams batch = batch_of(p, first, lesser<int64_t>(p.tokens, tokens - first));
    call.run(batch, cpu::float_moe, [&](auto stream) {
      cuda::float_moe(batch, call.scratch(cuda::float_moe_scratch_bytes(batch)), stream);
    });
  }
  return {out};
}

}  // namespace moe::binding

PD_BUILD_OP(moe_ops_float_linear)
    .Inputs({"x", "weight"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(moe::binding::float_linear))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::linear_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::linear_dtypes));

PD_BUILD_OP(moe_ops_float_moe)
    .Inputs({"x", paddle::Optional("topk_ids"), paddle::Optional("topk_weights"),
             paddle::Optional("gate"), "up", "down", paddle::Optional("gate_bias"),
             paddle::Optional("up_bias"), paddle::Optional("down_bias")})
    .Attrs({"activation: std::string", "limit: float", "expert_offset: int64_t",
            "weigh_inputs: bool"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(moe::binding::float_moe))
    .SetInferShapeFn(moe::binding::shape_of_x)
    .SetInferDtypeFn(moe::binding::dtype_of_x);
