// What the decode and the prefill kernel are given, and the launchers that instances/ compiles.
#pragma once

#include "cuda/kernels/config.h"
#include "cuda/kernels/variants.h"
#include "cuda/kernels/workspace.h"
#include "cuda/runtime/launcher.cuh"

namespace moe::cuda {

struct KernelParams {
  Config config;
  Workspace workspace;
  Problem problem;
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

template <typename Traits>
void launch_decode(const Launcher& on, const KernelParams& p);
template <typename Traits>
void launch_prefill(const Launcher& on, const KernelParams& p);
template <typename Traits>
void launch_split_k(const Launcher& on, const Gemm& gemm, int rows, const SplitKConfig& config,
                    bool next_is_ours);
template <typename In>
void launch_multicast(const Launcher& on, const Gemm& gemm, int rows, const MulticastConfig& config,
                      bool next_is_ours);

}  // namespace moe::cuda
