// The mixture of experts: both projections and the activation, on routed tokens or on groups.
#pragma once

#include "formats/weights.h"
#include "ops/activation.h"
#include "ops/groups.h"
#include "ops/routes.h"

namespace moe {

// A layer's experts. Each of the three projections is, in float32,
//
//   (input . weights) * input scale + bias
//
// Under W4A4 the input is first replaced by its BlockRounding::value()s, with 1 / input scale.
struct Experts {
  Weights gate_up, down;  // of one format. Without a gate, gate_up is up alone
  Activation activation;
  const float *gate_bias, *up_bias;  // [experts, intermediate]; each may be null
  const float* down_bias;            // [experts, hidden], or null
  // [experts] each, or both null for W4A16. They and their reciprocals are positive and normal.
  const float *up_input_scale, *down_input_scale;
  // All of a token's routes round it alike: up_input_scale holds one value throughout, and
  // Routes::weigh_inputs is off.
  bool same_input;
  bool batch_invariant;  // a token's bits depend on that token alone

  MOE_INLINE int hidden() const { return down.n; }
  MOE_INLINE int intermediate() const { return down.k; }
  MOE_INLINE bool w4a4() const { return up_input_scale != nullptr; }
};

struct MoeParams : Experts {
  const void* x;  // [tokens, hidden]
  void* out;      // the same
  DType dtype;
  int64_t tokens;
  Routes routes;
  // [tokens, hidden], or null: the result of shared experts that are not among these. It is added
  // with Routes::shared_weight.
  const void* shared_output;

  // These are for an inbox of peer memory, on a GPU.
  const float* x_scales;  // W4A8: [tokens], if x is rounded already
  int other_ranks;        // which hold the experts of most of the routes
};

// Group g goes through expert g. Rows past a mask are neither used nor written.
struct GroupedMoeParams : Experts {
  const void* x;  // [groups.total_rows(), hidden]
  void* out;      // the same
  DType dtype;
  Groups groups;             // masked, or dense for a single MLP
  const float* row_weights;  // [groups.total_rows()], or null for 1. Not with a down_bias
};

namespace cpu {
MOE_EXPORT void fused_moe(const MoeParams& p);
MOE_EXPORT void grouped_moe(const GroupedMoeParams& p);
}  // namespace cpu

namespace cuda {
MOE_EXPORT size_t fused_moe_workspace_bytes(const MoeParams& p);
MOE_EXPORT void fused_moe(const MoeParams& p, void* workspace, Stream stream);
MOE_EXPORT size_t grouped_moe_workspace_bytes(const GroupedMoeParams& p);
MOE_EXPORT void grouped_moe(const GroupedMoeParams& p, void* workspace, Stream stream);
}  // namespace cuda

}  // namespace moe
