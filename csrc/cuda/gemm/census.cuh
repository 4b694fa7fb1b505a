// How many tokens each expert has, and where they lie. Every block takes its own census.
#pragma once

#include "cuda/gemm/problem.h"
#include "cuda/ptx.cuh"

namespace moe::cuda::gemm {

enum NamedBarrier { kOfBlock = 1, kOfTeam };

// The first threads of a block, which take its census.
struct Team {
  int threads;

  MOE_DEVICE void sync() const { ptx::sync<kOfTeam>(threads); }
};

struct Census {
  int counts[kMaxGroups + 1], first_slots[kMaxGroups + 1];
  int work_before[kMaxGroups + 1];  // an expert, in the planner's own unit. The total comes last
  int2 of_warp[kWarpSize];

  MOE_DEVICE Group group(int expert) const { return {expert, first_slots[expert], counts[expert]}; }

  // Fills in the counts from the caller's.
  MOE_DEVICE void count(Team team, const Groups& groups) {
#pragma unroll
    for (int i = 0; i < kExpertsPerThread; ++i)
      if (const int e = i * team.threads + threadIdx.x; e < groups.size)
        counts[e] = groups.count(e);
    team.sync();
    if (groups.layout != Groups::kContiguous) return;
    if (uniform(threadIdx.x) == 0) {
      int64_t before = 0;
#pragma unroll 1
      for (int first = 0; first < groups.size; first += kWarpSize) {
        const int e = first + lane_id();
        const int64_t count = e < groups.size ? counts[e] : 0,
                      end = before + warp_prefix_sum(count);
        if (e < groups.size)
          counts[e] = lesser(end, groups.capacity) - lesser(end - count, groups.capacity);
        before = __shfl_sync(kAllLanes, end, kWarpSize - 1);
      }
    }
    team.sync();
  }

  // Given the counts, lays the groups out and adds up work_of(count). The team must sync
  // afterwards.
  template <typename Work>
  MOE_DEVICE void lay_out(Team team, const Groups& groups, Work work_of) {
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
    team.sync();
    if (warp < warps) {
      const int2 earlier = lane_id() < warp ? of_warp[lane_id()] : int2{};
      before.x += __reduce_add_sync(kAllLanes, earlier.x);
      before.y += __reduce_add_sync(kAllLanes, earlier.y);
#pragma unroll
      for (int i = 0; i < kExpertsPerThread; ++i) {
        if (const int e = first + i; e <= experts)
          counts[e] = own[i].x, first_slots[e] = slab ? e * slab : before.x,
          work_before[e] = before.y;
        before.x += own[i].x, before.y += own[i].y;
      }
    }
  }

  // In place of count() and lay_out(), where each of a few groups has `tokens`.
  MOE_DEVICE void lay_out_evenly(int groups, int tokens, int work) {
    if (const int e = threadIdx.x; e <= groups)
      counts[e] = e < groups ? tokens : 0, first_slots[e] = e * tokens, work_before[e] = e * work;
  }

  // The rows of all groups, and how many have any. By one warp.
  MOE_DEVICE Load load(int experts) const {
    Load mine{};
#pragma unroll 1
    for (int first = 0; first < experts; first += kWarpSize) {
      const int count = counts[lesser(first + lane_id(), experts)];
      mine.rows += count, mine.groups += count > 0;
    }
    return {__reduce_add_sync(kAllLanes, mine.rows), __reduce_add_sync(kAllLanes, mine.groups)};
  }

  // The searches are by one warp, and give `experts` if they find none.

  // The first expert from `expert` on that has tokens.
  MOE_DEVICE int next_busy(int expert, int experts) const {
    for (; expert < experts; expert += kWarpSize) {
      const int mine = lesser(expert + lane_id(), experts);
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
      ended += (next <= experts) & (work_before[lesser(next, experts)] * length <= position);
    }
    return __reduce_add_sync(kAllLanes, ended);
  }
};

}  // namespace moe::cuda::gemm
