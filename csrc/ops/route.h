// The router: its GEMM, and the top-k choice of experts from the logits.
#pragma once

#include "common/limits.h"
#include "common/numbers.h"

namespace moe {

struct RouterLogitsParams {
  const void* x;       // [tokens, hidden]
  const void* weight;  // [experts, hidden]
  DType x_dtype, weight_dtype;
  const float* bias;  // [experts], or null
  float* logits;      // [tokens, experts]
  int64_t tokens;
  int experts, hidden;
  bool route_follows;  // the next kernel in the stream is route(), which may therefore start early
  bool batch_invariant;  // a token's bits depend on that token alone
};

enum class Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };

// out[token] = sigmoid(x[token] . weight)
struct GateParams {
  const void *x, *weight;  // [tokens, hidden] and [hidden]
  DType x_dtype, weight_dtype;
  int hidden;
  float* out;
};

struct RouteParams {
  const void* logits;  // [tokens, experts]
  DType dtype;
  const float* bias;  // [experts], or null
  int32_t* ids;       // [tokens, top_k]
  float* weights;     // the same
  int64_t tokens;
  int experts, top_k, groups, kept_groups;
  Scoring scoring;
  bool renormalize;
  float scaling;

  // These two are for a block on a GPU, whose kernel before route() is router_logits().
  // The next kernel may start early if it is ours, and at once if it needs nothing of the routing.
  enum Next { kUnknown, kOurs, kIndependent } next;
  GateParams gate;  // of the shared experts, computed on the way unless its `out` is null

  // The weight of a chosen expert, given the sum of the chosen scores.
  MOE_INLINE float weight(float score, float sum) const {
    return (renormalize ? score / (sum + 1e-20f) : score) * scaling;
  }
};

// Beyond 20, softplus(x) is x in float32, long before exp overflows.
MOE_INLINE float sqrt_softplus(float x) { return sqrtf(x > 20 ? x : log1pf(expf(x))); }

// Orders scores as unsigned integers. NaN ranks last, yet above kExcluded, so a row of NaN still
// gets distinct ids.
constexpr uint32_t kExcluded = 0;
MOE_INLINE uint32_t rank_key(float score) {
  if (score != score) return kExcluded + 1;
  const uint32_t bits = bit_cast<uint32_t>(score + 0.f);  // -0 becomes 0
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

// A group of experts is ranked by the sum of its two best scores. NaN is passed over.
struct BestTwo {
  float first = -INFINITY, second = -INFINITY;

  MOE_INLINE void add(float score) {
    second = max(second, min(score, first));
    first = max(first, score);
  }
  MOE_INLINE float score(int group_size) const { return group_size > 1 ? first + second : first; }
};

namespace cpu {
MOE_EXPORT void router_logits(const RouterLogitsParams& p);
MOE_EXPORT void route(const RouteParams& p);
}  // namespace cpu

namespace cuda {
MOE_EXPORT void router_logits(const RouterLogitsParams& p, Stream stream);
MOE_EXPORT void route(const RouteParams& p, Stream stream);
}  // namespace cuda

}  // namespace moe
