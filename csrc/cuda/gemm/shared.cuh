// The GEMM kernel's shared memory, and the two rings in it that connect its warps.
#pragma once

#include "cuda/gemm/params.h"
#include "cuda/ptx.cuh"

namespace moe::cuda::gemm {

constexpr int kConsumerWarps = kPassPanels * kPanelWarps;
constexpr int kGatherWarps = 2;
constexpr int kGatherThreads = kGatherWarps * kWarpSize;
constexpr int kThreads = (kPassPanels + 1) * kWarpGroupSize;

// A position in a ring: which entry, and the parity of the laps completed.
template <int kSize>
struct Cursor {
  int index = 0;
  uint32_t lap = 0;

  MOE_DEVICE void advance() {
    if (++index == kSize) index = 0, lap ^= 1;
  }
};

template <int kSize>
struct Ring {
  ptx::Barrier full[kSize], empty[kSize];

  MOE_DEVICE void init(int writers, int readers) {
    for (int i = 0; i < kSize; ++i) full[i].init(writers), empty[i].init(readers);
  }
  MOE_DEVICE void wait_full(Cursor<kSize> at) { full[at.index].wait(at.lap); }
  // Passes at once on the first lap.
  MOE_DEVICE void wait_empty(Cursor<kSize> at) { empty[at.index].wait(at.lap ^ 1); }
  // Counts one reader for the calling warp, all of whose lanes must be done with the entry.
  MOE_DEVICE void release(int index) {
    if (lane_id() == 0) empty[index].arrive();
  }
};

template <int kTileTokens>
struct Stage {
  // One 128-byte row a token. Its 16-byte chunk c lies at c ^ (token % 8): wgmma's swizzle.
  alignas(1024) uint16_t tokens[kStageUnits][kTileTokens][packed::kUnitK];
  packed::Unit weights[kPassPanels][kStageUnits];
};

template <int kTileTokens>
struct Item {
  Tile tile;
  Span span;
  int gemm, tile_index;
  int splits, octets;     // of the whole GEMM, to address the partial sums
  int rows[kTileTokens];  // of the input, for each token of the tile
};

template <int kTileTokens>
struct Shared {
  static constexpr int kBudget = 227 << 10;  // all that a Hopper block may have
  static constexpr int kItems = 4;
  static constexpr int kStages =
      (kBudget - kItems * sizeof(Item<kTileTokens>) - 256) / sizeof(Stage<kTileTokens>);

  Stage<kTileTokens> stages[kStages];
  Item<kTileTokens> items[kItems];
  Ring<kStages> stage_ring;
  Ring<kItems> item_ring;
  ptx::Barrier wants_item;  // the weight loader nears the end of the last one

  using StageCursor = Cursor<kStages>;

  MOE_DEVICE void init() {
    static_assert(sizeof(Shared) <= kBudget);
    stage_ring.init(1 + kGatherThreads, kConsumerWarps);
    item_ring.init(1, 1 + kGatherWarps + kConsumerWarps);
    wants_item.init(1);
    ptx::fence_async_proxy();
  }
};

// A warp's view of the items that the scheduler posts:
//   for (ItemReader items(shared); items.wait(); items.finish()) use(*items);
template <int kTileTokens>
class ItemReader {
 public:
  MOE_DEVICE explicit ItemReader(Shared<kTileTokens>& shared) : shared_(shared) {}
  MOE_DEVICE const Item<kTileTokens>& operator*() const { return shared_.items[at_.index]; }

  // False once the work has run out.
  MOE_DEVICE bool wait() {
    shared_.item_ring.wait_full(at_);
    return uniform((**this).gemm) != kChain;
  }

  MOE_DEVICE void finish() {
    __syncwarp();
    shared_.item_ring.release(at_.index);
    at_.advance();
  }

 private:
  Shared<kTileTokens>& shared_;
  Cursor<Shared<kTileTokens>::kItems> at_;
};

}  // namespace moe::cuda::gemm
