#pragma once

#include "cuda/gemm/problem.h"
#include "cuda/launch.cuh"

namespace moe::cuda::gemm {

// Runs a problem on whichever kernels suit it and the GPU.
template <typename T>
void launch(const Launcher& on, const Params& p);

// Each of these has a file of its own in instances/, to compile in parallel.
template <typename T, typename Blocking>
void launch_narrow(const Launcher& on, const Params& p);
template <typename T, typename Blocking>
void launch_wide(const Launcher& on, const Params& p);

}  // namespace moe::cuda::gemm
