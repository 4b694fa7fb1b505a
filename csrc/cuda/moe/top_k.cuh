// One token's top-k, by one warp. Lane l holds experts l, l + 32 and so on in registers.
//
// Picking winners one by one would be a chain of k warp reductions. Instead, the k-th largest of
// the lanes' maxima is a threshold that all winners reach and few others do. Those few are ranked.
#pragma once

#include "cuda/ptx/warp.cuh"
#include "ops/route.h"

namespace moe::cuda {

MOE_DEVICE float sigmoid(float x) { return __fdividef(1, 1 + expf(-x)); }

// As one reduction of integers. Flipping a negative float's other bits orders it as one.
MOE_DEVICE float warp_max(float x) {
  const auto flip = [](int bits) { return bits ^ (bits >> 31 & 0x7FFFFFFF); };
  return bit_cast<float>(flip(__reduce_max_sync(kAllLanes, flip(bit_cast<int>(x)))));
}

template <int kPerLane>
MOE_DEVICE void softmax(float (&x)[kPerLane]) {
  float largest = x[0], sum = 0;
#pragma unroll
  for (const float value : x) largest = fmaxf(largest, value);
  largest = warp_max(largest);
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

struct Choice {
  int expert;
  float weight;
};

// In shared memory.
template <int kPerLane>
struct TopKLists {
  Entry list[kPerLane * kWarpSize];
  float scores[kPerLane * kWarpSize], biased[kPerLane * kWarpSize];
  int winners[kMaxTopK];
};

template <int kPerLane>
class TopK {
 public:
  static_assert(kMaxTopK <= kWarpSize);

  // Starts to load the correction bias, which need not wait for the logits.
  MOE_DEVICE explicit TopK(const RouteParams& p) : p_(p) {
#pragma unroll
    for (int i = 0; i < kPerLane; ++i)
      bias_[i] = expert(i) < p.experts && p.bias ? p.bias[expert(i)] : 0;
  }

  // Gives lane j the j-th choice. logit(i) is that of the lane's i-th expert, if there is one.
  template <typename Logit>
  MOE_DEVICE Choice choose(Logit logit, TopKLists<kPerLane>& lists) const {
    float scores[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) scores[i] = expert(i) < p_.experts ? logit(i) : -INFINITY;
    if (p_.scoring == Scoring::kSoftmax) {
      softmax(scores);
    } else if (p_.scoring == Scoring::kSigmoid) {
#pragma unroll
      for (float& score : scores) score = sigmoid(score);
    } else {
#pragma unroll
      for (float& score : scores) score = sqrt_softplus(score);
    }

    uint32_t keys[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) {
      lists.scores[expert(i)] = scores[i];
      lists.biased[expert(i)] = scores[i] + bias_[i];
      keys[i] = expert(i) < p_.experts ? rank_key(scores[i] + bias_[i]) : kExcluded;
    }
    __syncwarp();
    if (p_.kept_groups < p_.groups) {
      const uint32_t kept = best_groups(p_, lists.biased);
      const float groups_per_expert = __fdividef(p_.groups, p_.experts);
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const int group = (expert(i) + 0.5f) * groups_per_expert;
        if (!(kept >> group % kWarpSize & 1)) keys[i] = kExcluded;
      }
    }

    Entry entries[kPerLane];
#pragma unroll
    for (int i = 0; i < kPerLane; ++i) entries[i] = entry_of(keys[i], expert(i));
    const int my_expert = select(entries, p_.top_k, lists.list, lists.winners);

    const float score = lane_id() < p_.top_k ? lists.scores[my_expert] : 0;
    const float sum = warp_sum(score);
    return {my_expert, p_.weight(score, sum)};
  }

 private:
  static MOE_DEVICE int expert(int i) { return i * kWarpSize + lane_id(); }

  const RouteParams& p_;
  float bias_[kPerLane];
};

}  // namespace moe::cuda
