// Two rows of 16-bit weights times one token, straight from global memory.
#pragma once

#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"

namespace moe::cuda {

// By one warp, over the 16-byte vectors `first` + lane, and on by `stride`. token(index) gives one.
//
// A sum does not care in which order k comes, so each thread puts its own vectors into the MMA as
// they are. The products that belong together then lie on the result's diagonals.
template <typename In, int kInFlight, typename Token>
MOE_DEVICE float2 multiply_rows(const uint4* a, const uint4* b, int vectors, int first, int stride,
                                Token token) {
  float sums[4] = {};
#pragma unroll 1
  for (; first < vectors; first += kInFlight * stride) {
    uint4 of_a[kInFlight] = {}, of_b[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (const int at = first + i * stride + lane_id(); at < vectors)
        of_a[i] = __ldcg(a + at), of_b[i] = __ldcg(b + at);
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int at = first + i * stride + lane_id();
      const uint4 x = at < vectors ? token(at) : uint4{};
      ptx::mma_m16n8k16<In>(sums, {of_a[i].x, of_b[i].x, of_a[i].y, of_b[i].y}, {x.x, x.y});
      ptx::mma_m16n8k16<In>(sums, {of_a[i].z, of_b[i].z, of_a[i].w, of_b[i].w}, {x.z, x.w});
    }
  }
  // Diagonal element g is with lane g / 2 of quad g.
  const int quad = lane_id() / 4;
  const auto total = [&](float even, float odd) {
    float sum = __shfl_sync(kAllLanes, quad % 2 ? odd : even, quad / 2, 4);
#pragma unroll
    for (int distance = 4; distance < kWarpSize; distance *= 2)
      sum += __shfl_xor_sync(kAllLanes, sum, distance);
    return sum;
  };
  return {total(sums[0], sums[1]), total(sums[2], sums[3])};
}

}  // namespace moe::cuda
