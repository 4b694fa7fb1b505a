// The narrow kernel's schedule: each block takes an equal share of each GEMM, as in Stream-K.
//
// A GEMM's stages stand in one line, by expert, tile, pass and k, each as long as it costs. The
// line is cut into equal shares, and a stage belongs to the share in which it begins. So a block
// streams consecutive memory, and all blocks end together. A pass that is cut belongs to the block
// that begins it; the *helpers* after it send their sums back.
#pragma once

#include "cuda/gemm/tiles.h"

namespace moe::cuda::gemm {

// The length of every share, where `work` adds up the cost of one stage of each tile. It is whole
// stages, which cuts fewer passes when they are short, and long enough that each share begins one.
class Sharing {
 public:
  Sharing() = default;
  Sharing(Costs costs, int blocks)
      : least_(costs.of_stage(1)),
        most_(costs.of_stage(costs.tile_tokens)),
        round_(blocks * least_),
        by_round_(round_) {}

  MOE_INLINE int size(int work, Extent extent) const {
    const int rounds = by_round_.divide(work * extent.passes * extent.units + round_ - 1);
    return greater(rounds * least_, most_);
  }

 private:
  int least_, most_;  // that a stage costs
  int round_;         // a cheapest stage for each block
  Divisor by_round_;
};

// What remains of a block's share.
struct Share {
  int size;
  int expert;
  int stage;  // the next one, counted from the expert's first
  int left;   // from there to the share's end
};

// The share that begins `into` the stages of an expert, which cost `each`.
MOE_INLINE Share begin_share(int size, int expert, uint32_t into, uint32_t each) {
  const int stage = ceil_div(into, each);
  return {size, expert, stage, size - static_cast<int>(stage * each - into)};
}

// Takes the next item from a share that has some left, and whose stage lies in `group`.
template <typename Blocking>
MOE_INLINE Item take_item(Share& share, Group group, Costs costs, Extent extent) {
  static_assert(Blocking::kStageUnits == 1);
  const uint32_t tiles = group.tiles(Blocking::kTileTokens), units = extent.units;
  const uint32_t cost = costs.of_stage(group.tokens, tiles);
  const uint32_t passed = extent.by_units.divide(share.stage), unit = share.stage - passed * units;
  const uint32_t tile = tiles > 1 ? passed / extent.passes : 0,
                 pass = passed - tile * extent.passes;
  const uint32_t affordable = ceil_div<uint32_t>(share.left, cost);
  const uint32_t length = lesser(affordable, units - unit);
  const uint32_t passes =
      length < units ? 1 : lesser(extent.by_units.divide(affordable), extent.passes - pass);

  Item item{};
  item.tile = group.tile(tile, tiles);
  item.span.first_panel = pass * Blocking::kConsumers;
  item.span.end_panel = lesser<int>((pass + passes) * Blocking::kConsumers, extent.panels);
  item.span.first_unit = unit, item.span.units = length;
  if (unit == 0 && length < units)
    item.helpers = ((units - 1) * cost - share.left) / share.size + 1;
  item.counter = group.expert;
  share.stage += passes * length;
  share.left -= passes * length * cost;
  return item;
}

}  // namespace moe::cuda::gemm
