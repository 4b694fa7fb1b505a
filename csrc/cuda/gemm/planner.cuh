// What a grid does for a problem once each of its blocks has the counts.
#pragma once

#include "cuda/gemm/census.cuh"

namespace moe::cuda::gemm {

// Lists the wide kernel's tiles, and zeroes its counters.
MOE_DEVICE void plan_tiles(Team team, const Params& p, Census& census, int tile_tokens) {
  const int experts = p.groups.size;
  census.lay_out(team, p.groups, [&](int tokens) { return ceil_div(tokens, tile_tokens); });
  team.sync();
  const int tiles = uniform(census.work_before[experts]), warps = team.threads / kWarpSize;
#pragma unroll 1
  for (int t = uniform(threadIdx.x / kWarpSize) * gridDim.x + blockIdx.x; t < tiles;
       t += warps * gridDim.x) {
    const int expert = census.expert_at(t, 1, experts), first = census.work_before[expert];
    const Tile tile = census.group(expert).tile(t - first, census.work_before[expert + 1] - first);
    if (lane_id() == 0) p.tiles[t] = tile, p.stored_panels[t] = 0;
  }
  if (threadIdx.x == 0 && blockIdx.x == 0) *p.plan = {tiles, 0};
}

// The rows that contiguous groups leave over.
MOE_DEVICE void zero_leftover_rows(Team team, const Params& p, const Census& census) {
  if (p.groups.layout != Groups::kContiguous) return;
  const int64_t row = p.gemms[0].out_pitch / sizeof(uint4), end = p.groups.capacity * row;
#pragma unroll 1
  for (int64_t first = uniform(census.first_slots[p.groups.size]) * row + blockIdx.x * team.threads;
       first < end; first += gridDim.x * team.threads)
    if (first + threadIdx.x < end) static_cast<uint4*>(p.gemms[0].out)[first + threadIdx.x] = {};
}

}  // namespace moe::cuda::gemm
