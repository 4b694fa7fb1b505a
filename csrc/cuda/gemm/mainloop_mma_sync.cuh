// One warp's pass over k with mma.sync: its 32 rows of an n-tile times a tile of tokens. The
// fragments and the sums lie just as wgmma has them.
#pragma once

#include "cuda/gemm/accumulators.cuh"
#include "cuda/gemm/pipeline.cuh"
#include "cuda/gemm/weight_formats.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"

namespace moe::cuda {

template <typename In>
MOE_DEVICE void mma_k16(float (&sums)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  ptx::mma_m16n8k16<In>(sums, a, b);
}

// float32 weights, each as two tf32 terms. A sum does not care in which order k comes, so a pair of
// neighbours stands where tf32's fragments have k and k + 4.
template <typename In>
MOE_DEVICE void mma_k16(float (&sums)[4], const float2 (&a)[4], const uint32_t (&b)[2]) {
#pragma unroll
  for (int k8 = 0; k8 < 2; ++k8) {
    const float2 x = ptx::widen_pair<In>(b[k8]);
    const float weights[4] = {a[2 * k8].x, a[2 * k8 + 1].x, a[2 * k8].y, a[2 * k8 + 1].y};
    float heads[4], tails[4];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      heads[i] = ptx::tf32_head(weights[i]), tails[i] = weights[i] - heads[i];
    ptx::mma_m16n8k8_tf32(sums, heads, {x.x, x.y});
    ptx::mma_m16n8k8_tf32(sums, tails, {x.x, x.y});
  }
}

template <typename Traits, typename Reader, typename W>
MOE_DEVICE void mainloop_mma_sync(Pipeline<Traits>& pipeline, PipelineState& at,
                                  const Reader& reader, int consumer, int k_tiles,
                                  Accumulators<W>& sums) {
  static_assert(Traits::kStageKTiles == 1);
  // ldmatrix takes an n8's tokens from lanes 0-7, and the next three chunks of k from the others.
  const int token = lane_id() % kN8, chunk = lane_id() / kN8;
  const uint32_t swizzled = token * kRowBytes + (chunk ^ token) * 16;
#pragma unroll 1
  do {
    pipeline.full.wait(at);
    const typename Traits::Stage& stage = pipeline.stages[at.index];
    typename Reader::Slice slices[2];
    reader.read(stage.weights[consumer][0], slices);
#pragma unroll
    for (int slice = 0; slice < 2; ++slice) {
      Fragments<typename Reader::Pair> a;
      reader.convert(slices[slice], a);
      const uint32_t tokens = ptx::shared_address(stage.tokens) + (swizzled ^ slice * 64);
#pragma unroll
      for (int n8 = 0; n8 < W::kN8s; ++n8) {
        uint32_t b[4];
        ptx::ldmatrix_x4(b, tokens + n8 * kN8 * kRowBytes);
#pragma unroll
        for (int step = 0; step < 2; ++step)
#pragma unroll
          for (int half = 0; half < 2; ++half)
            mma_k16<typename Traits::In>(reinterpret_cast<float (&)[4]>(sums.halves[half][4 * n8]),
                                         a.of[step][half], {b[2 * step], b[2 * step + 1]});
      }
    }
    __syncwarp();
    pipeline.empty.arrive(at);
    at.advance();
  } while (--k_tiles > 0);
}

}  // namespace moe::cuda
