// What empties the stages: warp groups that multiply one n-tile each, and finish it on their own.
//
// They compute weights * tokens^T, because only wgmma's A operand can come from registers, where
// weights are dequantized, and only B's width is free.
#pragma once

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/fp8_rows.cuh"
#include "cuda/gemm/fp8_sums.cuh"
#include "cuda/gemm/mainloop_mma_sync.cuh"
#include "cuda/gemm/mainloop_wgmma.cuh"

namespace moe::cuda {

template <typename Traits>
class Consumer {
 public:
  MOE_DEVICE Consumer(Pipeline<Traits>& pipeline, int stages, int index, const Weights& weights)
      : pipeline_(pipeline), reader_(weights), at_{stages}, index_(index) {}

  // Adds the next stages to `sums`.
  template <typename W, typename Hook = std::nullptr_t>
  MOE_DEVICE void multiply(const Gemm& gemm, int k_tiles, Accumulators<W>& sums,
                           Hook&& hook = nullptr) {
    if constexpr (Traits::kMainloop == Mainloop::kMmaSync)
      mainloop_mma_sync(pipeline_, at_, reader_, index_, k_tiles, sums);
    else if constexpr (Traits::kMainloop == Mainloop::kWgmma)
      mainloop_wgmma(pipeline_, at_, reader_, index_, k_tiles, gemm.gathered, sums, hook);
    else if constexpr (Traits::kMainloop == Mainloop::kWgmmaPingPong)
      mainloop_wgmma_ping_pong(pipeline_, at_, reader_, index_, k_tiles, sums, hook);
    else
      mainloop_wgmma_pipelined(pipeline_, at_, reader_, index_, k_tiles, gemm.gathered, sums);
  }

  // Releases the stages of a pass that has no n-tile left for this consumer.
  MOE_DEVICE void skip(int k_tiles) {
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; k_tile += Traits::kStageKTiles, at_.advance()) {
      pipeline_.full.wait(at_);
      __syncwarp();
      pipeline_.empty.arrive(at_);
    }
  }

  // Multiplies and stores work tiles until they run out. Between the two it calls reduce(GEMM,
  // work tile, sums), which returns false if it has handed the sums to another block instead.
  //
  // Each width has its own code, epilogue included: ptxas serializes wgmmas whose accumulators are
  // shared between widths.
  template <typename Reduce>
  MOE_DEVICE void run(const Gemm* gemms, int num_gemms, Reduce reduce) {
    pipeline_.for_each_work_tile([&](const WorkTile& work, PipelineState place) MOE_LAMBDA {
      if constexpr (Traits::kMega) pipeline_.products.ready.wait(place);
      with_width<Traits>(work.tile.tokens, [&](auto width) MOE_LAMBDA {
        run_passes<decltype(width)>(gemms, work, place, reduce);
      });
      const bool stages = uniform(work.gemm) + 1 < num_gemms;
      if constexpr (Traits::kFp8)
        if (stages && uniform(work.span.first_k_tile) == 0) round_activations<Traits>(gemms, work);
      __syncwarp();
      if (stages) pipeline_.stored.arrive(place);
    });
  }

 private:
  using Format = typename Traits::Format;

  template <typename W, typename Reduce>
  MOE_DEVICE void run_passes(const Gemm* gemms, const WorkTile& work, PipelineState place,
                             Reduce reduce) {
    const int index = uniform(work.gemm);
    const Gemm& gemm = gemms[index];
    const int k_tiles = uniform(work.span.k_tiles), end = uniform(work.span.end_n_tile);
    int n_tile = uniform(work.span.first_n_tile) + index_;
#pragma unroll 1
    for (; n_tile < end; n_tile += Traits::kConsumers) {
      const typename Format::RowScales row_scales(gemm, work.tile.expert, n_tile);
      Accumulators<W> sums;
      if constexpr (Traits::kFp8) {
        Fp8Sums<Traits, W> hook(pipeline_, reader_, index_, gemm, index > 0, place, sums);
        multiply(gemm, k_tiles, sums, hook);
        hook.end();
      } else {
        multiply(gemm, k_tiles, sums);
      }
      if (!reduce(index, work, sums)) return;
      float scales[4];
      row_scales.get(scales);
      char* const* rows = nullptr;
      if constexpr (Traits::kMega) rows = pipeline_.products.of[place.index];
      store_results<Traits>(gemm, work.tile, n_tile, scales, sums, rows);
    }
    if (n_tile - index_ < end) skip(k_tiles);
  }

  Pipeline<Traits>& pipeline_;
  const typename Format::template Reader<typename Traits::In> reader_;
  PipelineState at_;
  int index_;
};

}  // namespace moe::cuda
