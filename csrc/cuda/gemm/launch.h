#pragma once

#include "cuda/gemm/params.h"
#include "cuda/launch.cuh"

namespace moe::cuda::gemm {

// `tile_tokens` is kNarrowTile or kWideTile. Each T has a file of its own, to compile in parallel.
template <typename T>
void launch(const Launcher& on, const Params& p, int tile_tokens);

}  // namespace moe::cuda::gemm
