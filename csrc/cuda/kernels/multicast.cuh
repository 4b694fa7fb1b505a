// The kernel for a router on a long batch: many tokens, few rows of weights, float32 results.
//
// Such a GEMM is bound by how fast a multiprocessor receives its operands. So the two blocks of a
// cluster take the same tokens and different weights, and each loads half of the tokens for both
// by TMA multicast. All blocks go through k in step, which measures faster than staggered starts.
//
// The weights need no dequantizing, so unlike the other kernels this one computes
// tokens * weights^T, with both operands in shared memory.
//
//   consumer warps   a warp group for each 64 tokens
//   the last warp    loads both operands
#pragma once

#include "cuda/gemm/pipeline.cuh"
#include "cuda/kernels/params.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/pdl.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/runtime/tensor_map.h"

namespace moe::cuda {

struct MulticastParams {
  TensorMap tokens, weights;
  const float* bias;  // [n], or null
  float* out;         // [rows, n]
  int rows, n, k_tiles, stages;
  FastDivisor by_n_tiles;
  int n_tiles;
  bool next_is_ours;
};

template <typename In, int kTokens, int kN>
class MulticastBlock {
 public:
  static constexpr int kWarpTokens = 16, kWarps = kTokens / kWarpTokens;  // of consumers
  static constexpr int kThreads = (kWarps + 1) * kWarpSize;
  static constexpr int kLoadedTokens = kTokens / kMulticastBlocks;  // by each block

  // Both have the 128-byte swizzle.
  struct alignas(1024) Stage {
    In tokens[kTokens][kTileK], weights[kN][kTileK];
  };

  struct SharedStorage {
    BarrierRing<kMaxMulticastStages> full, empty;
    Stage stages[kMaxMulticastStages];  // only as many exist as fit the shared memory
  };

  MOE_DEVICE MulticastBlock(const MulticastParams& p, SharedStorage& shared)
      : p_(p), shared_(shared) {
    const int token_tile = p.by_n_tiles.divide(blockIdx.x);
    own_token_ = token_tile * kTokens, own_column_ = (blockIdx.x - token_tile * p.n_tiles) * kN;
    // TMA is slow to fill in zeros, so a tile that would pass the end overlaps the one before.
    first_token_ = clamp(p.rows - kTokens, 0, own_token_);
    first_column_ = clamp(p.n - kN, 0, own_column_);
  }

  MOE_DEVICE void run() {
    const int warp = uniform(threadIdx.x / kWarpSize);
    if (warp == kWarps) {
      if (lane_id() == 0)
        ptx::prefetch_tensor_map(&p_.tokens), ptx::prefetch_tensor_map(&p_.weights);
    } else {
#pragma unroll 1
      for (int stage = warp; stage < p_.stages; stage += kWarps)
        shared_.full.init(stage, 1), shared_.empty.init(stage, kWarps * kMulticastBlocks);
      // TMA will complete its bytes on `full`, through the async proxy.
      ptx::fence_proxy_async_shared();
      ptx::fence_mbarrier_init();
    }
    ptx::cluster_sync_relaxed();
    ptx::pdl_wait();
    if (p_.next_is_ours) ptx::pdl_launch_dependents();
    if (warp == kWarps) return produce();
    float sums[kN / 2] = {};
    multiply(warp / kConsumerWarps, sums);
    store(warp, sums);
  }

 private:
  // A stage is empty only when the consumers of both blocks have freed it, since a multicast
  // writes to both.
  MOE_DEVICE void produce() {
    constexpr uint16_t kWholeCluster = (1 << kMulticastBlocks) - 1;
    const int part = blockIdx.x % kMulticastBlocks * kLoadedTokens;
    PipelineState at{p_.stages};
#pragma unroll 1
    for (int k = 0; k < p_.k_tiles * kTileK; k += kTileK, at.advance()) {
      shared_.empty[at].wait(at.phase ^ 1);  // a stage is too short for acquire() to sleep
      if (!ptx::elect_one()) continue;
      Stage& stage = shared_.stages[at.index];
      ptx::MBarrier& full = shared_.full[at];
      full.arrive_expect_tx(sizeof(Stage));
      ptx::tma_multicast_2d(stage.tokens[part], &p_.tokens, k, first_token_ + part, full,
                            kWholeCluster);
      ptx::tma_load_2d(stage.weights, &p_.weights, k, first_column_, full);
    }
  }

  // A stage's wgmmas are still running when the next one's are issued.
  MOE_DEVICE void multiply(int consumer, float (&sums)[kN / 2]) {
    PipelineState at{p_.stages}, previous = at;
    pin(sums);
#pragma unroll 1
    for (int k_tile = 0; k_tile < p_.k_tiles; ++k_tile, previous = at, at.advance()) {
      shared_.full.wait(at);
      const Stage& stage = shared_.stages[at.index];
      const uint32_t a = wgmma::start_of(stage.tokens[consumer * kConsumerWarps * kWarpTokens]),
                     b = wgmma::start_of(stage.weights);
      wgmma::fence();
#pragma unroll
      for (int step = 0; step < kSteps; ++step)
        wgmma::mma<In>(sums, wgmma::descriptor(a + 2 * step), wgmma::descriptor(b + 2 * step));
      wgmma::commit();
      wgmma::wait<1>();
      // The last lap frees nothing: no producer would wait for it, so the peer might have exited.
      const bool is_refilled = k_tile > 0 && k_tile - 1 + p_.stages < p_.k_tiles;
      if (is_refilled && lane_id() < kMulticastBlocks)
        ptx::arrive_at_peer(shared_.empty[previous], lane_id());
    }
    wgmma::wait<0>();
    pin(sums);
  }

  static MOE_DEVICE void pin(float (&sums)[kN / 2]) {
#pragma unroll
    for (int i = 0; i < kN / 2; ++i) wgmma::pin(sums[i]);
  }

  // In each n8, a thread holds two neighbouring columns of two tokens that are 8 apart.
  MOE_DEVICE void store(int warp, float (&sums)[kN / 2]) const {
    const int token = first_token_ + warp * kWarpTokens + lane_id() / 4,
              column = first_column_ + 2 * (lane_id() % 4);
    if (p_.bias) {
#pragma unroll
      for (int i = 0; i < kN / 2; ++i)
        sums[i] += p_.bias[min(column + i / 4 * kN8 + i % 2, p_.n - 1)];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = token + 8 * half;
      if (row < own_token_ || row >= p_.rows) continue;
      float* const out = p_.out + int64_t{row} * p_.n;
#pragma unroll
      for (int n8 = 0; n8 < kN / kN8; ++n8)
        if (const int at = column + n8 * kN8; at >= own_column_ && at < p_.n)
          *reinterpret_cast<float2*>(out + at) = {sums[4 * n8 + 2 * half],
                                                  sums[4 * n8 + 2 * half + 1]};
    }
  }

  const MulticastParams& p_;
  SharedStorage& shared_;
  int first_token_, first_column_;  // that are multiplied
  int own_token_, own_column_;      // the first that are stored
};

template <typename Block>
__global__ void __launch_bounds__(Block::kThreads, 1)
    multicast_kernel(const __grid_constant__ MulticastParams p) {
  if constexpr (ptx::kHasWgmma) {
    extern __shared__ __align__(1024) char memory[];
    Block(p, *reinterpret_cast<typename Block::SharedStorage*>(memory)).run();
  }
}

template <typename In, int kTokens, int kN>
void launch_multicast_tile(const Launcher& on, const Gemm& gemm, int rows,
                           const MulticastConfig& config, bool next_is_ours) {
  using Block = MulticastBlock<In, kTokens, kN>;
  static_assert(offsetof(typename Block::SharedStorage, stages) == kMulticastFixedBytes);
  const Weights& w = gemm.weights;
  const TensorAxis k{w.k, sizeof(In), kTileK};
  const MulticastParams p{
      make_tensor_map(gemm.in, {k, {rows, gemm.in_pitch, Block::kLoadedTokens}}),
      make_tensor_map(w.values[0], {k, {w.n, gemm.in_pitch, kN}}),
      static_cast<const float*>(gemm.biases[0]),
      static_cast<float*>(gemm.out),
      rows,
      w.n,
      gemm.k_tiles,
      config.stages,
      FastDivisor(config.n_tiles),
      config.n_tiles,
      next_is_ours};
  constexpr auto kernel = multicast_kernel<Block>;
  on.allow_all_shared_memory<kernel>();
  on.launch_clusters(kernel, config.blocks(), kMulticastBlocks, Block::kThreads,
                     config.shared_bytes, p);
}

template <typename In>
void launch_multicast(const Launcher& on, const Gemm& gemm, int rows, const MulticastConfig& config,
                      bool next_is_ours) {
  const auto with_tokens = [&](auto tokens) {
    constexpr int kTokens = decltype(tokens)::value;
    return config.tile_n == 32   ? launch_multicast_tile<In, kTokens, 32>
           : config.tile_n == 64 ? launch_multicast_tile<In, kTokens, 64>
                                 : launch_multicast_tile<In, kTokens, 128>;
  };
  const auto launch =
      config.tile_tokens == 64 ? with_tokens(Constant<64>()) : with_tokens(Constant<128>());
  launch(on, gemm, rows, config, next_is_ours);
}

}  // namespace moe::cuda
