// Global state that is all zeros when a launch begins.
//
// There are two copies. A launch uses one and clears the other, so nobody needs to know which block
// is the last. Each block keeps for itself whose turn it is: one word for all would have to flip
// after the last block had read it. So all launches that share a state must have the same grid.
#pragma once

#include "cuda/ptx/copy.cuh"
#include "cuda/runtime/sync_memory.cuh"

namespace moe::cuda {

template <typename State>
class LaunchState {
 public:
  static LaunchState* of(const Launcher& on, const void* workspace) {
    return static_cast<LaunchState*>(sync_memory(on, sizeof(LaunchState), workspace));
  }

  // Brings into L2 what enter() reads, and the start of both copies. It may precede pdl_wait.
  MOE_DEVICE void prefetch() const {
    const void* const copy = copies_ + lane_id() % 2;
    ptx::prefetch_line(lane_id() < 2 ? copy : turns_ + blockIdx.x);
  }

  // By one warp of every block, once, after pdl_wait.
  MOE_DEVICE State& enter() {
    constexpr int kVectors = sizeof(State) / sizeof(uint4);
    static_assert(alignof(State) >= sizeof(uint4));
    const int turn = uniform(__ldcg(turns_ + blockIdx.x));
    if (lane_id() == 0) turns_[blockIdx.x] = turn ^ 1;
#pragma unroll 1
    for (int first = blockIdx.x * kWarpSize; first < kVectors; first += gridDim.x * kWarpSize)
      if (first + lane_id() < kVectors)
        reinterpret_cast<uint4*>(copies_ + (turn ^ 1))[first + lane_id()] = {};
    return copies_[turn];
  }

 private:
  int turns_[kMaxMultiprocessors];
  State copies_[2];
};

}  // namespace moe::cuda
