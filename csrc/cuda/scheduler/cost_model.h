// Whether the decode or the prefill kernel is faster: a model in clocks, for host and device. Its
// constants were measured on H100 and H200.
#pragma once

#include "cuda/scheduler/tiling.h"

namespace moe::cuda {

// The rows of a call, and the groups that have any.
struct Load {
  int rows, groups;

  MOE_INLINE int mean() const { return ceil_div(rows, max(groups, 1)); }
};

struct CostModel {
  StageCosts decode, prefill;
  float memory;          // clocks in which one MMA's weights arrive
  float prefill_memory;  // the same, or more where a short pass waits for its epilogue
  float mmas;            // for each block, from one token tile
  float waves;           // of the prefill kernel's first GEMM, from one token tile
  float idling;          // the decode kernel's slowdown, where the last pass leaves consumers idle
  float sorting;         // clocks for each row, which every block of the decode kernel spends
  bool chained;          // there are two GEMMs

  MOE_INLINE bool prefers_decode(Load load) const {
    if (load.groups == 0) return true;
    const int mean = load.mean();
    return sorting * load.rows + decode_clocks(load.groups, mean) <=
           prefill_clocks(load.groups, mean);
  }

  MOE_INLINE float decode_clocks(int groups, int mean) const {
    // Groups are uneven, and many spill into one more tile before the mean does.
    const int large = mean + (groups > 1 ? static_cast<int>(2 * sqrtf(mean)) : 0);
    const int tiles = ceil_div(large, decode.tile_tokens);
    // Wider tiles have larger fix-ups, and leave a block that has fallen behind less room to catch
    // up.
    const float overhead = 1 + min(0.005f * mean, 0.1f);
    // Over many groups, equal ranges get less of the bandwidth than dynamic work tiles do.
    const float slowdown = 1 + 0.02f * min(groups / 128.f, 1.f);
    return overhead * mmas * groups *
           max(slowdown * memory, idling * tiles * decode.of_stage(mean, tiles));
  }

  MOE_INLINE float prefill_clocks(int groups, int mean) const {
    constexpr float kLaunches = 11500;  // the planner, the uneven end and the finalize
    const int tiles = ceil_div(mean, prefill.tile_tokens);
    // Work tiles run in waves. A second GEMM fills the last wave of the first.
    const float busy = waves * groups * tiles,
                padding = chained && busy > 1 ? 1 : ceilf(busy) / busy;
    return kLaunches +
           mmas * groups * max(prefill_memory, padding * tiles * prefill.of_stage(mean, tiles));
  }
};

}  // namespace moe::cuda
