// The scratch memory of the GEMM kernels, and the problems that lie in it. Needs no GPU.
#pragma once

#include <cstddef>

#include "cuda/gemm/problem.h"
#include "cuda/gpu.h"

namespace moe::cuda::gemm {

// Hands out pieces of scratch memory. With no memory, it only adds up their sizes.
class Scratch {
 public:
  explicit Scratch(void* memory = nullptr)
      : base_(round_up(reinterpret_cast<uintptr_t>(memory), kAlignment)) {}

  template <typename T>
  T* take(size_t count) {
    const size_t offset = taken_;
    taken_ += round_up(count * sizeof(T), kAlignment);
    return reinterpret_cast<T*>(base_ + offset);
  }

  size_t bytes() const { return taken_ + kAlignment; }

 private:
  static constexpr size_t kAlignment = 256;

  uintptr_t base_;
  size_t taken_ = 0;
};

// Gives a problem what either kernel needs to schedule up to `slots`.
inline void take_bookkeeping(Params& p, int64_t slots, Scratch& scratch) {
  const size_t tiles = slots / kLeastWideTile + greater(p.groups.size, 32);
  p.plan = scratch.take<Plan>(1);
  p.tiles = scratch.take<Tile>(tiles);
  p.stored_panels = scratch.take<int>(tiles);
  p.relay_tokens = lesser<int64_t>(slots, NarrowSm90::kTileTokens);
  for (int g = 0; g < p.chain; ++g)
    p.gemms[g].relays = scratch.take<float>(kMaxMultiprocessors * p.relay_tokens *
                                            NarrowSm90::kConsumers * packed::kPanelRows);
}

}  // namespace moe::cuda::gemm
