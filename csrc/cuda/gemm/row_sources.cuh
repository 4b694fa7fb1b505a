// Where the tokens of a stage come from. Two warps call one of these for each work tile:
//
//   load_gathered    any rows of the input, by cp.async
//   load_contiguous  consecutive rows of the input, by TMA
//   load_staged      what an earlier GEMM of the same launch wrote, in the layout of a stage
//
// Rows past the tile's tokens keep whatever they held. A token is a column of the product, so that
// garbage stays in columns which the epilogue drops.
#pragma once

#include "cuda/gemm/accumulators.cuh"
#include "cuda/gemm/fp8_stages.cuh"
#include "cuda/gemm/gemm.h"
#include "cuda/gemm/pipeline.cuh"
#include "cuda/ptx/atomic.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/runtime/tensor_map.h"

namespace moe::cuda {

// All threads call copy(the stage's tokens, first k-tile), which issues cp.async.
template <typename Traits, typename Copy>
MOE_DEVICE void fill_by_cp_async(Pipeline<Traits>& pipeline, PipelineState& at, const Span& span,
                                 Copy copy) {
  static_assert(!Traits::kHopper || Traits::kProxyFence != ProxyFence::kNone);
  if constexpr (Traits::kProxyFence == ProxyFence::kByProducer) {
    // One fence serves half a ring of stages. Consumers take the stages in order, so only the first
    // of such a batch is held back until the copies have landed and been fenced.
    static_assert(Traits::kStageKTiles == 1);
    PipelineState held = at;
    int batch = 0, left = uniform(span.k_tiles * ceil_div(span.end_n_tile - span.first_n_tile,
                                                          Traits::kConsumers));
    for_each_stage<Traits>(at, span, [&](int k_tile) {
      pipeline.empty.acquire(at);
      copy(ptx::shared_address(pipeline.stages[at.index].tokens), k_tile);
      if (batch == 0)
        held = at, batch = min(at.size / 2, left), left -= batch;
      else
        pipeline.full.arrive(at);
      if (--batch > 0) return;
      ptx::cp_async_wait_all();
      ptx::fence_proxy_async_shared();
      pipeline.full.arrive(held);
    });
  } else {
    for_each_stage<Traits>(at, span, [&](int k_tile) {
      pipeline.empty.acquire(at);
      copy(ptx::shared_address(pipeline.stages[at.index].tokens), k_tile);
      pipeline.full[at].arrive_on_cp_async();
    });
  }
}

// Each warp takes one k-tile of a stage. One of its lanes calls load(where to, k-tile, barrier),
// which has TMA bring `bytes`.
template <typename Traits, typename Load>
MOE_DEVICE void fill_by_tma(Pipeline<Traits>& pipeline, PipelineState& at, const Gemm& gemm,
                            const Span& span, int bytes, Load load) {
  static_assert(Traits::kStageKTiles <= kRowWarps);
  const int mine = uniform(threadIdx.x % kRowThreads / kWarpSize);
  for_each_stage<Traits>(at, span, [&](int k_tile) {
    pipeline.empty.acquire(at);
    if (!ptx::elect_one()) return;
    ptx::MBarrier& full = pipeline.full[at];
    const bool loads = mine < Traits::kStageKTiles && k_tile + mine < gemm.k_tiles;
    full.arrive_expect_tx(loads ? bytes : 0);
    if (loads) load(pipeline.stages[at.index].tokens[mine], k_tile + mine, full);
    full.arrive(kWarpSize - 1);
  });
}

// row_of(token of the tile) gives the row of the input. Eight threads copy a row's 128 bytes.
template <typename Traits, typename RowOf>
MOE_DEVICE void load_gathered(Pipeline<Traits>& pipeline, PipelineState& at, const Gemm& gemm,
                              const WorkTile& work, RowOf row_of) {
  static_assert(kRowThreads == kN8 * kRowBytes / 16);
  const int chunk = threadIdx.x % 8, first_token = threadIdx.x % kRowThreads / 8;
  const int swizzled = first_token * kRowBytes + (chunk ^ first_token) * 16;
  const int left = work.tile.tokens - first_token;
  const uint32_t pitch = gemm.in_pitch;

  uint32_t rows[Traits::kTileTokens / kN8];
#pragma unroll
  for (int n8 = 0; n8 < Traits::kTileTokens / kN8; ++n8)
    rows[n8] = n8 * kN8 < left ? row_of(first_token + n8 * kN8) : 0;
  if constexpr (Traits::kFp8) {  // the scales have landed when the first stage is full
    const uint32_t scales = ptx::shared_address(pipeline.fp8.of_work_tile[&work - pipeline.work]);
#pragma unroll
    for (int n8 = 0; n8 < Traits::kTileTokens / kN8; ++n8)
      ptx::cp_async_4_if(chunk == 0 && n8 * kN8 < left,
                         scales + sizeof(float) * (by_thread(first_token) + by_thread(n8 * kN8)),
                         ptx::row_at(gemm.fp8_scales, rows[n8], sizeof(float)));
  }
  const auto fill = [&](auto width, int n8s) MOE_LAMBDA {
    using W = decltype(width);
    fill_by_cp_async(pipeline, at, work.span, [&](uint32_t tokens, int k_tile) {
      const uint32_t offset = k_tile * kRowBytes + chunk * 16;
      const char* const from = static_cast<const char*>(gemm.in) + offset;
#pragma unroll
      for (int n8 = 0; n8 < W::kN8s; ++n8) {
        if (n8 > 0 && n8 >= n8s) break;
        const char* const row = ptx::row_at(from, rows[n8], pitch);
#pragma unroll
        for (int i = 0; i < Traits::kStageKTiles; ++i)
          // Past k, zeros: the weights there are zero, but 0 * NaN is not.
          ptx::cp_async_16_if(n8 < W::kFullN8s || n8 * kN8 < left,
                              tokens + swizzled + (i * Traits::kTileTokens + n8 * kN8) * kRowBytes,
                              row + i * kRowBytes, offset + i * kRowBytes >= pitch);
      }
    });
  };
  // A short kernel waits for its code to arrive from memory, so one compact loop serves all widths.
  // A long one has no issue slots to spare, and takes a loop for each.
  if constexpr (Traits::kMainloop == Mainloop::kWgmma)
    fill(Width<Traits::kTileTokens / kN8, 0>(), uniform(ceil_div(work.tile.tokens, kN8)));
  else
    with_width<Traits>(work.tile.tokens, [&](auto width) { fill(width, width.kN8s); });
}

constexpr int kBoxTokens = 32;

// What load_contiguous needs, for an input of `rows`.
inline TensorMap map_rows(const Gemm& gemm, int64_t rows) {
  return make_tensor_map(gemm.in, {{gemm.weights.k, 2, kTileK}, {rows, gemm.in_pitch, kBoxTokens}});
}

// The tile's slots are the rows. Without TMA they are gathered like any others.
template <typename Traits>
MOE_DEVICE void load_contiguous(Pipeline<Traits>& pipeline, PipelineState& at, const Gemm& gemm,
                                const WorkTile& work, const TensorMap& rows) {
  if constexpr (Traits::kHopper) {
    const int first = uniform(work.tile.first_slot), tokens = uniform(work.tile.tokens);
    // The last box ends with the tile's last n8, and may overlap the one before.
    const int boxes = ceil_div(tokens, kBoxTokens),
              last = max(round_up(tokens, kN8) - kBoxTokens, 0);
    fill_by_tma(pipeline, at, gemm, work.span, boxes * kBoxTokens * kRowBytes,
                [&](auto& to, int k_tile, ptx::MBarrier& full) {
#pragma unroll
                  for (int box = 0; box < ceil_div(Traits::kTileTokens, kBoxTokens); ++box)
                    if (const int token = min(box * kBoxTokens, last); box < boxes)
                      ptx::tma_load_2d(to[token], &rows, k_tile * kTileK, first + token, full);
                });
  } else {
    load_gathered(pipeline, at, gemm, work,
                  [&](int token) { return work.tile.first_slot + token; });
  }
}

// A staged token tile lies as [k-tile][token][128 bytes], swizzled. Copying that costs the tensor
// cores nothing, where gathering rows costs them a twelfth of their time. This first waits until
// `counter` says that all of the tile is there.
template <typename Traits>
MOE_DEVICE void load_staged(Pipeline<Traits>& pipeline, PipelineState& at, const Gemm& gemm,
                            const WorkTile& work, const int* counter) {
  const int bytes = uniform(work.tile.tokens) * kRowBytes;
  const char* const tile =
      ptx::row_at(static_cast<const char*>(gemm.in), uniform(work.tile.first_slot), gemm.in_pitch);
  while (__any_sync(kAllLanes, ptx::load_acquire(counter) < work.quota)) continue;
  if constexpr (Traits::kHopper) {
    // Other blocks' stores, their release, our acquire, this fence, then TMA's reads.
    ptx::fence_proxy_async_global();
    const uint64_t policy = ptx::l2_policy(false);
    if constexpr (Traits::kFp8)
      fill_with_factors(pipeline, at, gemm, work, policy);
    else
      fill_by_tma(pipeline, at, gemm, work.span, bytes,
                  [&](auto& to, int k_tile, ptx::MBarrier& full) {
                    ptx::tma_load_1d(to, tile + k_tile * bytes, bytes, full, policy);
                  });
  } else {
    fill_by_cp_async(pipeline, at, work.span, [&](uint32_t tokens, int k_tile) {
#pragma unroll
      for (int n8 = 0; n8 < Traits::kTileTokens / kN8; ++n8) {
        const int byte = 16 * (threadIdx.x % kRowThreads) + n8 * kN8 * kRowBytes;
        ptx::cp_async_16_if(byte < bytes, tokens + byte, tile + k_tile * bytes + byte, false);
      }
    });
  }
}

}  // namespace moe::cuda
