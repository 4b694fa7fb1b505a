// How tokens and weights are cut into tiles, and what a tile costs. Plain C++, for host and device.
#pragma once

#include "common/fast_divisor.h"
#include "common/limits.h"
#include "cuda/gemm/traits.h"

namespace moe::cuda {

constexpr int kMaxGroups = kMaxExperts + kMaxSharedExperts;

// The tokens of one expert.
struct TokenGroup {
  int expert, first_slot, tokens;

  MOE_INLINE int tiles(int tile_tokens) const { return ceil_div(tokens, tile_tokens); }

  // Tiles are equal to within one `step` of tokens: two of 72 run faster than 128 and 16.
  MOE_INLINE TokenTile tile(int index, int tiles, uint32_t step) const {
    if (tiles == 1) return {expert, first_slot, tokens, 1};
    const uint32_t steps = ceil_div<uint32_t>(tokens, step);
    const int each = steps / tiles, extra = steps % tiles;
    const int begin = step * (index * each + min(index, extra));
    const int size = step * (each + (index < extra));
    return {expert, first_slot + begin, min(size, tokens - begin), tiles};
  }
};

// One expert's matrix, as the passes that a scheduler deals out. It may cut them between steps.
struct WeightTiling {
  int n_tiles, k_tiles;
  int passes, pass_n_tiles;
  int steps, step_k_tiles;  // of a pass
  FastDivisor by_steps;

  static WeightTiling of(int n_tiles, int k_tiles, int consumers) {
    return {n_tiles, k_tiles, ceil_div(n_tiles, consumers), consumers,
            k_tiles, 1,       FastDivisor(k_tiles)};
  }

  // Cuts after every `step` n-tiles, but never in k: each sum then has one order, whatever the
  // batch.
  static WeightTiling with_whole_k(int n_tiles, int k_tiles, int step) {
    return {n_tiles, k_tiles, ceil_div(n_tiles, step), step, 1, k_tiles, FastDivisor(1)};
  }

  MOE_INLINE int all_steps() const { return passes * steps; }
};

// What a stage costs a block, in clocks for each m64 MMA: max(least, fixed + each_n8 * n8s).
struct StageCosts {
  int tile_tokens, token_step;
  int least, fixed, each_n8;

  // Tensor cores that take longer than the loop itself hide most of its fixed cost.
  StageCosts with_n8_clocks(int clocks) const {
    constexpr int kExposed = 10;
    return {tile_tokens, token_step, least, min(fixed, kExposed), max(each_n8, clocks)};
  }

  // Of each of the `tiles` that share `tokens`.
  MOE_INLINE int of_stage(int tokens, int tiles = 1) const {
    const uint32_t n8s = ceil_div(tokens, kN8);
    return max<int>(least, fixed + each_n8 * (tiles > 1 ? ceil_div(n8s, tiles) : n8s));
  }
};

}  // namespace moe::cuda
