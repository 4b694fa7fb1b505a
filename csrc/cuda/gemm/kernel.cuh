// The persistent kernel that runs both GEMMs of an MoE, one block on each multiprocessor.
//
// It computes weights * tokens^T, because only wgmma's A operand can come from registers: weights
// stay 4-bit until they are there, and tokens are the operand whose width is free.
//
//   warps 0-7    two consumer warp groups: a panel each, decode, wgmma, epilogue
//   warp  8      scheduler: tickets to items
//   warp  9      weights: bulk copies
//   warps 10-11  tokens: gathered with cp.async
#pragma once

#include <atomic>

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/launch.h"
#include "cuda/gemm/producers.cuh"

namespace moe::cuda::gemm {

template <typename T, int kOctets, int kTileTokens>
MOE_DEVICE void consume_item(const Params& p, Shared<kTileTokens>& shared,
                             typename Shared<kTileTokens>::StageCursor& at, int consumer,
                             const Item<kTileTokens>& item) {
  const Gemm& gemm = p.gemms[uniform(item.gemm)];
  const int units = uniform(item.span.units), end = uniform(item.span.end_panel);
  int panel = uniform(item.span.first_panel) + consumer;
#pragma unroll 1
  for (; panel < end; panel += kPassPanels) {
    const RowScales scales(gemm, item.tile.expert, panel);
    Accumulators<kOctets> sums;
    multiply<T>(shared, at, consumer, units, sums);
    bool complete = true;
    if constexpr (kTileTokens <= kNarrowTile)
      if (uniform(item.splits) > 1) complete = meet_splits(gemm, item, panel, sums);
    if (complete) store_results<T>(gemm, item.tile, panel, scales, sums);
    if (complete && uniform(item.gemm) == 0)
      ptx::warp_increment(p.finished_warps + item.tile_index);
  }
  // With an odd number of panels, one consumer sits out the last pass and only turns the ring.
  if (panel - consumer >= end) return;
#pragma unroll 1
  for (int unit = 0; unit < units; unit += kStageUnits, at.advance()) {
    shared.stage_ring.wait_full(at);
    __syncwarp();
    shared.stage_ring.release(at.index);
  }
}

// Runs the code that is exactly as wide as the tile, found by bisection. Each width has its own
// epilogue too: ptxas serializes wgmmas whose accumulators are shared between widths.
template <typename T, int kLow, int kHigh, typename... Args>
MOE_DEVICE void consume_octets(int octets, Args&&... args) {
  constexpr int kMiddle = (kLow + kHigh) / 2;
  if constexpr (kLow == kHigh)
    consume_item<T, kLow>(args...);
  else if (octets <= kMiddle)
    consume_octets<T, kLow, kMiddle>(octets, args...);
  else
    consume_octets<T, kMiddle + 1, kHigh>(octets, args...);
}

template <typename T, int kTileTokens>
MOE_DEVICE void consume(const Params& p, Shared<kTileTokens>& shared, int consumer) {
  typename Shared<kTileTokens>::StageCursor at;
  for (ItemReader items(shared); items.wait(); items.finish()) {
    const int octets = uniform(ceil_div((*items).tile.tokens, kOctet));
    consume_octets<T, 1, kTileTokens / kOctet>(octets, p, shared, at, consumer, *items);
  }
}

template <typename T, int kTileTokens>
__global__ void __launch_bounds__(kThreads, 1) gemm_kernel(const __grid_constant__ Params p) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<kTileTokens>*>(memory);
  if (threadIdx.x == 0) shared.init();
  __syncthreads();
  const int warp = uniform(threadIdx.x / kWarpSize);
  ptx::wait_for_previous_grid();
  ptx::allow_next_grid();

  // Wide accumulators need registers from the producers.
  constexpr bool kWide = kTileTokens == kWideTile;
  if (warp < kConsumerWarps) {
    if constexpr (kWide) ptx::grow_registers<224>();
    consume<T>(p, shared, warp / kPanelWarps);
  } else {
    if constexpr (kWide) ptx::shrink_registers<56>();
    if (warp == kConsumerWarps)
      schedule(p, shared);
    else if (warp == kConsumerWarps + 1)
      load_weights(p, shared);
    else
      gather_tokens(p, shared, threadIdx.x % kGatherThreads);
  }
}

template <typename T, int kTileTokens>
void launch_kernel(const Launcher& on, const Params& p) {
  constexpr auto kernel = gemm_kernel<T, kTileTokens>;
  constexpr int kBytes = sizeof(Shared<kTileTokens>);
  static std::atomic<bool> prepared[kMaxDevices];
  if (!prepared[on.device()]) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kBytes));
    prepared[on.device()] = true;
  }
  on.launch_early(kernel, on.multiprocessors(), kThreads, kBytes, p);
}

template <typename T>
void launch(const Launcher& on, const Params& p, int tile_tokens) {
  tile_tokens == kNarrowTile ? launch_kernel<T, kNarrowTile>(on, p)
                             : launch_kernel<T, kWideTile>(on, p);
}

}  // namespace moe::cuda::gemm
