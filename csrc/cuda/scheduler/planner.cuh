// What a grid does once each of its blocks has the histogram's counts.
#pragma once

#include "cuda/gemm/gemm.h"
#include "cuda/scheduler/histogram.cuh"
#include "cuda/scheduler/tile_scheduler.h"

namespace moe::cuda {

// Lists the token tiles for the tile scheduler, and zeroes their counters.
template <int kThreads>
MOE_DEVICE void plan_tiles(ThreadGroup<kThreads> threads, Histogram& histogram,
                           const Groups& groups, const StageCosts& costs, Plan* plan,
                           TokenTile* list, int* counters) {
  const int experts = groups.size, tile_tokens = costs.tile_tokens;
  histogram.scan(threads, groups, [&](int tokens) { return ceil_div(tokens, tile_tokens); });
  threads.sync();
  const int tiles = uniform(histogram.work_before[experts]);
#pragma unroll 1
  for (int row = uniform(threadIdx.x / kWarpSize) * gridDim.x + blockIdx.x; row * kWarpSize < tiles;
       row += kThreads / kWarpSize * gridDim.x) {
    // Spare lanes repeat the last tile, so that the warp stays converged.
    const int t = min(row * kWarpSize + lane_id(), tiles - 1);
    const int expert = histogram.expert_with(t, experts), first = histogram.work_before[expert];
    list[t] = histogram.group(expert).tile(t - first, histogram.work_before[expert + 1] - first,
                                           costs.token_step);
    counters[t] = 0;
    __syncwarp();
  }
  if (threadIdx.x == 0 && blockIdx.x == 0) *plan = {tiles, 0};
}

// Zeroes the rows of the output that contiguous groups leave over.
template <int kThreads>
MOE_DEVICE void zero_leftover_rows(ThreadGroup<kThreads>, const Histogram& histogram,
                                   const Groups& groups, const Gemm& gemm) {
  if (groups.layout != Groups::kContiguous) return;
  const int64_t row = gemm.out_pitch / sizeof(uint4), end = groups.capacity * row;
#pragma unroll 1
  for (int64_t first = uniform(histogram.offsets[groups.size]) * row + blockIdx.x * kThreads;
       first < end; first += gridDim.x * kThreads)
    if (first + threadIdx.x < end) static_cast<uint4*>(gemm.out)[first + threadIdx.x] = {};
}

}  // namespace moe::cuda
