// The GEMV kernel's scheduler: the routes that lead to an expert here, and the rounds in which a
// block multiplies them. Those of the first GEMM come first, and then each token's of the second.
#pragma once

#include "cuda/kernels/gemv/operands.cuh"
#include "cuda/kernels/gemv/ring.cuh"
#include "cuda/moe/top_k.cuh"

namespace moe::cuda {

// One round, as a quad of threads takes it.
struct GemvRound {
  int gemm;
  int token, index;          // in the second GEMM: the round counts from the token's first
  int quads, slices, steps;  // of the whole block
  int route, quad;
  bool inside;                 // there is such a quad
  float global_scale, factor;  // the first is of row threadIdx.x % 4
  QuadOperand operand;
};

// In shared memory.
class GemvSchedule {
 public:
  // As one of the GEMMs sees it.
  struct alignas(16) Route {
    int expert;
    uint32_t operand;  // the address of its input
    float factor, weight;
  };

  // By one warp, with a lane for each route. choice_of(token, choice) gives its place in the pack
  // and its weight.
  template <typename ChoiceOf>
  MOE_DEVICE void list_routes(const GemvParams& p, const GemvOperands& operands,
                              ChoiceOf choice_of) {
    const Routing& routing = p.problem.routing;
    const int fan_out = routing.routes.fan_out();
    const int token = min(small_div(lane_id(), fan_out), routing.tokens - 1),
              choice = min(lane_id() - token * fan_out, fan_out - 1);
    const Choice route = choice_of(token, choice);
    // While the ids load, each lane works out the split for another number of routes.
    const QuadSplit up =
        QuadSplit::of((lane_id() + 1) * p.config.route_quads, gridDim.x, p.config.quad_step);

    const bool here = lane_id() < routing.tokens * fan_out && route.expert >= 0;
    const uint32_t all = __ballot_sync(kAllLanes, here);
    const auto before = [&](int lane) { return __popc(all & __funnelshift_lc(~0u, 0, lane)); };
    if (lane_id() <= kMaxGemvTokens) first_route_[lane_id()] = before(lane_id() * fan_out);
    if (lane_id() == max(__popc(all) - 1, 0)) up_ = up;
    if (!here) return;

    const int index = before(lane_id());
    const char* const inputs[] = {operands.input(routing.row(token, choice)),
                                  operands.activations(operands.of_route(index))};
#pragma unroll
    for (int g = 0; g < kMaxGemms; ++g) {
      const float* const scales = p.problem.gemms[g].input_scales;
      const float factor = kDequantDivisor * (scales ? scales[route.expert] : 1);
      routes_[g][index] = {route.expert, ptx::shared_address(inputs[g]),
                           g ? factor * route.weight : factor, route.weight};
    }
  }

  MOE_DEVICE int routes() const { return first_route_[kMaxGemvTokens]; }
  MOE_DEVICE int first_route(int token) const { return first_route_[token]; }
  MOE_DEVICE const Route& route(int index) const { return routes_[0][index]; }
  MOE_DEVICE int up_rounds() const { return uniform(up_.rounds); }

  // By all threads. The first GEMM's rounds are those of `share`, and the second's this block's.
  MOE_DEVICE GemvRound round(const GemvParams& p, const GemvOperands& operands, int index,
                             int share, QuadWeights& weights) const {
    const int down_index = index - up_rounds();
    GemvRound r{down_index >= 0};
    const Gemm& gemm = p.problem.gemms[r.gemm];
    const QuadSplit split = r.gemm ? p.config.down : up_;
    const int slice = small_div(threadIdx.x / 4, split.quads),
              quad = threadIdx.x / 4 - slice * split.quads;
    int first = slice, stride = split.slices;  // of its k-tiles
    r.quads = split.quads, r.slices = split.slices;
    if (r.gemm) {
      r.token = small_div(down_index, split.rounds), r.index = down_index - r.token * split.rounds;
      r.quad = (r.index * gridDim.x + blockIdx.x) * split.quads + quad;
      r.inside = 4 * r.quad < gemm.weights.n;
      // The token's routes share out the slices.
      const int routes = first_route_[r.token + 1] - first_route_[r.token];
      stride = small_div(split.slices, max(routes, 1)), r.slices = routes * stride;
      const int later = small_div(slice, stride);
      r.route = first_route_[r.token] + later, first -= later * stride;
    } else {
      r.quad = (index * gridDim.x + share) * split.quads + quad;
      r.route = p.config.by_route_quads.divide(r.quad), r.quad -= r.route * p.config.route_quads;
      r.inside = r.route < routes();
    }

    const bool active = r.inside && slice < r.slices;
    const Route route =
        active ? routes_[r.gemm][r.route] : Route{0, ptx::shared_address(operands.input(0))};
    const uint32_t mine = active ? r.quad : 0, expert = route.expert;
    weights = QuadWeights::of(
        gemm.weights.tiles + ((expert * gemm.n_tiles + mine / kQuads) * gemm.k_tiles + first),
        mine % kQuads, stride, active ? gemm.k_tiles - first : 0);
    r.operand = QuadOperand(route.operand, first, stride, active ? gemm.k_tiles : 1);
    r.steps = small_ceil_div(gemm.k_tiles, stride);
    r.global_scale = global_scale_of(gemm.weights, expert, 4 * mine, threadIdx.x % 4);
    r.factor = route.factor;
    return r;
  }

 private:
  Route routes_[kMaxGemms][kMaxGemvRoutes];
  int first_route_[kMaxGemvTokens + 1];  // of each token
  QuadSplit up_;
};

}  // namespace moe::cuda
