// Programmatic dependent launch (PDL): a kernel may start while the one before it still runs.
// Before sm_90 these do nothing, and a kernel starts only when the previous one has ended.
#pragma once

#include "cuda/ptx/warp.cuh"

namespace moe::cuda::ptx {

// Waits until the previous kernel has ended, and its writes are visible.
MOE_DEVICE void pdl_wait() {
  if constexpr (kFromSm90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Call this only where the next kernel is known to be ours. Some of FastDeploy's start early and
// never call pdl_wait, so they would read our result before it is written.
MOE_DEVICE void pdl_launch_dependents() {
  if constexpr (kFromSm90) asm volatile("griddepcontrol.launch_dependents;");
}

}  // namespace moe::cuda::ptx
