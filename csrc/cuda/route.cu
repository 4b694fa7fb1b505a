// Top-k routing, a warp for each token. Lane l holds experts l, l + 32 and so on in registers, and
// each winner costs two warp reductions: the best key, then the lowest id that has it.
#include "cuda/launch.cuh"
#include "cuda/ptx.cuh"

namespace moe::cuda {
namespace {

constexpr int kWarps = 4;

MOE_DEVICE float warp_sum(float x) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
    x += __shfl_xor_sync(kAllLanes, x, distance);
  return x;
}

template <int kPerLane>
MOE_DEVICE void softmax(float (&x)[kPerLane]) {
  float largest = x[0], sum = 0;
#pragma unroll
  for (const float value : x) largest = fmaxf(largest, value);
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
    largest = fmaxf(largest, __shfl_xor_sync(kAllLanes, largest, distance));
#pragma unroll
  for (float& value : x) sum += value = expf(value - largest);
  const float inverse = 1 / warp_sum(sum);
#pragma unroll
  for (float& value : x) value *= inverse;
}

// Returns a bit for each group that stays in the race. The lanes are shared out among the groups.
MOE_DEVICE uint32_t best_groups(const RouteParams& p, const float* biased) {
  static_assert(kMaxExpertGroups <= kWarpSize);
  const int shift = __clz(p.groups - 1) - __clz(kWarpSize - 1), lanes = 1 << shift;
  const int group = lane_id() >> shift, size = p.experts / p.groups;
  BestTwo best;
  if (group < p.groups)
    for (int i = lane_id() & (lanes - 1); i < size; i += lanes) best.add(biased[group * size + i]);
  for (int distance = 1; distance < lanes; distance *= 2) {
    const float first = __shfl_xor_sync(kAllLanes, best.first, distance);
    const float second = __shfl_xor_sync(kAllLanes, best.second, distance);
    best.add(first), best.add(second);
  }
  uint32_t key = group < p.groups ? rank_key(best.score(size)) : kOutOfRace, kept = 0;
  for (int i = 0; i < p.kept_groups; ++i) {
    const uint32_t holders = __ballot_sync(kAllLanes, key == __reduce_max_sync(kAllLanes, key));
    const int winner = (__ffs(holders) - 1) >> shift;
    kept |= 1u << winner;
    if (group == winner) key = kOutOfRace;
  }
  return kept;
}

template <typename T, int kPerLane>
__global__ void __launch_bounds__(kWarps* kWarpSize) route_kernel(const RouteParams p) {
  static_assert(kMaxTopK <= kWarpSize);
  __shared__ float all_scores[kWarps][kPerLane * kWarpSize],
      all_biased[kWarps][kPerLane * kWarpSize];
  const int warp = threadIdx.x / kWarpSize;
  const int64_t token = int64_t{blockIdx.x} * kWarps + warp;
  ptx::wait_for_previous_grid();
  ptx::allow_next_grid();
  if (token >= p.tokens) return;

  float scores[kPerLane], bias[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int expert = i * kWarpSize + lane_id();
    const T* logits = static_cast<const T*>(p.logits) + token * p.experts;
    scores[i] = expert < p.experts ? to_float(logits[expert]) : -INFINITY;
    bias[i] = expert < p.experts && p.bias ? p.bias[expert] : 0;
  }
  if (p.scoring == Scoring::kSoftmax) {
    softmax(scores);
  } else if (p.scoring == Scoring::kSigmoid) {
#pragma unroll
    for (float& score : scores) score = __fdividef(1, 1 + expf(-score));
  } else {
#pragma unroll
    for (float& score : scores) score = sqrt_softplus(score);
  }

  uint32_t keys[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    const int expert = i * kWarpSize + lane_id();
    all_scores[warp][expert] = scores[i];
    all_biased[warp][expert] = scores[i] + bias[i];
    keys[i] = expert < p.experts ? rank_key(scores[i] + bias[i]) : kOutOfRace;
  }
  __syncwarp();
  if (p.kept_groups < p.groups) {
    const uint32_t kept = best_groups(p, all_biased[warp]);
    const float groups_per_expert = __fdividef(p.groups, p.experts);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int group = (i * kWarpSize + lane_id() + 0.5f) * groups_per_expert;
      if (!(kept >> group % kWarpSize & 1)) keys[i] = kOutOfRace;
    }
  }

  int my_expert = 0;  // lane j keeps the j-th winner
#pragma unroll 1
  for (int choice = 0; choice < p.top_k; ++choice) {
    uint32_t best = keys[0], expert = lane_id();
#pragma unroll
    for (int i = 1; i < kPerLane; ++i)
      if (keys[i] > best) best = keys[i], expert = i * kWarpSize + lane_id();
    const bool leads = best == __reduce_max_sync(kAllLanes, best);
    const uint32_t winner = __reduce_min_sync(kAllLanes, leads ? expert : kMaxExperts);
    if (lane_id() == choice) my_expert = winner;
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      if (winner == i * kWarpSize + lane_id()) keys[i] = kOutOfRace;
  }

  const float score = lane_id() < p.top_k ? all_scores[warp][my_expert] : 0;
  const float sum = warp_sum(score);
  if (lane_id() < p.top_k) {
    p.ids[token * p.top_k + lane_id()] = my_expert;
    p.weights[token * p.top_k + lane_id()] = p.weight(score, sum);
  }
}

template <typename T, int kPerLane = 2>
void launch(const Launcher& on, const RouteParams& p) {
  if constexpr (kPerLane * kWarpSize < kMaxExperts)
    if (p.experts > kPerLane * kWarpSize) return launch<T, 2 * kPerLane>(on, p);
  on.launch_early(route_kernel<T, kPerLane>, ceil_div(p.tokens, kWarps), kWarps * kWarpSize, 0, p);
}

}  // namespace

void route(const RouteParams& p, Stream stream) {
  const Launcher on(stream);
  with_type(p.dtype, [&](auto type) { launch<decltype(type)>(on, p); });
}

}  // namespace moe::cuda
