// The way into the GEMM core.
#pragma once

#include "cuda/comm/round.h"
#include "cuda/kernels/workspace.h"
#include "cuda/runtime/launcher.cuh"
#include "ops/block.h"

namespace moe::cuda {

// Runs a problem on whichever kernels suit it and the GPU.
void launch(const Launcher& on, const Problem& problem, const Workspace& workspace);

// Throws unless W4A8 can run here, on rows of `k`.
void require_fp8_kernels(const Gpu& gpu, int k);

// W4A8: fills the first GEMM's input from `x`, unless that is null. It must precede launch() even
// then, as those kernels count on it to have waited for earlier work.
void round_inputs_to_fp8(const Launcher& on, const Problem& problem, const void* x);

// The Mega MoE kernel, for NVFP4 weights. The problem has as many tokens as the inbox has rows.
bool suits_mega(const Launcher& on, const Problem& problem, bool decode);
void launch_mega(const Launcher& on, const Problem& problem, const Workspace& workspace,
                 const Round& round);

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
