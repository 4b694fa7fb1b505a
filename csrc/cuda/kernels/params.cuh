// What the kernels are given, and the launchers that instances/ compiles.
#pragma once

#include "cuda/comm/mega.h"
#include "cuda/kernels/config.h"
#include "cuda/kernels/gemv/mailbox.cuh"
#include "cuda/kernels/variants.h"
#include "cuda/kernels/workspace.h"
#include "cuda/runtime/launcher.cuh"
#include "ops/route.h"

namespace moe::cuda {

struct KernelParams {
  Config config;
  Workspace workspace;
  Problem problem;

  // For the kernels after one that has chosen, once that has ended. An empty plan says so.
  MOE_DEVICE bool is_done_by_decode() const {
    return config.device_chooses && uniform(__ldcg(&workspace.plan->token_tiles)) == 0;
  }
};

struct NotMega {};
template <typename Traits>
using MegaParamsOf = std::conditional_t<Traits::kMega, MegaParams, NotMega>;

// The rest of a block, for the GEMV kernel. All these weights have the input's type, and the shared
// experts are gated SiLU ones.
struct GemvBlock {
  const void *router, *shared_gate;
  const float* router_bias;
  RouteParams route;
  bool has_float_shared;
  Weights shared_up;
  const void* shared_down;
};

struct GemvParams {
  LaunchState<Mailbox>* state;
  GemvConfig config;
  Problem problem;
  GemvBlock block;
};

// Only TMA needs them, and only from sm_90 on can the driver make them.
template <typename Traits>
struct WeightDescriptors {
  using Format = typename Traits::Format;
  typename Format::Descriptors of[kMaxGemms];

  explicit WeightDescriptors(const Problem& problem) : of{} {
    for (int g = 0; Traits::kHopper && g < problem.num_gemms; ++g)
      of[g] = Format::Descriptors::of(problem.gemms[g].weights, problem.groups.size);
  }
};

template <typename T, int kRouted>
void launch_gemv(const Launcher& on, const GemvParams& p);
template <typename Traits>
void launch_decode(const Launcher& on, const KernelParams& p,
                   const MegaParamsOf<Traits>& mega = {});
template <typename Traits>
void launch_prefill(const Launcher& on, const KernelParams& p);
template <typename Traits>
void launch_split_k(const Launcher& on, const Gemm& gemm, int rows, const SplitKConfig& config,
                    Overlap overlap);
template <typename In>
void launch_multicast(const Launcher& on, const Gemm& gemm, int rows, const MulticastConfig& config,
                      bool next_is_ours);

}  // namespace moe::cuda
