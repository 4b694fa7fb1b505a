// Chooses the kernels. The narrow one does everything itself. The wide one runs between a planner
// and, for an MoE, the sum; each of the three starts while the one before it runs.
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "cuda/gemm/choice.h"
#include "cuda/gemm/launch.h"
#include "cuda/gemm/planner.cuh"
#include "cuda/moe/sort.cuh"
#include "cuda/moe/sum.cuh"

namespace moe::cuda::gemm {
namespace {

constexpr int kPlanThreads = 1024, kSumWarps = 4;

__global__ void __launch_bounds__(kPlanThreads, 1) plan_kernel(const __grid_constant__ Params p) {
  __shared__ Census census;
  const Team team{kPlanThreads};
  ptx::wait_for_previous_grid();
  ptx::allow_next_grid();
  if (p.routing.tokens) {
    Sorter sorter(p.routing);
    sorter.count(census);
    plan_tiles(team, p, census, p.costs.tile_tokens);
    sorter.place(census);
  } else {
    census.count(team, p.groups);
    plan_tiles(team, p, census, p.costs.tile_tokens);
    zero_leftover_rows(team, p, census);
  }
}

// The wide kernel lets this one start only after the planner has ended, so the slots are known.
template <typename T>
__global__ void __launch_bounds__(kSumWarps* kWarpSize)
    sum_kernel(const __grid_constant__ Params p) {
  const TokenSum sum(
      p.routing, blockIdx.x * kSumWarps + uniform(threadIdx.x / kWarpSize),
      [&](int token, int choice) {
        return __ldcg(p.routing.slot_of_route + token * p.routing.routes.fan_out() + choice);
      });
  ptx::wait_for_previous_grid();
  sum.run<false>(p.routing, static_cast<const T*>(p.gemms[1].out), p.gemms[1].n);
}

// Lets tests and tuning overrule the model, as far as the problem fits the kernel.
template <typename Narrow>
Choice overruled(Choice choice, const Params& p, const Gpu& gpu) {
  const char* const setting = std::getenv("PADDLE_MOE_OPS_FORCE_KERNEL");
  const std::string_view name = setting ? setting : "";
  if (name.empty()) return choice;
  if (name != "narrow" && name != "wide")
    throw std::runtime_error("PADDLE_MOE_OPS_FORCE_KERNEL must be narrow or wide, but is " +
                             std::string(name));
  const int64_t rows =
      p.routing.tokens ? p.routing.tokens * p.routing.routes.fan_out() : p.groups.total_rows();
  return name == "narrow" && fits_narrow<Narrow>(p, gpu, rows) ? Choice::kNarrow : Choice::kWide;
}

template <typename T, typename Narrow, typename Wide>
void launch_on(const Launcher& on, Params problem) {
  const Choice choice =
      overruled<Narrow>(choose<Narrow, Wide>(problem, on.gpu()), problem, on.gpu());
  problem.contested = choice == Choice::kContested;
  if (choice != Choice::kWide) {
    Params p = fitted<Narrow>(problem, on.gpu());
    p.contest = contest_of<Narrow, Wide>(p, on.gpu());
    launch_narrow<T, Narrow>(on, p);
    if (!p.contested) return;
  }
  const Params p = fitted<Wide>(problem, on.gpu());
  const Routing& routing = p.routing;
  if (choice == Choice::kWide) {
    const int blocks =
        routing.tokens
            ? ceil_div(routing.tokens * routing.routes.top_k, kPlanThreads * kSortedPerThread)
            : lesser<int64_t>(ceil_div(p.groups.total_rows(), 64), on.gpu().multiprocessors);
    on.launch_early(plan_kernel, blocks, kPlanThreads, 0, p);
  }
  launch_wide<T, Wide>(on, p);
  if (routing.tokens)
    on.launch_early(sum_kernel<T>, ceil_div(routing.tokens * routing.sum_parts, kSumWarps),
                    kSumWarps * kWarpSize, 0, p);
}

}  // namespace

template <typename T>
void launch(const Launcher& on, const Params& p) {
  on.gpu().hopper ? launch_on<T, NarrowSm90, WideSm90>(on, p)
                  : launch_on<T, NarrowSm80, WideSm80>(on, p);
}

template void launch<bf16>(const Launcher&, const Params&);
template void launch<f16>(const Launcher&, const Params&);

}  // namespace moe::cuda::gemm
