// Sorts the routes by expert, and plans the GEMMs for what it finds.
//
// Each block places one slice of the routes. It counts all the others too, which costs less than
// talking to the other blocks. The order within an expert is left to the atomics: a token's result
// does not depend on its slot.
#pragma once

#include <algorithm>

#include "cuda/gemm/params.h"
#include "cuda/ptx.cuh"
#include "params.h"

namespace moe::cuda {

constexpr int kSortThreads = 1024;  // at most
constexpr int kSortedPerThread = 2;
constexpr int kExpertsPerThread = 2;

struct SortParams {
  Routes routes;
  int64_t first_token;
  int tokens;
  int tile_tokens, gemm_blocks;
  int* token_of_slot;
  int* slot_of_route;  // -1 if the expert is not here
  gemm::Params gemm;
};

// Slots and tiles, scanned together.
struct Share {
  int slots, tiles;
  MOE_DEVICE Share operator+(Share other) const {
    return {slots + other.slots, tiles + other.tiles};
  }
};

struct Scan {
  Share before, total;
};

MOE_DEVICE Scan scan_block(Share mine) {
  __shared__ Share of_warp[kWarpSize];
  const int warp = threadIdx.x / kWarpSize;
  Share through = mine;
#pragma unroll
  for (int distance = 1; distance < kWarpSize; distance *= 2) {
    const Share lower{__shfl_up_sync(kAllLanes, through.slots, distance),
                      __shfl_up_sync(kAllLanes, through.tiles, distance)};
    if (lane_id() >= distance) through = through + lower;
  }
  if (lane_id() == kWarpSize - 1) of_warp[warp] = through;
  __syncthreads();
  const auto sum_of_warps = [&](int count) {
    const Share share = lane_id() < count ? of_warp[lane_id()] : Share{};
    return Share{__reduce_add_sync(kAllLanes, share.slots),
                 __reduce_add_sync(kAllLanes, share.tiles)};
  };
  return {sum_of_warps(warp) + Share{through.slots - mine.slots, through.tiles - mine.tiles},
          sum_of_warps(blockDim.x / kWarpSize)};
}

// A warp weighs one candidate in each lane, and returns the cheapest.
MOE_DEVICE gemm::Cut choose_cut(gemm::Cut mine, gemm::Extent extent, gemm::Load load) {
  static_assert(gemm::kCandidateCuts == kWarpSize);
  const uint32_t cost = bit_cast<uint32_t>(gemm::cost_of(mine, extent, load));
  // A positive float orders like its bits. The lowest five make room for the lane.
  const int best =
      __reduce_min_sync(kAllLanes, cost / kWarpSize * kWarpSize + lane_id()) % kWarpSize;
  const auto pick = [&](int value) { return __shfl_sync(kAllLanes, value, best); };
  return {pick(mine.splits), pick(mine.split_stages), pick(mine.item_passes), pick(mine.items)};
}

// Adds ids [begin, end) to the counts.
template <typename Id>
MOE_DEVICE void count_ids(const Routes& routes, const Id* ids, int begin, int end, int* counts) {
  constexpr int kInFlight = 8;
#pragma unroll 1
  for (int first = begin + threadIdx.x; first < end; first += kInFlight * kSortThreads) {
    Id loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      loaded[i] = first + i * kSortThreads < end ? __ldcg(ids + first + i * kSortThreads) : -1;
#pragma unroll
    for (const Id id : loaded)
      if (const int expert = routes.local(id); expert >= 0) atomicAdd(&counts[expert], 1);
  }
  __syncthreads();
}

// Few threads start sooner. A grid of several blocks has kSortThreads in each.
inline int sort_threads(int ids, int experts) {
  static_assert(kSortThreads * kExpertsPerThread >= kMaxExperts + kMaxSharedExperts);
  const int needed = greater(ceil_div(ids, kSortedPerThread), ceil_div(experts, kExpertsPerThread));
  return std::clamp(round_up(needed, kWarpSize), gemm::kChain * kWarpSize, kSortThreads);
}

template <typename Id>
__global__ void __launch_bounds__(kSortThreads, 1)
    sort_kernel(const __grid_constant__ SortParams p) {
  __shared__ int counts[kMaxExperts + kMaxSharedExperts],
      first_slots[kMaxExperts + kMaxSharedExperts];
  const Routes& routes = p.routes;
  const int experts = routes.experts(), threads = blockDim.x, warp = threadIdx.x / kWarpSize;
  const Id* const ids = static_cast<const Id*>(routes.ids) + p.first_token * routes.top_k;
  const int all = p.tokens * routes.top_k;
  const int begin = blockIdx.x * threads * kSortedPerThread,
            end = begin + threads * kSortedPerThread;
  ptx::wait_for_previous_grid();
  ptx::allow_next_grid();

  Id my_ids[kSortedPerThread];
#pragma unroll
  for (int i = 0; i < kSortedPerThread; ++i) {
    const int at = begin + i * threads + threadIdx.x;
    my_ids[i] = at < all ? __ldcg(ids + at) : -1;
  }
#pragma unroll 1
  for (int e = threadIdx.x; e < experts; e += threads) counts[e] = e < routes.routed ? 0 : p.tokens;
  const gemm::Extent extent = p.gemm.gemms[warp % gemm::kChain].extent;
  const gemm::Cut candidate = gemm::candidate_cut(extent, lane_id());
  __syncthreads();
  if (begin > 0) count_ids(routes, ids, 0, begin, counts);
  int my_experts[kSortedPerThread], my_ranks[kSortedPerThread];
#pragma unroll
  for (int i = 0; i < kSortedPerThread; ++i)
    if ((my_experts[i] = routes.local(my_ids[i])) >= 0)
      my_ranks[i] = atomicAdd(&counts[my_experts[i]], 1);
  __syncthreads();
  if (end < all) count_ids(routes, ids, end, all, counts);

  int tokens[kExpertsPerThread];
  Share shares[kExpertsPerThread], mine{};
#pragma unroll
  for (int i = 0; i < kExpertsPerThread; ++i) {
    const int expert = threadIdx.x * kExpertsPerThread + i;
    tokens[i] = expert < experts ? counts[expert] : 0;
    shares[i] = {round_up(tokens[i], gemm::kOctet), gemm::tiles_of(tokens[i], p.tile_tokens)};
    mine = mine + shares[i];
  }
  auto [before, total] = scan_block(mine);
#pragma unroll
  for (int i = 0; i < kExpertsPerThread; ++i) {
    const int expert = threadIdx.x * kExpertsPerThread + i;
    if (expert < experts) first_slots[expert] = before.slots;
#pragma unroll 1
    for (int t = blockIdx.x; t < shares[i].tiles; t += gridDim.x) {
      p.gemm.tiles[before.tiles + t] =
          gemm::tile_of(expert, before.slots, tokens[i], shares[i].tiles, t);
      p.gemm.finished_warps[before.tiles + t] = 0;
    }
    before = before + shares[i];
  }
  __syncthreads();

#pragma unroll
  for (int i = 0; i < kSortedPerThread; ++i) {
    const uint32_t at = begin + i * threads + threadIdx.x;
    if (at >= all) break;
    const int token = at / routes.top_k, choice = at % routes.top_k;
    const auto place = [&](int choice, int slot) {
      p.slot_of_route[token * routes.fan_out() + choice] = slot;
      if (slot >= 0) p.token_of_slot[slot] = token;
    };
    place(choice, my_experts[i] >= 0 ? first_slots[my_experts[i]] + my_ranks[i] : -1);
#pragma unroll 1
    for (int s = choice; s < routes.shared; s += routes.top_k)
      place(routes.top_k + s, first_slots[routes.routed + s] + token);
  }

  if (blockIdx.x > 0 || warp >= gemm::kChain) return;
  const gemm::Load load{total.tiles, total.slots / gemm::kOctet, p.tile_tokens, p.gemm_blocks};
  const gemm::Cut cut = choose_cut(candidate, extent, load);
  static_assert(gemm::kPanelWarps * sizeof(int) == sizeof(int4));
  if (cut.splits > 1)
    for (int i = lane_id(); i < load.tiles * extent.panels; i += kWarpSize)
      reinterpret_cast<int4*>(p.gemm.gemms[warp].arrivals)[i] = {};
  if (lane_id() == 0) p.gemm.plan->cuts[warp] = cut;
  if (threadIdx.x == 0) {
    p.gemm.plan->tiles = load.tiles;
    p.gemm.plan->octets = load.octets;
    *p.gemm.next_ticket = 0;
  }
}

}  // namespace moe::cuda
