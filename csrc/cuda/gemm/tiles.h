// The words in which the GEMMs' work is described. Plain C++, for host and device.
//
// Each *group* of tokens, an expert's, fills a run of *slots*. A *tile* is as many of them as one
// MMA takes, in *octets* of 8. A block multiplies a tile by one panel for each of its consumers in
// a *pass* over k, and k advances by *stages*. An *item* is what a block is handed at a time.
#pragma once

#include "format/packed.h"

namespace moe::cuda::gemm {

constexpr int kOctet = 8;
constexpr int kChain = 2;  // GEMMs in a launch, at most: the second reads what the first writes
constexpr int kPanelWarps = 4;
constexpr int kMaxStages = 8;
constexpr int kUnitMmas = 2 * packed::kSteps;  // of m64k16

// How a kernel's block is built. kHopper selects wgmma and bulk copies over mma.sync and cp.async.
template <bool kIsHopper, int kWarpGroups, int kUnits, int kTokens>
struct Blocking {
  static constexpr bool kHopper = kIsHopper;
  static constexpr int kConsumers = kWarpGroups, kStageUnits = kUnits, kTileTokens = kTokens;
  static constexpr bool kNarrow = kConsumers == 4;
  static constexpr int kConsumerWarps = kConsumers * kPanelWarps;
  static constexpr int kWarps = kConsumerWarps + 4, kThreads = 32 * kWarps;

  struct Stage {
    // One 128-byte row a token. Its 16-byte chunk c lies at c ^ (token % 8): wgmma's swizzle, which
    // also keeps ldmatrix free of bank conflicts.
    alignas(1024) uint16_t tokens[kStageUnits][kTileTokens][packed::kUnitK];
    packed::Unit weights[kConsumers][kStageUnits];
  };
};

// With few tokens decoding is the work, and four warp groups share it. With many, two have the
// registers for accumulators.
using NarrowSm90 = Blocking<true, 4, 1, 64>;
using WideSm90 = Blocking<true, 2, 2, 152>;
using NarrowSm80 = Blocking<false, 4, 1, 32>;
using WideSm80 = Blocking<false, 2, 1, 96>;

constexpr int kExpertsPerThread = 2;  // in a census
constexpr int kLeastWideTile = 64;    // that a planner may be told to keep under
constexpr int kRowBytes = sizeof(uint16_t) * packed::kUnitK;  // of a token, in one unit

// Divides numbers below 2^31 by one that the host knows: two instructions rather than twenty.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(uint32_t by) {
    while (uint64_t{1} << bits_ < by) ++bits_;
    factor_ = ceil_div(uint64_t{1} << (31 + bits_), by);
  }
  MOE_INLINE uint32_t divide(uint32_t x) const { return uint64_t{2 * x} * factor_ >> 32 >> bits_; }

 private:
  uint32_t factor_ = 0, bits_ = 0;
};

struct alignas(16) Tile {
  int expert, first_slot, tokens;
  int siblings;  // tiles of this expert, this one included
};

struct Group {
  int expert, first_slot, tokens;

  MOE_INLINE int tiles(int tile_tokens) const { return ceil_div(tokens, tile_tokens); }

  // Tiles are equal to within an octet: two of 72 run faster than 128 and 16.
  MOE_INLINE Tile tile(int index, int tiles) const {
    if (tiles == 1) return {expert, first_slot, tokens, 1};
    const uint32_t octets = ceil_div(tokens, kOctet);
    const int each = octets / tiles, extra = octets % tiles;
    const int begin = kOctet * (index * each + lesser(index, extra));
    const int size = kOctet * (each + (index < extra));
    return {expert, first_slot + begin, lesser(size, tokens - begin), tiles};
  }
};

// What a stage costs a block, in clocks for each m64k16 MMA. Measured on Hopper.
struct Costs {
  int tile_tokens;
  int least, fixed, each_octet;

  // Of each of the `tiles` that share `tokens`.
  MOE_INLINE int of_stage(int tokens, int tiles = 1) const {
    const uint32_t octets = ceil_div(tokens, kOctet);
    return greater<int>(least, fixed + each_octet * (tiles > 1 ? ceil_div(octets, tiles) : octets));
  }
};

template <typename Blocking>
constexpr Costs costs_of() {
  constexpr int kTokens = Blocking::kTileTokens;
  if (Blocking::kHopper)
    return Blocking::kNarrow ? Costs{kTokens, 25, 22, 3} : Costs{kTokens, 42, 10, 4};
  return Blocking::kNarrow ? Costs{kTokens, 24, 19, 5} : Costs{kTokens, 42, 14, 6};
}

// The size of one expert's matrix, and of a block's way through it.
struct Extent {
  int panels, units;
  int passes;
  Divisor by_units;
};

inline Extent extent_of(int rows, int k, int pass_panels) {
  const int panels = packed::panels_of(rows);
  return {panels, packed::units_of(k), ceil_div(panels, pass_panels), Divisor(packed::units_of(k))};
}

// Whole passes, or a part of one.
struct alignas(16) Span {
  int first_panel, end_panel;
  int first_unit, units;
};

struct Item {
  Tile tile;
  Span span;
  int gemm;     // kChain once the work has run out
  int helpers;  // blocks after this one that multiply the rest of its pass
  int counter;  // where the first GEMM counts the panels that it has stored of this tile,
  int quota;    // and the count that the second waits for
};

}  // namespace moe::cuda::gemm
