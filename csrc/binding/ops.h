// The operators that have a direct Python entry (module.cc) as well as a registered one.
#pragma once

#include "binding/checks.h"

namespace moe::binding {

// An operator whose first parameter is `out` writes its result there, if that is given. Only a
// direct entry can pass one. `Allocating<op>::run` is the operator without that parameter.
template <auto op>
struct Allocating;

template <typename... Args, std::vector<Tensor> (*op)(const OptionalTensor&, Args...)>
struct Allocating<op> {
  static std::vector<Tensor> run(Args... args) { return op(paddle::none, args...); }
};

std::vector<Tensor> router_logits(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                                  bool batch_invariant);

// The forward pass has none, as only the registry records it for autograd.
std::vector<Tensor> partial_rope_grad(const Tensor& out_grad, const Tensor& cos, const Tensor& sin);

std::vector<Tensor> partial_rope_inplace(const Tensor& x, const OptionalTensor& key,
                                         const Tensor& positions, const Tensor& cache,
                                         const std::string& order, const Shape& x_layout,
                                         const Shape& key_layout);

std::vector<Tensor> route(const Tensor& logits, const OptionalTensor& bias, int64_t top_k,
                          const std::string& scoring, int64_t groups, int64_t kept_groups,
                          bool renormalize, float scaling);

std::vector<Tensor> hash_route(const Tensor& logits, const Tensor& token_ids, const Tensor& table,
                               const std::string& scoring, bool renormalize, float scaling);

// router_logits, then route. As one operator, the second kernel may start while the first runs.
std::vector<Tensor> router(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                           const OptionalTensor& correction_bias, int64_t top_k,
                           const std::string& scoring, int64_t groups, int64_t kept_groups,
                           bool renormalize, float scaling, bool batch_invariant);

std::vector<Tensor> add(const Tensor& x, const Tensor& y);
std::vector<Tensor> round_activations(const Tensor& x, const Tensor& input_scale);

std::vector<Tensor> float_linear(const Tensor& x, const Tensor& weight, bool batch_invariant);

// Without `ids`, every token goes to the one expert, with `weights` [..., 1] or else with 1.
std::vector<Tensor> float_moe(const Tensor& x, const OptionalTensor& ids,
                              const OptionalTensor& weights, const OptionalTensor& expert_map,
                              const OptionalTensor& gate, const Tensor& up, const Tensor& down,
                              const OptionalTensor& gate_bias, const OptionalTensor& up_bias,
                              const OptionalTensor& down_bias, const std::string& activation,
                              float limit, int64_t expert_offset, bool weigh_inputs,
                              bool batch_invariant);

// A registered op takes no struct, so the MoEs spell out the fields of a PackedExperts.
#define MOE_EXPERTS_PARAMETERS                                                           \
  const Tensor &gate_up, const Tensor &down, const OptionalTensor &gate_scale,           \
      const Tensor &up_scale, const Tensor &down_scale, const OptionalTensor &gate_bias, \
      const OptionalTensor &up_bias, const OptionalTensor &down_bias,                    \
      const OptionalTensor &up_input_scale, const OptionalTensor &down_input_scale,      \
      int64_t hidden, int64_t intermediate, int64_t shared, int64_t layout,              \
      const std::string &activation, float limit, bool same_input

#define MOE_EXPERTS_ARGUMENTS                                                                     \
  gate_up, down, gate_scale, up_scale, down_scale, gate_bias, up_bias, down_bias, up_input_scale, \
      down_input_scale, hidden, intermediate, shared, layout, activation, limit, same_input

std::vector<Tensor> fused_moe(const OptionalTensor& out, const Tensor& x, const Tensor& ids,
                              const Tensor& weights, const OptionalTensor& shared_weights,
                              const OptionalTensor& shared_output, const OptionalTensor& expert_map,
                              MOE_EXPERTS_PARAMETERS, bool w4a8, int64_t expert_offset,
                              bool weigh_inputs, bool batch_invariant);

std::vector<Tensor> fused_moe_masked(const OptionalTensor& out, const Tensor& x,
                                     const Tensor& masked_m, MOE_EXPERTS_PARAMETERS, bool w4a8,
                                     bool batch_invariant);

// The router, the shared experts and the routed ones. `mlp_up` and its neighbours are shared
// experts of floats, as a stack of one, with the activation of the others. It has only a direct
// entry.
std::vector<Tensor> moe_block(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                              const OptionalTensor& correction_bias, int64_t top_k,
                              const std::string& scoring, int64_t groups, int64_t kept_groups,
                              bool renormalize, float scaling, const OptionalTensor& shared_gate,
                              const OptionalTensor& mlp_gate, const OptionalTensor& mlp_up,
                              const OptionalTensor& mlp_down, MOE_EXPERTS_PARAMETERS, bool w4a8,
                              bool weigh_inputs, bool batch_invariant);

// With `x_scales` and `x_global`, `x` holds NVFP4 codes, and `dtype` names the result's type;
// otherwise it is empty. `grouping` is "dense", "contiguous" or "masked".
std::vector<Tensor> gemm(const OptionalTensor& out, const Tensor& x, const OptionalTensor& x_scales,
                         const OptionalTensor& x_global, const OptionalTensor& counts,
                         const OptionalTensor& bias, const Tensor& weight, const Tensor& scale,
                         int64_t n, int64_t k, int64_t layout, const std::string& grouping,
                         const std::string& dtype, bool w4a8, bool batch_invariant);

std::vector<Tensor> quantize_rows(const Tensor& x, const Tensor& global,
                                  const OptionalTensor& masked_m, bool silu_and_mul, bool inverted,
                                  bool swizzled);

// Copies each source over its target, in stream order: over all of it if its `rows` are empty, and
// otherwise over those indices of its first axis. Nothing is written unless every write is valid.
// All tensors must be dense, and no source may overlap a target.
std::vector<Tensor> overwrite(const std::vector<Tensor>& targets,
                              const std::vector<Tensor>& sources, const std::vector<Shape>& rows);

// Uninitialized memory with the dtype and the device of `like`.
std::vector<Tensor> empty_like(const Tensor& like, const Shape& shape);

}  // namespace moe::binding
