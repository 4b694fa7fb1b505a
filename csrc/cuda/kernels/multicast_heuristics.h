// Makes the multicast kernel's config, and says when that kernel beats split-K. Needs no GPU.
#pragma once

#include "cuda/gemm/gemm.h"
#include "cuda/kernels/config.h"
#include "cuda/kernels/variants.h"
#include "cuda/runtime/gpu.h"

namespace moe::cuda {

inline MulticastConfig multicast_config(int rows, int n, const Gpu& gpu, int tile_tokens,
                                        int tile_n) {
  const int stage_bytes = (tile_tokens + tile_n) * kRowBytes;
  const int stages =
      min((gpu.shared_bytes - kMulticastFixedBytes) / stage_bytes, kMaxMulticastStages);
  return {tile_tokens,
          tile_n,
          ceil_div(rows, tile_tokens),
          round_up(ceil_div(n, tile_n), kMulticastBlocks),
          stages,
          kMulticastFixedBytes + stages * stage_bytes};
}

// A block's time goes to receiving its operands, so this takes the tile with the fewest rows for
// the busiest multiprocessor.
inline MulticastConfig multicast_config(int rows, int n, const Gpu& gpu) {
  const auto cost = [&](const MulticastConfig& c) {
    return ceil_div(c.blocks(), gpu.multiprocessors) * (c.tile_tokens + c.tile_n);
  };
  MulticastConfig best{};
  for (const int tile_tokens : {64, 128})
    for (const int tile_n : {32, 64, 128})
      if (const MulticastConfig c = multicast_config(rows, n, gpu, tile_tokens, tile_n);
          !best.stages || cost(c) < cost(best))
        best = c;
  return best;
}

// This kernel does not cut k, so it takes a fixed time for each k-tile until the GPU is full. The
// split-K kernel shares all its work out, but starts and ends more slowly. The constants are in
// units of that fixed time, and were measured on an H200.
inline bool prefers_multicast(const Gemm& gemm, int rows, const Gpu& gpu) {
  constexpr float kSplitKOverhead = 17, kSplitKStage = 3.7f;  // of 64 tokens
  const float stages = static_cast<float>(ceil_div(rows, 64)) * gemm.n_tiles * gemm.k_tiles;
  return gpu.hopper && gemm.k_tiles < kSplitKOverhead + kSplitKStage * stages / gpu.multiprocessors;
}

}  // namespace moe::cuda
