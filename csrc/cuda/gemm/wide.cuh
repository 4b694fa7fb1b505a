// The kernel for many tokens an expert. It is persistent, and follows a planner.
//
//   warps 0-7    two consumer warp groups
//   warp  8      tickets to items; publishing what the first GEMM has staged
//   warp  9      weights
//   warps 10-11  tokens
#pragma once

#include "cuda/gemm/choice.h"
#include "cuda/gemm/consumers.cuh"
#include "cuda/gemm/launch.h"
#include "cuda/gemm/producers.cuh"
#include "cuda/gemm/tickets.h"

namespace moe::cuda::gemm {

// One warp turns tickets into items. It alone pays for the chain of dependent loads.
template <typename Blocking>
MOE_DEVICE void draw_tickets(const Params& p, Pipeline<Blocking>& pipeline) {
  const auto draw = [&] {
    return uniform(lane_id() == 0 ? atomicAdd(&p.plan->next_ticket, 1) : 0);
  };
  const int tiles = __ldcg(&p.plan->tiles);
  int ticket = draw(), first = 0;
  uint32_t parity = 0;
  // An item is stored only after the next has been asked for, so it is published one turn late.
  Cursor at{kItems}, last{kItems};
  bool unpublished = false;
#pragma unroll 1
  for (int gemm = 0; gemm < p.chain; ++gemm) {
    const Tickets<Blocking> tickets(p.gemms[gemm].extent, tiles, gridDim.x);
#pragma unroll 1
    for (; ticket < first + tickets.count(); ticket = draw(), parity ^= 1) {
      Item item{};
      item.gemm = gemm;
      item.counter = tickets.read(ticket - first, item.span);
      item.quota = p.gemms[0].extent.panels;
      item.tile = p.tiles[item.counter];
      pipeline.post(item, at);
      if (unpublished) publish(p, pipeline, last), last.advance();
      unpublished = gemm + 1 < p.chain;
      // A ticket drawn early is one that an idle block cannot take.
      pipeline.wants_item.sleep(parity);
    }
    first += tickets.count();
  }
  pipeline.post_end(at);
  if (unpublished) publish(p, pipeline, last);
}

template <typename Blocking>
MOE_DEVICE void produce_by_tickets(const Params& p, const TensorMap& rows,
                                   Pipeline<Blocking>& pipeline, int role) {
  Cursor at{p.stages};
  if (role == 0) {
    draw_tickets(p, pipeline);
  } else if (role == 1) {
    Pace pace;
    pipeline.for_each_item([&](const Item& item, Cursor) {
      constexpr int kLeadStages = 3;  // about as long as a ticket takes
      bool asked = false;
      load_weights(p, pipeline, at, pace, item, [&](int stages_left) {
        if (asked || stages_left > kLeadStages) return;
        if (lane_id() == 0) pipeline.wants_item.arrive();
        asked = true;
      });
    });
  } else {
    pipeline.for_each_item([&](const Item& item, Cursor) {
      if (uniform(item.gemm) > 0) return copy_staged(p, pipeline, at, item);
      if constexpr (Blocking::kHopper)
        if (!p.routing.tokens) return copy_rows(rows, pipeline, at, item);
      gather_rows(p, pipeline, at, item, [&](int token) {
        return __ldcg(p.routing.row_of_slot + item.tile.first_slot + token);
      });
    });
  }
}

template <typename T, typename Blocking>
__global__ void __launch_bounds__(Blocking::kThreads, 1)
    wide_kernel(const __grid_constant__ Params p, const __grid_constant__ TensorMap rows) {
  if constexpr (ptx::kHasWgmma || !Blocking::kHopper) {
    extern __shared__ __align__(1024) char memory[];
    auto& pipeline = *reinterpret_cast<Pipeline<Blocking>*>(memory);
    const int warp = uniform(threadIdx.x / kWarpSize);
    pipeline.init(warp);
    ptx::wait_for_previous_grid();
    ptx::allow_next_grid();
    if (p.contested && uniform(__ldcg(&p.plan->tiles)) == 0) return;

    if (warp < Blocking::kConsumerWarps) {
      if constexpr (Blocking::kHopper) ptx::grow_registers<224>();
      consume<T>(p, pipeline, warp / kPanelWarps);
    } else {
      if constexpr (Blocking::kHopper) ptx::shrink_registers<56>();
      produce_by_tickets(p, rows, pipeline, warp - Blocking::kConsumerWarps);
      ptx::wait_for_copies();
    }
  }
}

template <typename T, typename Blocking>
void launch_wide(const Launcher& on, const Params& p) {
  static_assert(offsetof(Pipeline<Blocking>, stages) == kFixedBytes<Blocking>);
  constexpr auto kernel = wide_kernel<T, Blocking>;
  on.allow_all_shared_memory<kernel>();
  const bool mapped = Blocking::kHopper && !p.routing.tokens;
  const TensorMap rows =
      mapped ? map_rows(p.gemms[0].in, p.groups.total_rows(), p.gemms[0].k) : TensorMap{};
  on.launch_early(kernel, on.gpu().multiprocessors, Blocking::kThreads, shared_bytes<Blocking>(p),
                  p, rows);
}

}  // namespace moe::cuda::gemm
