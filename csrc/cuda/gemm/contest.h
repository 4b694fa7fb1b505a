// Which kernel is faster on a load: a model in clocks, for host and device.
#pragma once

#include "cuda/gemm/tiles.h"

namespace moe::cuda::gemm {

// The rows of a call, and the groups that have any.
struct Load {
  int rows, groups;
};

struct Contest {
  Costs narrow, wide;
  float memory;  // clocks in which one MMA's weights arrive
  float mmas;    // for each block, from one tile
  float waves;   // of the wide kernel's first GEMM, from one tile
  bool chained;

  MOE_INLINE bool narrow_wins(Load load) const {
    if (load.groups == 0) return true;
    const int mean = ceil_div(load.rows, load.groups);
    return narrow_clocks(load.groups, mean) <= wide_clocks(load.groups, mean);
  }

  MOE_INLINE float narrow_clocks(int groups, int mean) const {
    // Groups are uneven, and many spill into one more tile before the mean does.
    const int large = mean + (groups > 1 ? static_cast<int>(2 * sqrtf(mean)) : 0);
    const int tiles = ceil_div(large, narrow.tile_tokens);
    // Wider tiles have larger relays, and leave a block that has fallen behind less room to catch
    // up.
    const float drag = 1 + lesser(0.004f * mean, 0.1f);
    return drag * mmas * groups * greater<float>(memory, tiles * narrow.of_stage(mean, tiles));
  }

  MOE_INLINE float wide_clocks(int groups, int mean) const {
    constexpr float kLaunches = 9000;  // the planner, and the uneven end
    const int tiles = ceil_div(mean, wide.tile_tokens);
    // Tickets go in waves. A second GEMM fills the last wave of the first.
    const float busy = waves * groups * tiles,
                padding = chained && busy > 1 ? 1 : ceilf(busy) / busy;
    return kLaunches +
           mmas * groups * greater(memory, padding * tiles * wide.of_stage(mean, tiles));
  }
};

}  // namespace moe::cuda::gemm
