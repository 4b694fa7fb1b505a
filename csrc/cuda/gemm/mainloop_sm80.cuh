// One warp's pass over k with mma.sync: its 32 rows of a panel times a tile of tokens. The
// fragments and the sums lie just as wgmma has them.
#pragma once

#include "cuda/gemm/accumulators.cuh"
#include "cuda/gemm/decode.cuh"
#include "cuda/gemm/pipeline.cuh"

namespace moe::cuda::gemm {

template <typename T, int kOctets, int kConsumers, int kTileTokens>
MOE_DEVICE void multiply(Pipeline<Blocking<false, kConsumers, 1, kTileTokens>>& pipeline,
                         Cursor& at, const UnitReader& reader, int consumer, int units,
                         Accumulators<kOctets>& sums) {
  // ldmatrix takes an octet's tokens from lanes 0-7, and the next three chunks of k from the
  // others.
  const int token = lane_id() % kOctet, chunk = lane_id() / kOctet;
  const uint32_t swizzled = token * kRowBytes + (chunk ^ token) * 16;
#pragma unroll 1
  do {
    pipeline.full.wait(at);
    const auto& stage = pipeline.stages[at.index];
    const packed::Unit& unit = stage.weights[consumer][0];
    const uint4 scales = reader.scales(unit);
#pragma unroll
    for (int index = 0; index < 2; ++index) {
      Batch batch;
      batch.decode<T>(reader.codes(unit, index),
                      index ? uint2{scales.z, scales.w} : uint2{scales.x, scales.y});
      const uint32_t tokens = ptx::shared_address(stage.tokens) + (swizzled ^ index * 64);
#pragma unroll
      for (int octet = 0; octet < kOctets; ++octet) {
        uint32_t steps[2][2];
        ptx::load_matrices(steps, tokens + octet * kOctet * kRowBytes);
#pragma unroll
        for (int step = 0; step < 2; ++step)
#pragma unroll
          for (int half = 0; half < 2; ++half)
            ptx::mma_m16n8k16<T>(reinterpret_cast<float (&)[4]>(sums.halves[half][4 * octet]),
                                 batch.fragments[step][half], steps[step]);
      }
    }
    __syncwarp();
    pipeline.empty.signal(at);
    at.advance();
  } while (--units > 0);
}

}  // namespace moe::cuda::gemm
