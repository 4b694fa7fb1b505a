// How a chain of grouped GEMMs is cut into work items, and in which order they are handed out.
// These are pure functions, for host and device: the device calls them once it knows the routing.
//
// Tokens are sorted by expert into *slots*, each expert padded to whole *octets* of 8. A *tile* is
// a run of one expert's slots, as many as one MMA takes. An *item* is a tile times some panels of
// that expert's weights, over all of k or one *split* of it. A block multiplies kPassPanels panels
// in one *pass* over k, and k advances by *stages* of kStageUnits units.
#pragma once

#include "format/packed.h"

namespace moe::cuda::gemm {

constexpr int kOctet = 8;
constexpr int kPassPanels = 2;
constexpr int kStageUnits = 2;
constexpr int kChain = 2;  // GEMMs in a launch: the second reads what the first writes

// The widest tile that a kernel takes. It runs any narrower one too, but its stages are sized for
// the widest: so the narrow kernel has twice as many in flight. It alone can split k.
constexpr int kNarrowTile = 32;
constexpr int kWideTile = 152;

struct alignas(16) Tile {
  int expert, first_slot, tokens;
  int shares_weights;  // with another tile, so they are worth keeping in L2
};

MOE_INLINE int tiles_of(int tokens, int tile_tokens) { return ceil_div(tokens, tile_tokens); }

// An expert's tiles are equal to within an octet: two of 72 run faster than 128 and 16.
MOE_INLINE Tile tile_of(int expert, int first_slot, int tokens, int tiles, int index) {
  const int octets = ceil_div(tokens, kOctet), each = octets / tiles, extra = octets % tiles;
  const int begin = kOctet * (index * each + lesser(index, extra));
  const int size = kOctet * (each + (index < extra));
  return {expert, first_slot + begin, lesser(size, tokens - begin), tiles > 1};
}

// The size of one expert's matrix.
struct Extent {
  int panels, units;

  MOE_INLINE int passes() const { return ceil_div(panels, kPassPanels); }
  MOE_INLINE int stages() const { return ceil_div(units, kStageUnits); }
};

// How each tile of one GEMM becomes items. An item has several passes or is a split, never both.
struct alignas(16) Cut {
  int splits, split_stages;
  int item_passes;
  int items;
};

// Room for the splits of one GEMM to meet. A split's share is one float32 fragment of 128 rows for
// each octet and panel, and each warp of a tile's panel has a counter.
constexpr int kMaxPartials = 4096;
constexpr int kPartialFloats = packed::kPanelRows * kOctet;
constexpr int kMaxSplitPanels = 1024;
constexpr int kPanelWarps = 4;

struct Load {
  int tiles, octets;
  int tile_tokens;
  int blocks;  // that share the work
};

// The candidates are numbered so that a warp can weigh them all at once.
constexpr int kCandidateCuts = 32;

MOE_INLINE Cut candidate_cut(Extent extent, int candidate) {
  constexpr int kMaxSplits = 16;
  const int split_stages = ceil_div(extent.stages(), candidate < kMaxSplits ? candidate + 1 : 1);
  const int splits = ceil_div(extent.stages(), split_stages);
  const int item_passes = candidate < kMaxSplits ? 1 : candidate - kMaxSplits + 2;
  return {splits, split_stages, item_passes, splits * ceil_div(extent.passes(), item_passes)};
}

// The time that a cut takes, in units of what one block needs for a stage when memory keeps up.
MOE_INLINE float cost_of(Cut cut, Extent extent, Load load) {
  constexpr float kSharedStage = 1.3f;  // a stage, when every block is reading
  constexpr float kItem = 0.5f;         // fetching an item
  constexpr float kMeeting = 3;         // the splits' round trip through L2
  const bool split = cut.splits > 1;
  const float panels = extent.panels, passes = float(load.tiles) * extent.passes();
  if (split && (load.tile_tokens > kNarrowTile || load.tiles * panels > kMaxSplitPanels ||
                passes >= 2 * load.blocks || load.octets * panels * cut.splits > kMaxPartials))
    return INFINITY;
  const float length = cut.split_stages * lesser(cut.item_passes, extent.passes());
  const float waves = float(load.tiles) * cut.items / load.blocks;
  const float overhead = kItem + (split ? kMeeting : 0);
  const float slowest_block = ceilf(waves) * (length + overhead);
  const float memory = kSharedStage * passes * extent.stages() / load.blocks;
  const float ragged_end = waves > 1 ? length / 2 + waves * kItem : 0;
  return greater(slowest_block, memory + ragged_end + overhead);
}

struct Plan {
  Cut cuts[kChain];
  int tiles, octets;
};

// Blocks draw numbered tickets. Those of the first GEMM come first, tile by tile, then those of the
// second. An item's inputs always come from lower tickets, whose holders are running: so no block
// waits for one that is not yet resident, and sharing the GPU cannot deadlock.
struct Ticket {
  int gemm;  // kChain once the work has run out
  int tile, item;
};

MOE_INLINE Ticket read_ticket(const Plan& plan, int ticket) {
  const int in_first = plan.tiles * plan.cuts[0].items, gemm = ticket >= in_first;
  const int items = gemm ? plan.cuts[1].items : plan.cuts[0].items;
  if (gemm) ticket -= in_first;
  return {ticket < plan.tiles * items ? gemm : kChain, ticket / items, ticket % items};
}

// The part of a matrix that one item covers.
struct Span {
  int first_panel, end_panel;
  int first_unit, units;
  int split;
};

MOE_INLINE Span span_of(Cut cut, Extent extent, int item) {
  const int split = item % cut.splits, panels = cut.item_passes * kPassPanels;
  const int first_panel = item / cut.splits * panels;
  const int units = cut.split_stages * kStageUnits, first_unit = split * units;
  return {first_panel, lesser(first_panel + panels, extent.panels), first_unit,
          lesser(units, extent.units - first_unit), split};
}

}  // namespace moe::cuda::gemm
