// The memory through which the blocks of a launch first find each other.
//
// A call's workspace may hold anything, and clearing it would take a launch of its own. So the
// library keeps a little memory of its own. Launches share it only if they cannot run at the same
// time, and each leaves it ready for the next.
#pragma once

#include "cuda/runtime/launcher.cuh"

namespace moe::cuda {

// Zeros at first. Eager calls with the same `bytes` share it if they have one stream. A graph may
// be replayed on any stream, so captured calls share it if they have one `workspace`.
//
// It is never freed: having CUDA report a graph's end would cost each replay 2 us.
void* sync_memory(const Launcher& on, size_t bytes, const void* workspace);

}  // namespace moe::cuda
