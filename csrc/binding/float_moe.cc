// The MoE of weights that a checkpoint left as floats.
#include "binding/moe_operands.h"

namespace moe::binding {

int describe_floats(Experts& e, Call& call, const OptionalTensor& gate, const Tensor& up,
                    const Tensor& down, const std::string& activation, float limit) {
  const Shape size = up.shape();
  require(size.size() == 3, "up must have shape [E, I, H], but has ", size);
  const int64_t experts = size[0], intermediate = size[1], hidden = size[2];
  require(experts > 0 && experts <= kMaxExperts, "up must hold 1 to ", kMaxExperts,
          " experts (the limit), but holds ", experts);
  require_width(hidden, "H");
  require_width(intermediate, "I");

  const DType dtype = float_type(up, "up");
  const auto values_of = [&](const Tensor& values, const char* name, const Shape& expected) {
    require_dtype(values, name, {up.dtype()});
    require_shape(values, name, expected);
    return call.input(values, name);
  };
  e.gate_up = Weights::floats(values_of(up, "up", size), dtype, intermediate, hidden,
                              gate ? values_of(*gate, "gate", size) : nullptr);
  e.down = Weights::floats(values_of(down, "down", {experts, hidden, intermediate}), dtype, hidden,
                           intermediate);
  e.activation = {activation_named(activation), limit};
  return experts;
}

void describe_biases(Experts& e, Call& call, int experts, const OptionalTensor& gate_bias,
                     const OptionalTensor& up_bias, const OptionalTensor& down_bias) {
  const Shape inner{experts, e.intermediate()};
  if (e.gate_up.gated) e.gate_bias = floats_of(call, gate_bias, "gate_bias", inner);
  e.up_bias = floats_of(call, up_bias, "up_bias", inner);
  e.down_bias = floats_of(call, down_bias, "down_bias", {experts, e.hidden()});
}

std::vector<Tensor> float_moe(const Tensor& x, const OptionalTensor& ids,
                              const OptionalTensor& weights, const OptionalTensor& expert_map,
                              const OptionalTensor& gate, const Tensor& up, const Tensor& down,
                              const OptionalTensor& gate_bias, const OptionalTensor& up_bias,
                              const OptionalTensor& down_bias, const std::string& activation,
                              float limit, int64_t expert_offset, bool weigh_inputs,
                              bool batch_invariant) {
  Call call(up, "experts");
  Experts e{};
  const int experts = describe_floats(e, call, gate, up, down, activation, limit);
  const int hidden = e.hidden();
  const Shape shape = shape_of(x, "x", 1, "[..., H]");
  require_shape(x, "x", ending_in(shape, 1, {hidden}));

  const DType dtype = call.activation_type(x, "x");
  describe_biases(e, call, experts, gate_bias, up_bias, down_bias);
  e.batch_invariant = batch_invariant;
  const void* const rows = call.input(x, "x");
  const int64_t tokens = x.numel() / hidden;
  // The registry has turned the empty ids of an empty batch into none.
  if (tokens == 0) return {call.empty(shape, x.dtype())};

  if (ids) {
    require(weights.is_initialized(), "topk_ids needs topk_weights");
    MoeParams p{e, rows, nullptr, dtype, tokens, routes_of(call, shape, *ids, *weights), nullptr};
    place_experts(call, p.routes, experts, expert_offset, expert_map);
    p.routes.weigh_inputs = weigh_inputs;
    return {run_moe(call, p, x)};
  }
  require(!expert_map, "expert_map needs topk_ids");
  require(experts == 1, "without topk_ids there must be one expert, but there are ", experts);
  require(!weights || !(weigh_inputs || down_bias),
          "with weigh_inputs or a down_bias, topk_weights needs topk_ids");
  GroupedMoeParams p{e,
                     rows,
                     nullptr,
                     dtype,
                     dense_group(tokens),
                     floats_of(call, weights, "topk_weights", ending_in(shape, 1, {1}))};
  return {run_moe(call, p, x)};
}

static std::vector<Tensor> float_moe_v1(
    const Tensor& x, const OptionalTensor& ids, const OptionalTensor& weights,
    const OptionalTensor& gate, const Tensor& up, const Tensor& down,
    const OptionalTensor& gate_bias, const OptionalTensor& up_bias, const OptionalTensor& down_bias,
    const std::string& activation, float limit, int64_t expert_offset, bool weigh_inputs) {
  return float_moe(x, ids, weights, paddle::none, gate, up, down, gate_bias, up_bias, down_bias,
                   activation, limit, expert_offset, weigh_inputs, false);
}

}  // namespace moe::binding

PD_BUILD_OP(moe_ops_float_moe_v2)
    .Inputs({"x", paddle::Optional("topk_ids"), paddle::Optional("topk_weights"),
             paddle::Optional("expert_map"), paddle::Optional("gate"), "up", "down",
             paddle::Optional("gate_bias"), paddle::Optional("up_bias"),
             paddle::Optional("down_bias")})
    .Attrs({"activation: std::string", "limit: float", "expert_offset: int64_t",
            "weigh_inputs: bool", "batch_invariant: bool"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(moe::binding::float_moe))
    .SetInferShapeFn(moe::binding::shape_of_x)
    .SetInferDtypeFn(moe::binding::dtype_of_x);

// Programs that were exported by release 1 hold this signature.
PD_BUILD_OP(moe_ops_float_moe)
    .Inputs({"x", paddle::Optional("topk_ids"), paddle::Optional("topk_weights"),
             paddle::Optional("gate"), "up", "down", paddle::Optional("gate_bias"),
             paddle::Optional("up_bias"), paddle::Optional("down_bias")})
    .Attrs({"activation: std::string", "limit: float", "expert_offset: int64_t",
            "weigh_inputs: bool"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(moe::binding::float_moe_v1))
    .SetInferShapeFn(moe::binding::shape_of_x)
    .SetInferDtypeFn(moe::binding::dtype_of_x);
