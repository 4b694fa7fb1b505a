// The decode kernel's scheduler, Stream-K: each block takes an equal range of each GEMM.
//
// A GEMM's stages are laid end to end, by expert, token tile, pass and k, each as long as it costs.
// That line is cut into equal ranges, and a stage belongs to the range in which it begins. So a
// block streams consecutive memory, and all blocks end together. A pass that is cut is owned by the
// block that begins it. The *peers* after it send their partial sums back: see fixup.cuh.
#pragma once

#include "cuda/scheduler/tiling.h"

namespace moe::cuda {

class StreamKPartition {
 public:
  StreamKPartition() = default;
  // No range is shorter than `min_stages`, which bounds the peers of a pass.
  StreamKPartition(StageCosts costs, int blocks, int min_stages)
      : cheapest_(costs.of_stage(1)),
        shortest_(min_stages * costs.of_stage(costs.tile_tokens)),
        round_(blocks * cheapest_),
        by_round_(round_) {}

  // The length of every range, where `work` adds up the cost of one stage of each token tile. It is
  // whole stages, which cuts fewer passes when they are short, and each range begins at least one.
  MOE_INLINE int range_length(int work, WeightTiling tiling) const {
    const int rounds = by_round_.divide(work * tiling.passes * tiling.k_tiles + round_ - 1);
    return max(rounds * cheapest_, shortest_);
  }

 private:
  int cheapest_;  // the cost of the cheapest stage
  int shortest_;  // the least length of a range
  int round_;     // the cost of one cheapest stage on every block
  FastDivisor by_round_;
};

// What remains of a block's range.
struct StreamKRange {
  int length;
  int expert;
  int stage;  // the next one, counted from the expert's first
  int left;   // from there to the range's end

  // The range that begins at `offset` in the stages of an expert, which cost `each`.
  static MOE_INLINE StreamKRange at(int length, int expert, uint32_t offset, uint32_t each) {
    const int stage = ceil_div(offset, each);
    return {length, expert, stage, length - static_cast<int>(stage * each - offset)};
  }

  // Takes the next work tile. Some of the range must be left, and its stage must lie in `group`.
  template <typename Traits>
  MOE_INLINE WorkTile next(TokenGroup group, StageCosts costs, WeightTiling tiling) {
    static_assert(Traits::kStageKTiles == 1);
    const uint32_t tiles = group.tiles(Traits::kTileTokens), k_tiles = tiling.k_tiles;
    const uint32_t cost = costs.of_stage(group.tokens, tiles);
    const uint32_t passes_before = tiling.by_k_tiles.divide(stage),
                   k_tile = stage - passes_before * k_tiles;
    const uint32_t tile = tiles > 1 ? passes_before / tiling.passes : 0,
                   pass = passes_before - tile * tiling.passes;
    const uint32_t stages_left = ceil_div<uint32_t>(left, cost);
    const uint32_t taken = min(stages_left, k_tiles - k_tile);
    const uint32_t passes =
        taken < k_tiles ? 1 : min(tiling.by_k_tiles.divide(stages_left), tiling.passes - pass);

    WorkTile work{};
    work.tile = group.tile(tile, tiles, Traits::kTokenStep);
    work.span.first_n_tile = pass * Traits::kConsumers;
    work.span.end_n_tile = min<int>((pass + passes) * Traits::kConsumers, tiling.n_tiles);
    work.span.first_k_tile = k_tile, work.span.k_tiles = taken;
    if (k_tile == 0 && taken < k_tiles) work.peers = ((k_tiles - 1) * cost - left) / length + 1;
    work.counter = group.expert;
    stage += passes * taken;
    left -= passes * taken * cost;
    return work;
  }
};

}  // namespace moe::cuda
