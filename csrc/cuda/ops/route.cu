// Top-k routing, a warp for each token. Lane l holds experts l, l + 32 and so on in registers.
//
// Picking winners one by one would be a chain of k warp reductions. Instead, the k-th largest of
// the lanes' maxima is a threshold that all winners reach and few others do. Those few are ranked.
#include "cuda/ptx/pdl.cuh"
#include "cuda/runtime/launcher.cuh"
#include "ops/route.h"

namespace moe::cuda {
namespace {

constexpr int kWarps = 2;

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

// Returns a bit for each group that may be chosen from. The lanes are shared out among the groups.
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
  const uint32_t key = rank_key(best.score(size));
  int better = 0;
#pragma unroll 8
  for (int other = 0; other < p.groups; ++other) {
    const uint32_t theirs = __shfl_sync(kAllLanes, key, other << shift);
    better += theirs > key || (theirs == key && other < group);
  }
  return __reduce_or_sync(kAllLanes, group < p.groups && better < p.kept_groups ? 1u << group : 0);
}

// Orders experts by key, then by lower id. No two are equal.
using Entry = uint64_t;
MOE_DEVICE Entry entry_of(uint32_t key, uint32_t expert) { return Entry{key} << 32 | ~expert; }
MOE_DEVICE int expert_of(Entry entry) { return ~static_cast<uint32_t>(entry); }

// How many of the first `count` in `list` are greater.
MOE_DEVICE int rank_in(const Entry* list, int count, Entry entry) {
  int rank = 0;
#pragma unroll 8
  for (int i = 0; i < count; ++i) rank += list[i] > entry;
  return rank;
}

// Gives lane j the j-th best expert. `list` has room for all the entries.
template <int kPerLane>
MOE_DEVICE int select(const Entry (&entries)[kPerLane], int top_k, Entry* list, int* winners) {
  Entry best = entries[0];
#pragma unroll
  for (const Entry entry : entries) best = max(best, entry);
  list[lane_id()] = best;
  __syncwarp();
  const int kth = __ffs(__ballot_sync(kAllLanes, rank_in(list, kWarpSize, best) == top_k - 1)) - 1;
  const Entry threshold = max(__shfl_sync(kAllLanes, best, kth), entry_of(kExcluded, 0) + 1);
  __syncwarp();

  int count = 0;
#pragma unroll
  for (const Entry entry : entries) {
    const uint32_t reaching = __ballot_sync(kAllLanes, entry >= threshold);
    if (entry >= threshold) list[count + __popc(reaching & ((1u << lane_id()) - 1))] = entry;
    count += __popc(reaching);
  }
  __syncwarp();
  for (int i = lane_id(); i < count; i += kWarpSize)
    if (const int rank = rank_in(list, count, list[i]); rank < top_k)
      winners[rank] = expert_of(list[i]);
  __syncwarp();
  return winners[min(lane_id(), top_k - 1)];
}

template <typename T, int kPerLane>
__global__ void __launch_bounds__(kWarps* kWarpSize) route_kernel(const RouteParams p) {
  static_assert(kMaxTopK <= kWarpSize);
  struct Lists {
    Entry list[kPerLane * kWarpSize];
    float scores[kPerLane * kWarpSize], biased[kPerLane * kWarpSize];
    int winners[kMaxTopK];
  };
  __shared__ Lists of_warp[kWarps];
  const int warp = threadIdx.x / kWarpSize;
  Lists& mine = of_warp[warp];
  const int64_t token = int64_t{blockIdx.x} * kWarps + warp;
  ptx::pdl_wait();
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
    mine.scores[expert] = scores[i];
    mine.biased[expert] = scores[i] + bias[i];
    keys[i] = expert < p.experts ? rank_key(scores[i] + bias[i]) : kExcluded;
  }
  __syncwarp();
  if (p.kept_groups < p.groups) {
    const uint32_t kept = best_groups(p, mine.biased);
    const float groups_per_expert = __fdividef(p.groups, p.experts);
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      const int group = (i * kWarpSize + lane_id() + 0.5f) * groups_per_expert;
      if (!(kept >> group % kWarpSize & 1)) keys[i] = kExcluded;
    }
  }

  Entry entries[kPerLane];
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) entries[i] = entry_of(keys[i], i * kWarpSize + lane_id());
  const int my_expert = select(entries, p.top_k, mine.list, mine.winners);

  const float score = lane_id() < p.top_k ? mine.scores[my_expert] : 0;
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
  on.launch_pdl(route_kernel<T, kPerLane>, ceil_div(p.tokens, kWarps), kWarps * kWarpSize, 0, p);
}

}  // namespace

void route(const RouteParams& p, Stream stream) {
  const Launcher on(stream);
  with_type(p.dtype, [&](auto type) { launch<decltype(type)>(on, p); });
}

}  // namespace moe::cuda
