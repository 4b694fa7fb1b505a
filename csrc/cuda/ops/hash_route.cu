// Hash routing: a warp for each token, and a lane for each of its experts.
#include "cuda/moe/top_k.cuh"
#include "cuda/ptx/pdl.cuh"
#include "cuda/runtime/launcher.cuh"
#include "ops/hash_route.h"

namespace moe::cuda {
namespace {

constexpr int kWarps = 4;

// Every lane must call this, since a softmax takes the whole row.
MOE_DEVICE float score_of(const RouteParams& p, int64_t token, int expert) {
  const auto logit = [&](int i) { return load_float(p.logits, p.dtype, token * p.experts + i); };
  if (p.scoring == Scoring::kSigmoid) return sigmoid(logit(expert));
  if (p.scoring == Scoring::kSqrtSoftplus) return sqrt_softplus(logit(expert));
  float largest = -INFINITY, sum = 0;
  for (int i = lane_id(); i < p.experts; i += kWarpSize) largest = fmaxf(largest, logit(i));
  largest = warp_max(largest);
  for (int i = lane_id(); i < p.experts; i += kWarpSize) sum += expf(logit(i) - largest);
  return expf(logit(expert) - largest) / warp_sum(sum);
}

__global__ void __launch_bounds__(kWarps* kWarpSize) hash_route_kernel(const HashRouteParams p) {
  static_assert(kMaxTopK <= kWarpSize);
  const RouteParams& r = p.route;
  const int64_t token = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  ptx::pdl_wait();
  if (token >= r.tokens) return;

  const int expert = lane_id() < r.top_k ? p.expert(token, lane_id()) : -1;
  const float score = score_of(r, token, max(expert, 0));
  const float sum = warp_sum(expert < 0 ? 0 : score);
  if (lane_id() < r.top_k) {
    r.ids[token * r.top_k + lane_id()] = expert;
    r.weights[token * r.top_k + lane_id()] = expert < 0 ? 0 : r.weight(score, sum);
  }
}

}  // namespace

void hash_route(const HashRouteParams& p, Stream stream) {
  Launcher(stream).launch_pdl(hash_route_kernel, ceil_div(p.route.tokens, kWarps),
                              kWarps * kWarpSize, 0, p);
}

}  // namespace moe::cuda
