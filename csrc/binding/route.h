// Checking and describing a router.
#pragma once

#include "binding/call.h"
#include "ops/route.h"

namespace moe::binding {

// The operands of the router's GEMM. The result and the flags are left to the caller.
RouterLogitsParams logits_params(Call& call, const Tensor& x, const Tensor& weight,
                                 const OptionalTensor& bias);

// The last size of `logits`, checked.
int64_t experts_in(const Tensor& logits);

// The options of a routing among `experts`. It checks `bias`, but sets no pointer.
RouteParams route_params(int64_t experts, const OptionalTensor& bias, int64_t top_k,
                         const std::string& scoring, int64_t groups, int64_t kept_groups,
                         bool renormalize, float scaling);

}  // namespace moe::binding
