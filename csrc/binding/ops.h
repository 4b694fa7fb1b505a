// The operators that have a direct Python entry (module.cc) as well as a registered one.
#pragma once

#include "binding/checks.h"

namespace moe::binding {

// The forward pass has none, as only the registry records it for autograd.
std::vector<Tensor> partial_rope_grad(const Tensor& out_grad, const Tensor& cos, const Tensor& sin);

std::vector<Tensor> partial_rope_inplace(const Tensor& x, const OptionalTensor& key,
                                         const Tensor& positions, const Tensor& cache,
                                         const std::string& order, const Shape& x_layout,
                                         const Shape& key_layout);

std::vector<Tensor> router_logits(const Tensor& x, const Tensor& weight);

std::vector<Tensor> route(const Tensor& logits, const OptionalTensor& bias, int64_t top_k,
                          const std::string& scoring, int64_t groups, int64_t kept_groups,
                          bool renormalize, float scaling);

std::vector<Tensor> fused_moe(const Tensor& x, const Tensor& ids, const Tensor& weights,
                              const Tensor& gate_up, const Tensor& down,
                              const OptionalTensor& gate_scale, const Tensor& up_scale,
                              const Tensor& down_scale, int64_t hidden, int64_t intermediate,
                              int64_t shared, int64_t layout, int64_t expert_offset);

// The shape of packed matrices of `rows` by `k`, in bytes.
inline Shape packed_shape(const Shape& matrices, int rows, int k) {
  return ending_in(matrices, 0,
                   {packed::panels_of(rows), packed::units_of(k), sizeof(packed::Unit)});
}

}  // namespace moe::binding
