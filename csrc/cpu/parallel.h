#pragma once

#include <cstdint>
#include <functional>

// For inner loops: the library must run on any x86-64, and most have AVX2. A clone for an "arch="
// would be chosen on that very model alone.
#define MOE_VECTORIZED __attribute__((target_clones("avx2", "default")))

namespace moe::cpu {

// Calls body(begin, end) on runs of `grain` indices, on all the cores that the process may use, or
// PADDLE_MOE_OPS_NUM_THREADS of them. Rethrows the first exception.
//
// Not OpenMP: Paddle brings a runtime of its own, and sets it to one thread.
void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body);

}  // namespace moe::cpu
