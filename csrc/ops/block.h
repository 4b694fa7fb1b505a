// A whole MoE block on one device: the router, the routed experts and the shared ones.
#pragma once

#include "ops/fused_moe.h"
#include "ops/route.h"

namespace moe {

// The operators fill in the pointers between these parts: the logits, the routes' ids and weights,
// and the shared experts' weights and output.
struct BlockParams {
  RouterLogitsParams router;
  RouteParams route;
  MoeParams moe;
  // [hidden], or null. The sigmoid of its product with a token weighs the shared experts.
  const void* shared_gate;
  DType shared_gate_dtype;
  bool has_float_shared;
  Experts float_shared;  // one MLP with no biases, for shared experts that are not in moe's pack
};

namespace cuda {
MOE_EXPORT size_t block_workspace_bytes(const BlockParams& p);
MOE_EXPORT void block(const BlockParams& p, void* workspace, Stream stream);
}  // namespace cuda

}  // namespace moe
