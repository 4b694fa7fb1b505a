// The MoEs of NVFP4 weights.
#include "binding/moe_operands.h"

namespace moe::binding {

int describe_packed(Experts& e, Call& call, MOE_EXPERTS_PARAMETERS, bool w4a8) {
  require_layout(layout);
  require_width(hidden, "H");
  require_width(intermediate, "I");
  const int64_t experts = shape_of(gate_up, "experts", 4, "[E, ...]")[0], routed = experts - shared;
  require(routed > 0 && routed <= kMaxExperts, "experts must hold 1 to ", kMaxExperts,
          " routed experts (the limit), but holds ", routed);
  require(shared >= 0 && shared <= kMaxSharedExperts, "experts may hold ", kMaxSharedExperts,
          " shared experts (the limit), but holds ", shared);

  const Shape each{experts}, inner{experts, intermediate}, outer{experts, hidden};
  const int gate_up_rows = gate_scale ? 2 * intermediate : intermediate;
  const packed::Tile* const gate_up_tiles =
      tiles_of(call, gate_up, "experts", each, gate_up_rows, hidden);
  const packed::Tile* const down_tiles =
      tiles_of(call, down, "experts", each, hidden, intermediate);
  const GlobalScale of_gate =
      gate_scale ? call.global_scale(*gate_scale, "gate scale", inner) : GlobalScale{};
  e.gate_up = Weights::nvfp4(gate_up_tiles, intermediate, hidden,
                             call.global_scale(up_scale, "up scale", inner), of_gate);
  e.down = Weights::nvfp4(down_tiles, hidden, intermediate,
                          call.global_scale(down_scale, "down scale", outer));
  e.gate_up.w4a8 = e.down.w4a8 = w4a8;
  e.activation = {activation_named(activation), limit};
  e.gate_bias = floats_of(call, gate_bias, "gate_bias", inner);
  e.up_bias = floats_of(call, up_bias, "up_bias", inner);
  e.down_bias = floats_of(call, down_bias, "down_bias", outer);
  e.up_input_scale = floats_of(call, up_input_scale, "up_input_scale", each);
  e.down_input_scale = floats_of(call, down_input_scale, "down_input_scale", each);
  require(!e.up_input_scale == !e.down_input_scale, "W4A4 needs both input scales");
  e.same_input = same_input && e.w4a4();
  return routed;
}

void describe_shared(MoeParams& p, Call& call, const Tensor& x, int shared,
                     const OptionalTensor& weights, const OptionalTensor& output) {
  p.routes.shared = shared;
  if (output) {
    require_dtype(*output, "shared_output", {x.dtype()});
    require_shape(*output, "shared_output", x.shape());
    p.shared_output = call.input(*output, "shared_output");
  }
  if (weights) {
    require(shared > 0 || output, "shared_weights needs shared experts, but experts holds none");
    const Shape column = ending_in(x.shape(), 1, {1});
    p.routes.shared_weights = floats_of(call, weights, "shared_weights",
                                        weights->shape() == column ? column : ending_in(column, 1));
  }
}

std::vector<Tensor> fused_moe(const OptionalTensor& out, const Tensor& x, const Tensor& ids,
                              const Tensor& weights, const OptionalTensor& shared_weights,
                              const OptionalTensor& shared_output, const OptionalTensor& expert_map,
                              MOE_EXPERTS_PARAMETERS, bool w4a8, int64_t expert_offset,
                              bool weigh_inputs, bool batch_invariant) {
  Call call(gate_up, "experts", out.get_ptr());
  MoeParams p{};
  const int routed = describe_packed(p, call, MOE_EXPERTS_ARGUMENTS, w4a8);
  p.batch_invariant = batch_invariant;
  describe_tokens(p, call, x, ids, weights, weigh_inputs);
  place_experts(call, p.routes, routed, expert_offset, expert_map);
  describe_shared(p, call, x, shared, shared_weights, shared_output);
  return {run_moe(call, p, x)};
}

std::vector<Tensor> fused_moe_masked(const OptionalTensor& out, const Tensor& x,
                                     const Tensor& masked_m, MOE_EXPERTS_PARAMETERS, bool w4a8,
                                     bool batch_invariant) {
  Call call(gate_up, "experts", out.get_ptr());
  GroupedMoeParams p{};
  const int routed = describe_packed(p, call, MOE_EXPERTS_ARGUMENTS, w4a8);
  p.batch_invariant = batch_invariant;
  const Shape shape{routed, shape_of(x, "x", 3, "[E, M, H]")[1], hidden};
  require_shape(x, "x", shape);

  p.dtype = call.activation_type(x, "x"), p.x = call.input(x, "x");
  p.groups = groups_of(call, Groups::kMasked, masked_m, routed, shape[1]);
  return {run_moe(call, p, x)};
}

static std::vector<Tensor> fused_moe_v1(const Tensor& x, const Tensor& ids, const Tensor& weights,
                                        const OptionalTensor& shared_weights,
                                        MOE_EXPERTS_PARAMETERS, int64_t expert_offset,
                                        bool weigh_inputs) {
  return fused_moe(paddle::none, x, ids, weights, shared_weights, paddle::none, paddle::none,
                   MOE_EXPERTS_ARGUMENTS, false, expert_offset, weigh_inputs, false);
}

static std::vector<Tensor> fused_moe_masked_v1(const Tensor& x, const Tensor& masked_m,
                                               MOE_EXPERTS_PARAMETERS) {
  return fused_moe_masked(paddle::none, x, masked_m, MOE_EXPERTS_ARGUMENTS, false, false);
}

}  // namespace moe::binding

#define MOE_EXPERTS_INPUTS                                                                       \
  "gate_up", "down", paddle::Optional("gate_scale"), "up_scale", "down_scale",                   \
      paddle::Optional("gate_bias"), paddle::Optional("up_bias"), paddle::Optional("down_bias"), \
      paddle::Optional("up_input_scale"), paddle::Optional("down_input_scale")
#define MOE_EXPERTS_ATTRIBUTES                                                      \
  "hidden: int64_t", "intermediate: int64_t", "shared: int64_t", "layout: int64_t", \
      "activation: std::string", "limit: float", "same_input: bool"

PD_BUILD_OP(moe_ops_fused_moe_v2)
    .Inputs({"x", "topk_ids", "topk_weights", paddle::Optional("shared_weights"),
             paddle::Optional("shared_output"), paddle::Optional("expert_map"), MOE_EXPERTS_INPUTS})
    .Attrs({MOE_EXPERTS_ATTRIBUTES, "w4a8: bool", "expert_offset: int64_t", "weigh_inputs: bool",
            "batch_invariant: bool"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(moe::binding::Allocating<moe::binding::fused_moe>::run))
    .SetInferShapeFn(moe::binding::shape_of_x)
    .SetInferDtypeFn(moe::binding::dtype_of_x);

PD_BUILD_OP(moe_ops_fused_moe_masked_v2)
    .Inputs({"x", "masked_m", MOE_EXPERTS_INPUTS})
    .Attrs({MOE_EXPERTS_ATTRIBUTES, "w4a8: bool", "batch_invariant: bool"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(moe::binding::Allocating<moe::binding::fused_moe_masked>::run))
    .SetInferShapeFn(moe::binding::shape_of_x)
    .SetInferDtypeFn(moe::binding::dtype_of_x);

// Programs that were exported by release 1 hold these signatures.

PD_BUILD_OP(moe_ops_fused_moe)
    .Inputs({"x", "topk_ids", "topk_weights", paddle::Optional("shared_weights"),
             MOE_EXPERTS_INPUTS})
    .Attrs({MOE_EXPERTS_ATTRIBUTES, "expert_offset: int64_t", "weigh_inputs: bool"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(moe::binding::fused_moe_v1))
    .SetInferShapeFn(moe::binding::shape_of_x)
    .SetInferDtypeFn(moe::binding::dtype_of_x);

PD_BUILD_OP(moe_ops_fused_moe_masked)
    .Inputs({"x", "masked_m", MOE_EXPERTS_INPUTS})
    .Attrs({MOE_EXPERTS_ATTRIBUTES})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(moe::binding::fused_moe_masked_v1))
    .SetInferShapeFn(moe::binding::shape_of_x)
    .SetInferDtypeFn(moe::binding::dtype_of_x);
