// The expert histogram and offsets: how many tokens each expert has, and where they lie. Every
// block computes its own, which is quicker than waiting for another's.
#pragma once

#include "cuda/gemm/pipeline.cuh"
#include "cuda/scheduler/cost_model.h"
#include "ops/groups.h"

namespace moe::cuda {

// The first kThreads of a block.
template <int kThreads>
struct ThreadGroup {
  // How many entries of a histogram each thread scans. The last expert's is followed by the total.
  static constexpr int kExpertsPerThread = max(kMaxExperts / kThreads, 2);

  MOE_DEVICE void sync() const { ptx::named_barrier_sync<kGroupBarrier>(kThreads); }
};

struct Histogram {
  int counts[kMaxGroups + 1], offsets[kMaxGroups + 1];
  int work_before[kMaxGroups + 1];  // the prefix sums of each expert's work, up to the total
  int2 of_warp[kWarpSize];

  MOE_DEVICE TokenGroup group(int expert) const {
    return {expert, offsets[expert], counts[expert]};
  }

  // Fills in the counts from the caller's groups, cut short where the buffer ends.
  template <int kThreads>
  MOE_DEVICE void count(ThreadGroup<kThreads> threads, const Groups& groups) {
#pragma unroll
    for (int i = 0; i < ThreadGroup<kThreads>::kExpertsPerThread; ++i)
      if (const int e = i * kThreads + threadIdx.x; e < groups.size) counts[e] = groups.count(e);
    threads.sync();
    if (groups.layout != Groups::kContiguous) return;
    if (uniform(threadIdx.x) == 0) {
      int64_t before = 0;
#pragma unroll 1
      for (int first = 0; first < groups.size; first += kWarpSize) {
        const int e = first + lane_id();
        const int64_t count = e < groups.size ? counts[e] : 0,
                      end = before + warp_prefix_sum(count);
        if (e < groups.size)
          counts[e] = min(end, groups.capacity) - min(end - count, groups.capacity);
        before = __shfl_sync(kAllLanes, end, kWarpSize - 1);
      }
    }
    threads.sync();
  }

  // Given the counts, fills in the offsets, and the prefix sums of work_of(count). The threads must
  // sync afterwards.
  template <int kThreads, typename Work>
  MOE_DEVICE void scan(ThreadGroup<kThreads> threads, const Groups& groups, Work work_of) {
    constexpr int kExpertsPerThread = ThreadGroup<kThreads>::kExpertsPerThread;
    const int experts = groups.size, slab = groups.layout == Groups::kMasked ? groups.capacity : 0;
    const int warp = uniform(threadIdx.x / kWarpSize), first = threadIdx.x * kExpertsPerThread;
    const int warps = experts / (kWarpSize * kExpertsPerThread) + 1;
    int2 own[kExpertsPerThread], before{};  // slots and work
    if (warp < warps) {
      int2 mine{};
#pragma unroll
      for (int i = 0; i < kExpertsPerThread; ++i) {
        const int tokens = first + i < experts ? counts[first + i] : 0;
        own[i] = {tokens, work_of(tokens)};
        mine.x += own[i].x, mine.y += own[i].y;
      }
      const int2 through{warp_prefix_sum(mine.x), warp_prefix_sum(mine.y)};
      if (lane_id() == kWarpSize - 1) of_warp[warp] = through;
      before = {through.x - mine.x, through.y - mine.y};
    }
    threads.sync();
    if (warp < warps) {
      const int2 earlier = lane_id() < warp ? of_warp[lane_id()] : int2{};
      before.x += __reduce_add_sync(kAllLanes, earlier.x);
      before.y += __reduce_add_sync(kAllLanes, earlier.y);
#pragma unroll
      for (int i = 0; i < kExpertsPerThread; ++i) {
        if (const int e = first + i; e <= experts)
          counts[e] = own[i].x, offsets[e] = slab ? e * slab : before.x, work_before[e] = before.y;
        before.x += own[i].x, before.y += own[i].y;
      }
    }
  }

  // In place of count() and scan(), where each of a few groups has `tokens`.
  MOE_DEVICE void fill_evenly(int groups, int tokens, int work) {
    if (const int e = threadIdx.x; e <= groups)
      counts[e] = e < groups ? tokens : 0, offsets[e] = e * tokens, work_before[e] = e * work;
  }

  // The rows of all groups, and how many have any. By one warp.
  MOE_DEVICE Load load(int experts) const {
    Load mine{};
#pragma unroll 1
    for (int first = 0; first < experts; first += kWarpSize) {
      const int count = counts[min(first + lane_id(), experts)];
      mine.rows += count, mine.groups += count > 0;
    }
    return {__reduce_add_sync(kAllLanes, mine.rows), __reduce_add_sync(kAllLanes, mine.groups)};
  }

  // The expert that has unit `index` of the work, which must exist. By any one thread.
  MOE_DEVICE int expert_with(int index, int experts) const {
    static_assert(kMaxGroups < 2 * kMaxExperts);
    int expert = 0;
#pragma unroll 1
    for (int step = kMaxExperts; step > 0; step /= 2)
      expert += work_before[min(expert + step, experts)] <= index ? step : 0;
    return expert;
  }

  // These searches are by one warp, and give `experts` if they find none.

  // The first expert from `expert` on that has tokens.
  MOE_DEVICE int next_busy(int expert, int experts) const {
    for (; expert < experts; expert += kWarpSize) {
      const int mine = min(expert + lane_id(), experts);
      if (const uint32_t busy = __ballot_sync(kAllLanes, counts[mine] > 0))
        return expert + __ffs(busy) - 1;
    }
    return experts;
  }

  // The expert at `position` of a line on which each unit of work takes `length`.
  MOE_DEVICE int expert_at(int position, int length, int experts) const {
    int ended = 0;
#pragma unroll 4
    for (int first = 1; first <= experts; first += kWarpSize) {
      const int next = first + lane_id();
      ended += (next <= experts) & (work_before[min(next, experts)] * length <= position);
    }
    return __reduce_add_sync(kAllLanes, ended);
  }
};

}  // namespace moe::cuda
