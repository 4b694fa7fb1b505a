// The wide kernel's schedule: blocks draw numbered tickets, which run tile by tile through the
// first GEMM and then the second. So the blocks at work share tokens and weights in L2.
//
// An item's inputs always come from lower tickets, whose holders are running: no block waits for
// one that is not yet resident, and sharing the GPU cannot deadlock.
#pragma once

#include "cuda/gemm/tiles.h"

namespace moe::cuda::gemm {

// One GEMM's tickets. Short passes go several to an item, except in the last tiles: small items
// there let the blocks end together.
template <typename Blocking>
class Tickets {
 public:
  MOE_INLINE Tickets(Extent extent, int tiles, int blocks)
      : extent_(extent), item_passes_(greater(kItemUnits / extent.units, 1)) {
    const int fine_tiles = lesser(tiles, ceil_div(blocks * item_passes_, extent.passes));
    coarse_tiles_ = tiles - fine_tiles;
    coarse_ = coarse_tiles_ * ceil_div(extent.passes, item_passes_);
    count_ = coarse_ + fine_tiles * extent.passes;
  }

  MOE_INLINE int count() const { return count_; }

  // Returns the tile's number.
  MOE_INLINE int read(int ticket, Span& span) const {
    const bool fine = ticket >= coarse_;
    const int passes = fine ? 1 : item_passes_, panels = passes * Blocking::kConsumers;
    const uint32_t index = fine ? ticket - coarse_ : ticket;
    const uint32_t items = ceil_div(extent_.passes, passes);
    const int first_panel = index % items * panels;
    span = {first_panel, lesser(first_panel + panels, extent_.panels), 0, extent_.units};
    return (fine ? coarse_tiles_ : 0) + index / items;
  }

 private:
  static constexpr int kItemUnits = 32;

  Extent extent_;
  int item_passes_;
  int coarse_tiles_, coarse_, count_;
};

}  // namespace moe::cuda::gemm
