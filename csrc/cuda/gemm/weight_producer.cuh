// The warp that fills the stages with weights. Other warps load the tokens, so weights keep
// streaming while the tokens that they will meet are still being computed.
#pragma once

#include "cuda/gemm/gemm.h"
#include "cuda/gemm/pipeline.cuh"
#include "cuda/ptx/copy.cuh"

namespace moe::cuda {

template <typename Traits>
class WeightProducer {
 public:
  using Format = typename Traits::Format;

  MOE_DEVICE WeightProducer(Pipeline<Traits>& pipeline, int stages)
      : pipeline_(pipeline), at_{stages} {}

  // Calls after_stage(stages still to come) as it goes. `stage_clocks` is how long memory takes to
  // deliver one stage, or 0 not to throttle.
  template <typename AfterStage>
  MOE_DEVICE void load(const Gemm& gemm, const typename Format::Descriptors& descriptors,
                       const WorkTile& work, int stage_clocks, AfterStage after_stage) {
    constexpr int kNTiles = Traits::kConsumers, kKTiles = Traits::kStageKTiles;
    const int k_tiles = uniform(work.span.k_tiles);
    int n_tiles = uniform(work.span.end_n_tile - work.span.first_n_tile);
    typename Format::Loader loader(gemm, descriptors, work);
    // Weights that no other token tile will need should not push the tokens out of L2.
    const uint64_t policy = ptx::l2_policy(uniform(work.tile.siblings) == 1);
    int stages = ceil_div(n_tiles, kNTiles) * ceil_div(k_tiles, kKTiles);
#pragma unroll 1
    for (; n_tiles > 0; n_tiles -= kNTiles, loader.skip_n_tiles(kNTiles)) {
#pragma unroll 1
      for (int k_tile = 0; k_tile < k_tiles; k_tile += kKTiles, at_.advance()) {
        // synccheck wants every phase of a barrier waited for, and consumers need only some of
        // these.
        if constexpr (Traits::kTakesTurns) pipeline_.issued.acquire(at_);
        pipeline_.empty.acquire(at_);
        throttle(stage_clocks);
        fill_stage(loader, min(kNTiles, n_tiles), k_tile,
                   kKTiles == 1 ? 1 : min(kKTiles, k_tiles - k_tile), policy);
        after_stage(--stages);
      }
    }
  }

 private:
  static constexpr int kThrottledStages = 5;

  // Asks for a block's first stages no faster than memory can deliver them. The other warps are
  // still fetching their code, and each miss would wait behind a whole ring of weights.
  MOE_DEVICE void throttle(int stage_clocks) {
    if (requested_ == kThrottledStages) return;
    if (requested_++ > 0)
      while (static_cast<uint32_t>(clock()) - last_request_ < stage_clocks) continue;
    last_request_ = clock();
  }

  MOE_DEVICE void fill_stage(const typename Format::Loader& loader, int n_tiles, int k_tile,
                             int k_tiles, uint64_t policy) {
    auto& weights = pipeline_.stages[at_.index].weights;
    ptx::MBarrier& full = pipeline_.full[at_];
    if constexpr (Traits::kHopper) {
      if (!ptx::elect_one()) return;
      full.arrive_expect_tx(n_tiles * k_tiles * sizeof(typename Format::Tile));
#pragma unroll
      for (int i = 0; i < Traits::kConsumers; ++i)
        if (i < n_tiles) loader.tma_load(weights[i], i, k_tile, k_tiles, full, policy);
    } else {
      static_assert(Traits::kStageKTiles == 1);
#pragma unroll 1
      for (int i = 0; i < n_tiles; ++i) loader.cp_async(weights[i][0], i, k_tile);
      full.arrive_on_cp_async();
    }
  }

  Pipeline<Traits>& pipeline_;
  PipelineState at_;
  int requested_ = 0;
  uint32_t last_request_ = 0;
};

}  // namespace moe::cuda
