// The MoE operators as problems for the GEMM core, laid out in their workspace. Needs no GPU.
#pragma once

#include "cuda/kernels/workspace.h"
#include "ops/fused_moe.h"

namespace moe::cuda {

constexpr size_t kWorkspaceLimit = size_t{1} << 30;

// Both projections, on `slots` rows of `dtype`.
inline Problem mlp_problem(const Experts& e, const Groups& groups, int64_t slots, DType dtype,
                           const void* in, void* out, Arena& arena) {
  Gemm up = Gemm::of(e.gate_up, in, nullptr, dtype, dtype),
       down = Gemm::of(e.down, nullptr, out, dtype, dtype);
  // The activations between the two are 16-bit at first, and padded to whole k-tiles.
  up.out_pitch = down.in_pitch = down.k_tiles * kRowBytes << e.down.w4a8;
  down.in = up.out = arena.take<char>(slots * up.out_pitch);
  if (e.down.w4a8)
    down.fp8_scales = arena.take<float>(slots * down.k_tiles), down.take_promoted(arena);
  up.bias_dtype = down.bias_dtype = DType::kFloat32;

  const bool gated = e.gate_up.gated;
  up.biases[0] = gated ? e.gate_bias : e.up_bias, up.biases[1] = e.up_bias;
  up.input_scales = e.up_input_scale, up.output_scales = e.down_input_scale;
  up.activated = true, up.activation = e.activation;
  up.plain =
      gated && e.activation.kind == Activation::kSilu && !e.gate_bias && !e.up_bias && !e.w4a4();

  down.biases[0] = down.biases[1] = e.down_bias;
  down.input_scales = e.down_input_scale;
  down.plain = !e.down_bias;
  return {{}, groups, dtype, 2, {up, down}, e.batch_invariant};
}

// Whether the first GEMM reads x only after it has been weighted or rounded.
inline bool prepares_inputs(const MoeParams& p) {
  return p.w4a4() || p.down.w4a8 || p.routes.weigh_inputs;
}

// For the first chunk, of `tokens`.
inline Problem problem_of(const MoeParams& p, int tokens, Arena& arena) {
  const bool row_for_each_route = p.w4a4() ? !p.same_input : p.routes.weigh_inputs;
  const Routing routing{p.routes, 0, tokens, row_for_each_route, p.out, p.shared_output};
  const int64_t routes = int64_t{tokens} * p.routes.fan_out(),
                pitch = p.hidden() * size_of(p.dtype);
  const int64_t overflow_offset = p.dtype == DType::kFloat16 ? routes * pitch : 0;
  void* const products = arena.take<char>(routes * pitch + overflow_offset);
  const Groups groups{Groups::kContiguous, nullptr, false, p.routes.experts(), routes};
  Problem problem = mlp_problem(p, groups, routes, p.dtype, p.x, products, arena);
  if (p.x_scales)
    problem.gemms[0].read_fp8_inputs(p.x, p.x_scales, arena);
  else if (p.down.w4a8)
    problem.gemms[0].take_fp8_inputs(routing.row(tokens, 0), arena);
  else if (prepares_inputs(p))
    problem.gemms[0].in = arena.take<char>(routing.row(tokens, 0) * pitch);
  problem.routing = routing, problem.gemms[0].gathered = true;
  problem.gemms[1].overflow_offset = overflow_offset, problem.other_ranks = p.other_ranks;
  return problem;
}

inline Problem problem_of(const GroupedMoeParams& p, Arena& arena) {
  const int64_t rows = p.groups.total_rows();
  const void* const in = p.w4a4() ? arena.take<char>(rows * p.hidden() * size_of(p.dtype)) : p.x;
  Problem problem = mlp_problem(p, p.groups, rows, p.dtype, in, p.out, arena);
  if (p.down.w4a8) problem.gemms[0].take_fp8_inputs(rows, arena);
  if (p.row_weights) problem.gemms[1].slot_scales = p.row_weights, problem.gemms[1].plain = false;
  return problem;
}

template <typename... Params>
size_t workspace_bytes(const Params&... params) {
  Arena arena;
  Workspace::of(problem_of(params..., arena), arena);
  return arena.bytes();
}

// Tokens go through in equal chunks, as few as fit the workspace limit.
inline int chunk_tokens(const MoeParams& p) {
  constexpr int kMaxRoutes = 1 << 18;  // every block of the sort reads all of a chunk's
  for (int64_t chunks = ceil_div(p.tokens, kMaxRoutes / p.routes.fan_out());;
       chunks += 1 + chunks / 16) {
    const int tokens = ceil_div(p.tokens, chunks);
    if (tokens == 1 || workspace_bytes(p, tokens) <= kWorkspaceLimit) return tokens;
  }
}

}  // namespace moe::cuda
