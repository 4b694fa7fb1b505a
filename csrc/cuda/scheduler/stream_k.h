// The decode kernel's scheduler, Stream-K: each block takes an equal range of each GEMM.
//
// A GEMM's steps are laid end to end, by expert, token tile, pass and k, each as long as it costs.
// That line is cut into equal ranges, and a step belongs to the range in which it begins. So a
// block streams consecutive memory, and all blocks end together. A pass that is cut is owned by the
// range that begins it. The *peers* after it send their partial sums back: see fixup.cuh.
#pragma once

#include "cuda/scheduler/tiling.h"

namespace moe::cuda {

class StreamKPartition {
 public:
  StreamKPartition() = default;
  // No range is shorter than `min_steps`, which bounds the peers of a pass.
  StreamKPartition(StageCosts costs, int blocks, int min_steps)
      : cheapest_(costs.of_stage(1)),
        shortest_(max(min_steps * costs.of_stage(costs.tile_tokens), cheapest_)),
        round_(blocks * cheapest_),
        by_round_(round_) {}

  // The length of every range, where `work` adds up the cost of one step of each token tile. It is
  // whole steps, which cuts fewer passes when they are short, and unless `min_steps` is 0, where no
  // pass is cut, each range begins at least one.
  MOE_INLINE int range_length(int work, WeightTiling tiling) const {
    const int rounds = by_round_.divide(work * tiling.all_steps() + round_ - 1);
    return max(rounds * cheapest_, shortest_);
  }

 private:
  int cheapest_;  // the cost of the cheapest step
  int shortest_;  // the least length of a range
  int round_;     // the cost of one cheapest step on every block
  FastDivisor by_round_;
};

// What is laid on one line: a GEMM, or its part for a run of the experts.
struct Phase {
  int gemm, first_expert, end_expert;
  const StreamKPartition& partition;
  int first_buffer;  // of the GEMM's fix-up buffers, of which each range has one
};

constexpr int kMaxPhases = kMaxGemms + 1;

// Several blocks can share a range, as equal pieces. They cut no pass: a range's part of a pass
// belongs to the piece in which it begins.
constexpr int kRangePieces = 8;

struct StreamKClaim {
  int range;
  int first_piece = 0, end_piece = kRangePieces;
};

// What remains of a range.
struct StreamKRange {
  int length;
  int expert;
  int step;  // the next one, counted from the expert's first
  int left;  // from there to the range's end

  // The range that begins at `offset` in the steps of an expert, which cost `each`.
  static MOE_INLINE StreamKRange at(int length, int expert, uint32_t offset, uint32_t each) {
    const int step = ceil_div(offset, each);
    return {length, expert, step, length - static_cast<int>(step * each - offset)};
  }

  // What is left where a piece begins.
  MOE_INLINE int left_at(int piece) const {
    return int64_t{length} * (kRangePieces - piece) / kRangePieces;
  }

  // Takes the next work tile, whose passes all begin while more than `until` is left. The next step
  // must be one of those, and lie in `group`.
  template <typename Traits>
  MOE_INLINE WorkTile next(TokenGroup group, StageCosts costs, const WeightTiling& tiling,
                           int until = 0) {
    static_assert(Traits::kStageKTiles == 1);
    const uint32_t tiles = group.tiles(Traits::kTileTokens), steps = tiling.steps;
    const uint32_t cost = costs.of_stage(group.tokens, tiles);
    const uint32_t passes_before = tiling.by_steps.divide(step),
                   first = step - passes_before * steps;
    const uint32_t tile = tiles > 1 ? passes_before / tiling.passes : 0,
                   pass = passes_before - tile * tiling.passes;
    const uint32_t steps_left = ceil_div<uint32_t>(left, cost);
    const uint32_t taken = min(steps_left, steps - first);
    uint32_t passes =
        taken < steps ? 1 : min(tiling.by_steps.divide(steps_left), tiling.passes - pass);
    if (until > 0) passes = min(passes, ceil_div<uint32_t>(left - until, steps * cost));

    WorkTile work{};
    work.tile = group.tile(tile, tiles, Traits::kTokenStep);
    work.span.first_n_tile = pass * tiling.pass_n_tiles;
    work.span.end_n_tile = min<int>((pass + passes) * tiling.pass_n_tiles, tiling.n_tiles);
    work.span.first_k_tile = first, work.span.k_tiles = taken * tiling.step_k_tiles;
    if (first == 0 && taken < steps) work.peers = ((steps - 1) * cost - left) / length + 1;
    work.counter = group.expert;
    step += passes * taken;
    left -= passes * taken * cost;
    return work;
  }
};

}  // namespace moe::cuda
