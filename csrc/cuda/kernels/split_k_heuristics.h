// Makes the split-K kernel's config: the one that a fitted cost finds cheapest. Needs no GPU.
#pragma once

#include "cuda/gemm/gemm.h"
#include "cuda/kernels/config.h"
#include "cuda/kernels/variants.h"
#include "cuda/runtime/gpu.h"
#include "cuda/scheduler/split_k.h"

namespace moe::cuda {

template <typename Traits>
SplitKConfig split_k_config(const Gemm& gemm, int rows, const Gpu& gpu, int tile_tokens,
                            int splits) {
  constexpr int kStageBytes = sizeof(typename Traits::Stage), kReservedBytes = 1 << 10;
  constexpr int kMostStages = 5;  // more only delay the first
  SplitKConfig c{Traits::kConsumers,
                 split_k_blocks<Traits>(),
                 tile_tokens,
                 ceil_div(rows, tile_tokens),
                 ceil_div(gemm.n_tiles, Traits::kConsumers),
                 splits};
  // The driver reserves some shared memory for each block.
  const int room =
      (gpu.shared_bytes + kReservedBytes) / c.resident - kReservedBytes - kSplitKFixedBytes;
  c.stages = clamp(ceil_div(gemm.k_tiles, splits), 2, min(room / kStageBytes, kMostStages));
  c.shared_bytes = kSplitKFixedBytes + max(c.stages * kStageBytes,
                                           reduce_buffer_bytes(c.consumers, tile_tokens, splits));
  return c;
}

// Roughly in clocks. The constants were fitted to pick the fastest config in a sweep of routers and
// shared experts on an H200, which they do to within 1% on average.
inline float split_k_cost(const SplitKConfig& c, const Gemm& gemm, const Gpu& gpu) {
  // A cluster lies within one GPC, and large ones leave some of its multiprocessors over.
  const int usable = c.splits <= 2 ? gpu.multiprocessors : max(gpu.multiprocessors * 9 / 10, 1);
  const int64_t blocks_each = ceil_div(c.blocks(), usable);  // on the busiest multiprocessor
  const float stages = ceil_div(gemm.k_tiles, c.splits), sums = c.consumers * c.tile_tokens;

  const float stage_bytes = (c.consumers * kTileN + c.tile_tokens) * kRowBytes;
  const float operand_bytes =
      2.f * gemm.weights.k * (gemm.weights.rows() + c.token_tiles * c.tile_tokens);
  const float main_loop = blocks_each * stages * (730 * c.consumers + 1.5f * sums),
              l2 = c.blocks() * stages * stage_bytes / gpu.multiprocessors / 31,
              memory = operand_bytes / gpu.multiprocessors / gpu.bytes_per_clock;
  const float reduction =
      blocks_each * sums * (46 + 73 * (c.splits - 1)) / c.splits + 130 * (c.splits - 1);
  const float waves = 45000.f * ceil_div(blocks_each, c.resident);  // one more never pays
  return max(max(main_loop, l2), memory) + reduction + waves;
}

// The order of a sum depends on the splits alone, which `batch_invariant` ties to k.
inline SplitKConfig split_k_config(const Gemm& gemm, int rows, const Gpu& gpu,
                                   bool batch_invariant = false) {
  const int invariant_splits = gemm.k_tiles >= 32 ? 4 : min(gemm.k_tiles, 2);
  if (!gpu.hopper) return split_k_config<SplitKSm80<bf16, float>>(gemm, rows, gpu, 64, 1);
  SplitKConfig best{};
  float least = 0;
  const auto try_shape = [&](auto traits, int first_tokens) {
    using Traits = decltype(traits);
    for (int tokens = first_tokens; tokens <= Traits::kTileTokens; tokens += Traits::kTokenStep) {
      // 8 is the largest cluster that every Hopper GPU allows.
      for (const int splits : {1, 2, 3, 4, 6, 8}) {
        if (batch_invariant ? splits != invariant_splits : splits > gemm.k_tiles) continue;
        const SplitKConfig c = split_k_config<Traits>(gemm, rows, gpu, tokens, splits);
        const float cost = split_k_cost(c, gemm, gpu);
        if (!best.splits || cost < least) best = c, least = cost;
      }
    }
  };
  try_shape(SplitKSmallSm90<bf16, float>(), 16);
  try_shape(SplitKMediumSm90<bf16, float>(), 96);
  if (gemm.n_tiles > 1) try_shape(SplitKLargeSm90<bf16, float>(), 64);
  return best;
}

// Over the decode and the prefill kernel, for a dense GEMM on Hopper. Once its largest blocks need
// more than a wave, the prefill kernel wins: it is persistent, and hides its epilogues.
inline bool prefers_split_k(const Gemm& gemm, int rows, const Gpu& gpu) {
  using Largest = SplitKLargeSm90<bf16, float>;
  return int64_t{ceil_div(rows, Largest::kTileTokens)} *
             ceil_div(gemm.n_tiles, Largest::kConsumers) <=
         gpu.multiprocessors;
}

}  // namespace moe::cuda
