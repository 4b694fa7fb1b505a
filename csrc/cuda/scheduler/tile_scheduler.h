// The prefill kernel's dynamic tile scheduler. Blocks take work tiles from one atomic counter.
// These are numbered token tile by token tile, through the first GEMM and then the second, so the
// blocks at work share tokens and weights in L2.
//
// A work tile's inputs come from lower numbers, whose blocks are already running. So no block waits
// for one that is not yet resident, and sharing the GPU cannot deadlock.
#pragma once

#include "cuda/scheduler/tiling.h"

namespace moe::cuda {

// What a planner leaves in global memory, beside its list of token tiles.
struct Plan {
  int token_tiles, next_work_tile;
};

// The work tiles of one GEMM. Short passes go several to a work tile, except in the last token
// tiles: small work tiles there let the blocks end together.
class TileScheduler {
 public:
  MOE_INLINE TileScheduler(WeightTiling tiling, int consumers, int token_tiles, int blocks)
      : tiling_(tiling),
        consumers_(consumers),
        coarse_passes_(max(kCoarseKTiles / tiling.k_tiles, 1)) {
    const int fine_tiles = min(token_tiles, ceil_div(blocks * coarse_passes_, tiling.passes));
    coarse_tiles_ = token_tiles - fine_tiles;
    coarse_count_ = coarse_tiles_ * ceil_div(tiling.passes, coarse_passes_);
    count_ = coarse_count_ + fine_tiles * tiling.passes;
  }

  MOE_INLINE int count() const { return count_; }

  // Gives the span of work tile `number`, and returns the index of its token tile.
  MOE_INLINE int locate(int number, Span& span) const {
    const bool fine = number >= coarse_count_;
    const int passes = fine ? 1 : coarse_passes_, n_tiles = passes * consumers_;
    const uint32_t index = fine ? number - coarse_count_ : number;
    const uint32_t per_token_tile = ceil_div(tiling_.passes, passes);
    const int first = index % per_token_tile * n_tiles;
    span = {first, min(first + n_tiles, tiling_.n_tiles), 0, tiling_.k_tiles};
    return (fine ? coarse_tiles_ : 0) + index / per_token_tile;
  }

 private:
  static constexpr int kCoarseKTiles = 32;

  WeightTiling tiling_;
  int consumers_, coarse_passes_;
  int coarse_tiles_, coarse_count_, count_;
};

}  // namespace moe::cuda
