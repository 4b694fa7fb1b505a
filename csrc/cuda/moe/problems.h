// An MoE as a chain of two GEMMs. Needs no GPU.
#pragma once

#include "cuda/gemm/scratch.h"

namespace moe::cuda {

constexpr size_t kScratchLimit = size_t{1} << 30;

// Leaves the first GEMM's input and the second's output to the caller.
inline gemm::Params chain_of(const Experts& e, const Groups& groups, int64_t slots,
                             gemm::Scratch& scratch) {
  gemm::Params p{};
  p.groups = groups, p.chain = 2;
  gemm::take_bookkeeping(p, slots, scratch);
  gemm::Gemm &up = p.gemms[0], &down = p.gemms[1];

  up.weights = e.gate_up, up.k = e.hidden, up.n = e.intermediate;
  up.scales[0] = e.gated ? e.gate_scale : e.up_scale, up.scales[1] = e.up_scale;
  up.biases[0] = e.gated ? e.gate_bias : e.up_bias, up.biases[1] = e.up_bias;
  up.input_scales = e.up_input_scale, up.output_scales = e.down_input_scale;
  up.activated = true, up.gated = e.gated, up.activation = e.activation;
  up.plain =
      e.gated && e.activation.kind == Activation::kSilu && !e.gate_bias && !e.up_bias && !e.w4a4();
  up.out_pitch = packed::units_of(e.intermediate) * gemm::kRowBytes;
  up.out = scratch.take<char>(slots * up.out_pitch);

  down.weights = e.down, down.k = e.intermediate, down.n = e.hidden;
  down.scales[0] = down.scales[1] = e.down_scale;
  down.biases[0] = down.biases[1] = e.down_bias;
  down.input_scales = e.down_input_scale;
  down.plain = !e.down_bias;
  down.in = up.out, down.out_pitch = e.hidden * sizeof(uint16_t);

  up.bias_dtype = down.bias_dtype = DType::kFloat32;
  return p;
}

// Whether the first GEMM reads x only after it has been weighted or rounded.
inline bool prepares_inputs(const MoeParams& p) { return p.w4a4() || p.routes.weigh_inputs; }

// For chunks of up to `tokens`.
inline gemm::Params problem_of(const MoeParams& p, int tokens, gemm::Scratch& scratch) {
  const int64_t routes = int64_t{tokens} * p.routes.fan_out();
  gemm::Params g = chain_of(p, {Groups::kContiguous, nullptr, false, p.routes.experts(), routes},
                            routes, scratch);
  gemm::Routing& routing = g.routing;
  routing.routes = p.routes, routing.out = p.out;
  routing.row_for_each_route = prepares_inputs(p) && !(p.w4a4() && p.same_input);
  routing.row_of_slot = scratch.take<int>(routes);
  routing.slot_of_route = scratch.take<int>(routes);
  g.gemms[1].out = scratch.take<uint16_t>(routes * p.hidden);
  if (prepares_inputs(p))
    g.gemms[0].in = scratch.take<uint16_t>(int64_t{routing.row(tokens, 0)} * p.hidden);
  return g;
}

inline gemm::Params problem_of(const MaskedMoeParams& p, gemm::Scratch& scratch) {
  const int64_t rows = p.groups.total_rows();
  gemm::Params g = chain_of(p, p.groups, rows, scratch);
  g.gemms[0].in = p.w4a4() ? scratch.take<uint16_t>(rows * p.hidden) : p.x;
  g.gemms[1].out = p.out;
  return g;
}

inline size_t scratch_bytes(const MoeParams& p, int tokens) {
  gemm::Scratch scratch;
  problem_of(p, tokens, scratch);
  return scratch.bytes();
}

// Tokens go through in equal chunks, as few as fit the scratch limit.
inline int chunk_tokens(const MoeParams& p) {
  constexpr int kMaxRoutes = 1 << 18;  // every block of the sort reads all of a chunk's
  for (int64_t chunks = ceil_div(p.tokens, kMaxRoutes / p.routes.fan_out());;
       chunks += 1 + chunks / 16) {
    const int tokens = ceil_div(p.tokens, chunks);
    if (tokens == 1 || scratch_bytes(p, tokens) <= kScratchLimit) return tokens;
  }
}

}  // namespace moe::cuda
