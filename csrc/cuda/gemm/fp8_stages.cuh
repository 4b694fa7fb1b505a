// Fills the stages of W4A8's second GEMM: its tokens, and the factors that fp8_sums.cuh applies.
#pragma once

#include "cuda/gemm/fp8_rows.cuh"
#include "cuda/gemm/pipeline.cuh"
#include "cuda/ptx/copy.cuh"

namespace moe::cuda {

// The units of one token's sums in W4A8's second GEMM: powers of two, divided as integers.
class Fp8Units {
 public:
  MOE_DEVICE float value() const { return bit_cast<float>(bits_); }

  // Returns the factor for the sums. Those could overflow in the units of a k-tile that is all
  // zeros, so a k-tile counts as no less than 2^-64 of the largest before it.
  MOE_DEVICE float move_to(float scale) {
    const int from = bits_, to = bit_cast<int>(scale);
    largest_ = max(largest_, to), bits_ = max(to, largest_ - (64 << 23));
    return bit_cast<float>(max(from - bits_ + (127 << 23), 0));
  }

 private:
  int bits_ = 0, largest_ = 0;
};

// Scales are loaded one stage ahead.
template <typename Traits>
MOE_DEVICE void fill_with_factors(Pipeline<Traits>& pipeline, PipelineState& at, const Gemm& gemm,
                                  const WorkTile& work, uint64_t policy) {
  constexpr int kEach = ceil_div(Traits::kTileTokens, kRowThreads);
  const StagedFp8 staged(gemm, work.tile);
  const int thread = threadIdx.x % kRowThreads, tokens = uniform(work.tile.tokens);
  const int first = uniform(work.span.first_k_tile), last = first + uniform(work.span.k_tiles) - 1;
  const auto for_my_tokens = [&](auto body) {
#pragma unroll
    for (int i = 0; i < kEach; ++i)
      if (i * kRowThreads + thread < tokens) body(i, i * kRowThreads + by_thread(thread));
    __syncwarp();
  };
  float scales[kEach];
  const auto load_scales = [&](int k_tile) {
    for_my_tokens(
        [&](int i, int) { scales[i] = __ldcg(staged.scales(k_tile) + thread + i * kRowThreads); });
  };

  Fp8Units units[kEach];
  bool first_pass = true;
  load_scales(first);
  for_each_stage<Traits>(at, work.span, [&](int k_tile) {
    pipeline.empty.acquire(at);
    ptx::MBarrier& full = pipeline.full[at];
    if (uniform(thread) == 0 && ptx::elect_one()) {
      full.expect_tx(tokens * kRowBytes);
      ptx::tma_load_1d(pipeline.stages[at.index].tokens, staged.rows(k_tile), tokens * kRowBytes,
                       full, policy);
    }
    const bool promotes = (k_tile - first) % kPromotedKTiles == 0;
    for_my_tokens([&](int i, int place) {
      if (k_tile == first) units[i] = {};
      const float before = units[i].value(), factor = units[i].move_to(scales[i]);
      pipeline.fp8.of_stage[at.index][place] = promotes ? before : factor;
      if (first_pass && k_tile == last)
        pipeline.fp8.of_work_tile[&work - pipeline.work][place] = units[i].value();
    });
    pipeline.full.arrive(at);
    first_pass &= k_tile != last;
    load_scales(k_tile == last ? first : k_tile + 1);
  });
}

}  // namespace moe::cuda
