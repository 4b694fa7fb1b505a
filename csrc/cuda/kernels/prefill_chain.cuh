// The kernels around the prefill kernel: a planner before it and, for an MoE, the finalize after.
// Only launch.cu includes this.
#pragma once

#include "cuda/kernels/params.cuh"
#include "cuda/moe/finalize.cuh"
#include "cuda/moe/sort.cuh"
#include "cuda/ptx/pdl.cuh"
#include "cuda/scheduler/planner.cuh"

namespace moe::cuda {

constexpr int kFinalizeWarps = 4;

__global__ void __launch_bounds__(kSortThreads, 1)
    plan_kernel(const __grid_constant__ KernelParams p) {
  __shared__ Histogram histogram;
  const ThreadGroup<kSortThreads> threads;
  const Workspace& w = p.workspace;
  const Groups& groups = p.problem.groups;
  const auto plan = [&] {
    plan_tiles(threads, histogram, groups, p.config.costs, w.plan, w.token_tiles, w.counters);
  };
  // round_inputs_to_fp8 has waited, and only the prefill kernel needs what it writes.
  const bool waits_last = p.problem.gemms[0].weights.w4a8 && !p.config.device_chooses;
  if (!waits_last) ptx::pdl_wait();
  ptx::pdl_launch_dependents();  // the prefill kernel
  if (p.is_done_by_decode()) return;
  if (p.problem.routing.tokens) {
    Sorter sorter(p.problem.routing, w.row_of_slot, w.slot_of_route);
    sorter.count(histogram);
    plan();
    sorter.place(histogram);
  } else {
    histogram.count(threads, groups);
    plan();
    zero_leftover_rows(threads, histogram, groups, p.problem.gemms[0]);
  }
  if (waits_last) ptx::pdl_wait();
}

// The prefill kernel lets this one start only after the planner has ended, so the slots are known.
// Its bounds leave a thread 64 registers: with fewer, ptxas would not keep all its loads in flight.
template <typename T>
__global__ void __launch_bounds__(kFinalizeWarps* kWarpSize, 8)
    finalize_kernel(const __grid_constant__ KernelParams p) {
  const Routing& routing = p.problem.routing;
  const int warps = p.config.routing.finalize_warps;
  if (p.is_done_by_decode()) return ptx::pdl_wait();
  const Finalize finalize(
      routing, warps, blockIdx.x * kFinalizeWarps + uniform(threadIdx.x / kWarpSize),
      [&](int token, int choice) {
        return __ldcg(p.workspace.slot_of_route + token * routing.routes.fan_out() + choice);
      });
  ptx::pdl_wait();
  finalize.run<T, false>(routing, warps, p.problem.gemms[1]);
}

template <typename Prefill>
void launch_prefill_chain(const Launcher& on, const KernelParams& p) {
  const Routing& routing = p.problem.routing;
  if (routing.tokens || !p.config.device_chooses) {
    const int blocks =
        routing.tokens
            ? ceil_div(routing.tokens * routing.routes.top_k, kSortThreads * kSortedPerThread)
            : min<int64_t>(ceil_div(p.problem.groups.total_rows(), 64), on.gpu().multiprocessors);
    on.launch_pdl(plan_kernel, blocks, kSortThreads, 0, p);
  }
  launch_prefill<Prefill>(on, p);
  if (routing.tokens)
    on.launch_pdl(finalize_kernel<typename Prefill::Out>,
                  ceil_div(routing.tokens * p.config.routing.finalize_warps, kFinalizeWarps),
                  kFinalizeWarps * kWarpSize, 0, p);
}

}  // namespace moe::cuda
