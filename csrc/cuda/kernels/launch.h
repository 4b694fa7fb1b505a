// The way into the GEMM core.
#pragma once

#include "cuda/kernels/workspace.h"
#include "cuda/runtime/launcher.cuh"
#include "ops/block.h"

namespace moe::cuda {

// Runs a problem on whichever kernels suit it and the GPU.
void launch(const Launcher& on, const Problem& problem, const Workspace& workspace);

// W4A8: fills the first GEMM's input from the caller's. Refuses a GPU that has no FP8 kernels.
void round_inputs_to_fp8(const Launcher& on, const Problem& problem, const void* x);

// Runs a block of up to four tokens in one launch, if it can. `problem` is its routed experts, on
// its input as it is, and with no ids or weights yet.
bool try_launch_block(const Launcher& on, const Problem& problem, const BlockParams& p,
                      const void* workspace);

// A dense GEMM with float32 results. Its weights have the input's 16-bit type, and a multiple of 4
// rows, and its bias is float32. If `next_is_ours`, the next kernel in the stream may start before
// this one ends.
void launch_to_float32(const Launcher& on, const Gemm& gemm, int rows, bool next_is_ours,
                       bool batch_invariant);

}  // namespace moe::cuda
