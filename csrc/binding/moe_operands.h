// What the MoEs of packed and of float weights have in common.
#pragma once

#include <limits>

#include "binding/operands.h"
#include "binding/ops.h"
#include "ops/fused_moe.h"

namespace moe::binding {

inline std::vector<Shape> shape_of_x(const std::vector<Shape>& inputs,
                                     const std::vector<std::vector<Shape>>&, const Attributes&) {
  return {inputs[0]};
}

inline std::vector<DataType> dtype_of_x(const std::vector<DataType>& inputs,
                                        const std::vector<std::vector<DataType>>&,
                                        const Attributes&) {
  return {inputs[0]};
}

inline Activation::Kind activation_named(const std::string& name) {
  if (name == "silu") return Activation::kSilu;
  if (name == "gelu") return Activation::kGelu;
  if (name == "gelu_tanh") return Activation::kGeluTanh;
  if (name == "clamped_swiglu") return Activation::kClampedSwiglu;
  if (name == "swigluoai") return Activation::kSwigluOai;
  if (name == "relu2") return Activation::kSquaredRelu;
  fail("ValueError", "there is no activation '", name, "'");
}

// Checks a pack, and fills in `e`. Returns how many of its experts are routed.
int describe_packed(Experts& e, Call& call, MOE_EXPERTS_PARAMETERS, bool w4a8);

// The same for stacks of floats, and then for their biases.
int describe_floats(Experts& e, Call& call, const OptionalTensor& gate, const Tensor& up,
                    const Tensor& down, const std::string& activation, float limit);
void describe_biases(Experts& e, Call& call, int experts, const OptionalTensor& gate_bias,
                     const OptionalTensor& up_bias, const OptionalTensor& down_bias);

inline Routes routes_of(Call& call, const Shape& x, const Tensor& ids, const Tensor& weights) {
  require_dtype(ids, "topk_ids", {DataType::INT32, DataType::INT64});
  const DType weights_dtype = float_type(weights, "topk_weights");
  const int64_t top_k = shape_of(ids, "topk_ids", 1, "[T, k]").back();
  require(top_k > 0 && top_k <= kMaxTopK, "topk_ids must have 1 to ", kMaxTopK,
          " columns (the limit), but has ", top_k);
  const Shape shape = ending_in(x, 1, {top_k});
  require_shape(ids, "topk_ids", shape);
  require_shape(weights, "topk_weights", shape);
  Routes routes{};
  routes.ids = call.input(ids, "topk_ids");
  routes.weights = call.input(weights, "topk_weights"), routes.weights_dtype = weights_dtype;
  routes.int64_ids = ids.dtype() == DataType::INT64;
  routes.top_k = top_k;
  return routes;
}

// Fills in the tokens and their routes, once `p` has its experts.
inline void describe_tokens(MoeParams& p, Call& call, const Tensor& x, const Tensor& ids,
                            const Tensor& weights, bool weigh_inputs) {
  const Shape shape = shape_of(x, "x", 1, "[T, H]");
  require_shape(x, "x", ending_in(shape, 1, {p.hidden()}));
  p.dtype = call.activation_type(x, "x"), p.x = call.input(x, "x");
  p.tokens = x.numel() / p.hidden();
  p.routes = routes_of(call, shape, ids, weights);
  p.routes.weigh_inputs = weigh_inputs;
  p.same_input &= !weigh_inputs;
}

// Then the shared experts: `shared` of the pack's, and the `output` of others.
void describe_shared(MoeParams& p, Call& call, const Tensor& x, int shared,
                     const OptionalTensor& weights, const OptionalTensor& output);

// Says which ids lead to which of the `routed` experts.
inline void place_experts(Call& call, Routes& routes, int routed, int64_t expert_offset,
                          const OptionalTensor& expert_map) {
  require(expert_offset >= 0, "expert_offset must not be negative, but is ", expert_offset);
  routes.routed = routed, routes.expert_offset = expert_offset;
  if (!expert_map) return;
  require(expert_offset == 0, "with an expert_map, expert_offset must be 0, but is ",
          expert_offset);
  require_dtype(*expert_map, "expert_map", {DataType::INT32});
  const Shape shape = expert_map->shape();
  require(shape.size() == 1 && shape[0] > 0 && shape[0] <= std::numeric_limits<int>::max(),
          "expert_map must have shape [all experts], an entry for each id, but has ", shape);
  routes.expert_map = call.input<int32_t>(*expert_map, "expert_map"), routes.mapped_ids = shape[0];
}

// These two fill the call's output, which is like `x`, and return it.

inline Tensor run_moe(Call& call, MoeParams& p, const Tensor& x) {
  Tensor out = call.output(x.shape(), x.dtype());
  p.out = data_of(out);
  if (p.out)
    call.run(p, cpu::fused_moe, [&](auto stream) {
      cuda::fused_moe(p, call.workspace(cuda::fused_moe_workspace_bytes(p)), stream);
    });
  return out;
}

inline Tensor run_moe(Call& call, GroupedMoeParams& p, const Tensor& x) {
  require_rows(p.groups);
  Tensor out = call.output(x.shape(), x.dtype());
  p.out = data_of(out);
  if (p.out)
    call.run(p, cpu::grouped_moe, [&](auto stream) {
      cuda::grouped_moe(p, call.workspace(cuda::grouped_moe_workspace_bytes(p)), stream);
    });
  return out;
}

}  // namespace moe::binding
