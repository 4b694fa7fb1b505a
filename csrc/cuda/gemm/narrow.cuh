// The kernel for few tokens an expert: sort, both GEMMs and sum in one cooperative launch.
//
//   warps 0-15   the census, then four consumer warp groups
//   warp  16     opening the grid; publishing what the first GEMM has staged
//   warp  17     the block's share as items, and their weights
//   warps 18-19  tokens
//
// A block starts as soon as it has counted the routes for itself. What other blocks prepare
// meanwhile, zeroed counters and blank words, is needed later and awaited there, at `opened`.
#pragma once

#include <cooperative_groups.h>

#include "cuda/gemm/choice.h"
#include "cuda/gemm/consumers.cuh"
#include "cuda/gemm/launch.h"
#include "cuda/gemm/planner.cuh"
#include "cuda/gemm/prefetch.cuh"
#include "cuda/gemm/producers.cuh"
#include "cuda/moe/marks.cuh"
#include "cuda/moe/sum.cuh"

namespace moe::cuda::gemm {

template <typename Blocking>
struct NarrowShared {
  Census census;
  bool yields;                                      // to the wide kernel
  int rows[kGatherWarps][NarrowSm90::kTileTokens];  // of the input, for the tile being gathered
  Pipeline<Blocking> pipeline;                      // the marks follow its last stage
};

// By one warp.
template <typename Blocking>
MOE_DEVICE Share find_share(const Params& p, const Census& census, Extent extent) {
  const int size = p.sharing.size(census.work_before[p.groups.size], extent);
  const int begin = blockIdx.x * size, stages = extent.passes * extent.units;
  const int expert = census.expert_at(begin, stages, p.groups.size);
  const Group group = census.group(expert);
  return begin_share(size, expert, begin - census.work_before[expert] * stages,
                     p.costs.of_stage(group.tokens, group.tiles(Blocking::kTileTokens)));
}

// A barrier of the grid, met by one warp of each block. It shares grid.sync()'s word, the only one
// that is known to be zeroed, and so its rule: the arrivals add up to a flip of the top bit.
MOE_DEVICE void meet_grid() {
  int* const word =
      reinterpret_cast<int*>(&cooperative_groups::details::get_grid_workspace()->barrier);
  const int before = ptx::warp_add(word, blockIdx.x ? 1 : 0x80000000 - (gridDim.x - 1));
  while (__any_sync(kAllLanes, (ptx::load_acquire(word) ^ before) >= 0)) continue;
}

// The grid fills an array, with one warp of each block.
template <typename Word>
MOE_DEVICE void fill(Word* words, int count, Word word) {
#pragma unroll 1
  for (int first = blockIdx.x * kWarpSize; first < count; first += gridDim.x * kWarpSize)
    if (first + lane_id() < count) __stcg(words + first + lane_id(), word);
}

// One warp prepares what the other blocks will wait on, and meets them.
template <typename Blocking>
MOE_DEVICE void open_grid(const Params& p, NarrowShared<Blocking>& shared) {
  const Census& census = shared.census;
#pragma unroll 1
  for (int g = 0; g < p.chain; ++g) {
    const Extent extent = p.gemms[g].extent;
    Share share = find_share<Blocking>(p, census, extent);
    // If a share begins inside a pass, this block is a helper.
    if (uniform(share.expert == p.groups.size || share.stage % extent.units == 0)) continue;
    const Item item = take_item<Blocking>(share, census.group(share.expert), p.costs, extent);
    Relay<Blocking>(p, p.gemms[g]).blank(uniform(item.tile.tokens));
  }
  __syncwarp();
  if (lane_id() == 0) shared.pipeline.blanked.arrive();
  if (p.contested) fill(reinterpret_cast<int*>(p.plan), sizeof(Plan) / sizeof(int), 0);
  fill(p.stored_panels, p.groups.size, 0);
  if (p.routing.blank_products)
    fill(static_cast<uint4*>(p.gemms[1].out),
         uniform(census.first_slots[p.groups.size]) * (p.gemms[1].n / kSumVector),
         {kBlank, kBlank, kBlank, kBlank});
  meet_grid();
  if (lane_id() == 0) shared.pipeline.opened.arrive();
}

// One warp walks the block's share of each GEMM.
template <typename Blocking>
MOE_DEVICE void stream_shares(const Params& p, NarrowShared<Blocking>& shared, Pending lone_id) {
  Pipeline<Blocking>& pipeline = shared.pipeline;
  Cursor item_at{kItems}, stage_at{p.stages};
  Pace pace;
#pragma unroll 1
  for (int g = 0; g < p.chain; ++g) {
    const Extent extent = p.gemms[g].extent;
    Share share = find_share<Blocking>(p, shared.census, extent);
#pragma unroll 1
    while (uniform(share.left > 0 && share.expert < p.groups.size)) {
      const Group group = shared.census.group(share.expert);
      const int tiles = group.tiles(Blocking::kTileTokens);
      if (uniform(share.stage == tiles * extent.passes * extent.units)) {
        share.expert = shared.census.next_busy(uniform(share.expert) + 1, p.groups.size),
        share.stage = 0;
        continue;
      }
      Item item = take_item<Blocking>(share, group, p.costs, extent);
      item.gemm = g;
      item.quota = tiles * p.gemms[0].extent.panels;
      if (p.routing.lone) {
        // The shuffle comes first, or the compiler would wait for the id before the loops.
        item.tile.expert = lone_id.in_lane(share.expert).expert(p.routing.routes, share.expert);
        if (uniform(item.tile.expert) < 0) continue;
      }
      pipeline.post(item, item_at);
      load_weights(p, pipeline, stage_at, pace, item, [](int) {});
    }
  }
  pipeline.post_end(item_at);
}

// Two warps fetch the tokens of each item.
template <typename Blocking>
MOE_DEVICE void load_tokens(const Params& p, NarrowShared<Blocking>& shared, const Marks& marks,
                            int* rows) {
  Pipeline<Blocking>& pipeline = shared.pipeline;
  Cursor at{p.stages};
  pipeline.for_each_item([&](const Item& item, Cursor) {
    if (uniform(item.gemm) > 0) return pipeline.opened.sleep(0), copy_staged(p, pipeline, at, item);
    const Tile& tile = item.tile;
    if (p.routing.mark_words)
      marks.list(tile.expert, tile.first_slot - shared.census.first_slots[tile.expert], tile.tokens,
                 rows);
    gather_rows(p, pipeline, at, item, [&](int token) {
      return p.routing.lone ? p.routing.row(0, tile.first_slot) : rows[token];
    });
  });
}

// The consumers take the census, and plan for the wide kernel if it turns out to be the faster.
template <typename Blocking>
MOE_DEVICE void take_census(Team team, const Params& p, NarrowShared<Blocking>& shared,
                            const Marks& marks) {
  Census& census = shared.census;
  const auto work_of = [&](int tokens) {
    const int tiles = ceil_div(tokens, Blocking::kTileTokens);
    return tiles * p.costs.of_stage(tokens, tiles);
  };
  if (p.routing.mark_words)
    marks.mark(team, census.counts);
  else if (p.groups.layout == Groups::kDense)
    return census.lay_out_evenly(p.groups.size, p.groups.capacity, work_of(p.groups.capacity));
  else
    census.count(team, p.groups);
  census.lay_out(team, p.groups, work_of);
  if (!p.contested) return;
  ptx::allow_next_grid();
  team.sync();
  const bool yields = !uniform(p.contest.narrow_wins(census.load(p.groups.size)));
  if (uniform(threadIdx.x) == 0) shared.yields = yields;
  if (yields) team.sync(), plan_tiles(team, p, census, p.contest.wide.tile_tokens);
}

// Returns whether this kernel does the work.
template <typename Blocking>
MOE_DEVICE bool await_census(const Params& p, NarrowShared<Blocking>& shared) {
  shared.pipeline.counted.wait(0);
  return !p.contested || !uniform(shared.yields);
}

// Each warp goes to its own code before it waits: fetching that takes as long as the census.
template <typename Blocking>
MOE_DEVICE void produce_by_shares(const Params& p, NarrowShared<Blocking>& shared,
                                  const Marks& marks, int role) {
  Pipeline<Blocking>& pipeline = shared.pipeline;
  if (role == 0) {
    if constexpr (Blocking::kHopper) prefetch_inputs(p);
    if (!await_census(p, shared)) return;
    open_grid(p, shared);
    pipeline.for_each_item([&](const Item& item, Cursor place) {
      if (uniform(item.gemm) + 1 < p.chain) publish(p, pipeline, place);
    });
  } else if (role == 1) {
    Pending lone_id;  // of route l, in lane l
    if (p.routing.lone) lone_id = Pending(p.routing.routes, p.routing.first_token, lane_id());
    if (await_census(p, shared)) stream_shares(p, shared, lone_id);
  } else {
    if constexpr (Blocking::kHopper)
      if (role == 2 && !p.routing.lone) prefetch_weights(p);
    if (await_census(p, shared)) load_tokens(p, shared, marks, shared.rows[role - 2]);
  }
}

// The producers end first, and so take the first parts of the sum.
template <typename Blocking>
MOE_DEVICE TokenSum find_sum(const Routing& routing, const Census& census, const Marks& marks,
                             int warp) {
  return TokenSum(
      routing, (Blocking::kWarps - 1 - warp) * gridDim.x + blockIdx.x, [&](int token, int choice) {
        const int expert = routing.routes.expert(routing.first_token + token, choice),
                  here = greater(expert, 0);
        const int slot =
            routing.lone ? choice
                         : census.first_slots[here] + marks.rank(here, routing.row(token, choice));
        return expert < 0 ? -1 : slot;
      });
}

template <typename T, typename Blocking>
__global__ void __launch_bounds__(Blocking::kThreads, 1)
    narrow_kernel(const __grid_constant__ Params p) {
  if constexpr (ptx::kHasWgmma || !Blocking::kHopper) {
    extern __shared__ __align__(1024) char memory[];
    auto& shared = *reinterpret_cast<NarrowShared<Blocking>*>(memory);
    const int warp = uniform(threadIdx.x / kWarpSize);
    const Routing& routing = p.routing;
    const Marks marks(routing, shared.pipeline.stages + p.stages);
    shared.pipeline.init(warp);

    TokenSum sum;
    if (warp < Blocking::kConsumerWarps) {
      const Team consumers{Blocking::kConsumerWarps * kWarpSize};
      take_census(consumers, p, shared, marks);
      shared.pipeline.counted.arrive();
      if (!await_census(p, shared)) return;
      if constexpr (Blocking::kHopper) ptx::grow_registers<112>();
      if (!routing.tokens) zero_leftover_rows(consumers, p, shared.census);
      consume<T>(p, shared.pipeline, warp / kPanelWarps);
      if (!routing.tokens) return;
      if constexpr (Blocking::kHopper) {
        consumers.sync();  // setmaxnreg wants one between two uses
        ptx::shrink_registers<96>();
        ptx::arrive<kOfBlock>(Blocking::kThreads);
      }
      sum = find_sum<Blocking>(routing, shared.census, marks, warp);
    } else {
      if constexpr (Blocking::kHopper) ptx::shrink_registers<32>();
      produce_by_shares(p, shared, marks, warp - Blocking::kConsumerWarps);
      if (!routing.tokens) return ptx::wait_for_copies();
      sum = find_sum<Blocking>(routing, shared.census, marks, warp);
      // Asking for registers that are not yet free would spin.
      if constexpr (Blocking::kHopper)
        ptx::sync<kOfBlock>(Blocking::kThreads), ptx::grow_registers<96>();
    }

    routing.blank_products ? shared.pipeline.opened.wait(0)
                           : cooperative_groups::this_grid().sync();
    ptx::allow_next_grid();
    sum.run<true>(routing, static_cast<const T*>(p.gemms[1].out), p.gemms[1].n);
  }
}

template <typename T, typename Blocking>
void launch_narrow(const Launcher& on, const Params& p) {
  static_assert(offsetof(NarrowShared<Blocking>, pipeline.stages) == kFixedBytes<Blocking>);
  constexpr auto kernel = narrow_kernel<T, Blocking>;
  on.allow_all_shared_memory<kernel>();
  on.launch_together(kernel, on.gpu().multiprocessors, Blocking::kThreads,
                     shared_bytes<Blocking>(p), p);
}

}  // namespace moe::cuda::gemm
