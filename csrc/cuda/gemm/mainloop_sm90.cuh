// One warp group's pass over k: a panel of weights, decoded in registers, times a tile of tokens.
#pragma once

#include "cuda/gemm/decode.cuh"
#include "cuda/gemm/shared.cuh"
#include "cuda/gemm/wgmma.cuh"

namespace moe::cuda::gemm {

// A thread's sums: four neighbouring rows of the panel, for two tokens of each octet.
template <int kOctets>
struct Accumulators {
  float halves[2][4 * kOctets] = {};

  MOE_DEVICE float& at(int octet, int token, int row) {
    return halves[row / 2][4 * octet + 2 * (row % 2) + token];
  }

  MOE_DEVICE void pin() {
#pragma unroll
    for (int i = 0; i < 4 * kOctets; ++i) wgmma::pin(halves[0][i]), wgmma::pin(halves[1][i]);
  }
};

// The work comes in batches of four wgmmas: two k16 steps of both halves. While one batch runs the
// next is decoded, into a second set of registers, since a wgmma reads its A until it retires.
template <typename T, int kOctets, int kTileTokens>
MOE_DEVICE void multiply(Shared<kTileTokens>& shared, typename Shared<kTileTokens>::StageCursor& at,
                         int consumer, int units, Accumulators<kOctets>& sums) {
  const int thread = threadIdx.x % kWarpGroupSize;
  uint4 codes[2], scales;
  uint32_t fragments[2][2][2][4];  // [batch][step][half]
  uint32_t tokens;

  const auto load = [&](int unit) {
    if (unit == 0) shared.stage_ring.wait_full(at);
    const Stage<kTileTokens>& stage = shared.stages[at.index];
    const packed::Unit& weights = stage.weights[consumer][unit];
    scales = *reinterpret_cast<const uint4*>(weights.scales[thread / 4]);
    codes[0] = *reinterpret_cast<const uint4*>(weights.codes[0][thread]);
    codes[1] = *reinterpret_cast<const uint4*>(weights.codes[1][thread]);
    tokens = ptx::shared_address(stage.tokens[unit]) / 16 & 0x3FFF;
  };

  const auto prepare = [&](int batch) {
    const uint32_t words[2][2] = {{codes[batch].x, codes[batch].y},
                                  {codes[batch].z, codes[batch].w}};
    const uint32_t scale_words[2] = {batch ? scales.z : scales.x, batch ? scales.w : scales.y};
#pragma unroll
    for (int step = 0; step < 2; ++step)
#pragma unroll
      for (int half = 0; half < 2; ++half)
        decode<T>(words[step][half], decode_scales<T>(scale_words[step], half),
                  fragments[batch][step][half]);
  };

  const auto issue = [&](int batch) {
    wgmma::fence();
#pragma unroll
    for (int step = 0; step < 2; ++step)
#pragma unroll
      for (int half = 0; half < 2; ++half)
        wgmma::mma<T>(sums.halves[half], fragments[batch][step][half],
                      wgmma::descriptor(tokens + 2 * (2 * batch + step)));
    wgmma::commit();
  };

  // Each stage ends with nothing in flight. Otherwise ptxas takes the fragments that cross the back
  // edge for live from the kernel's start, once for each width, and runs out of registers.
  static_assert(kStageUnits == 2);
  sums.pin();
  load(0), prepare(0);
#pragma unroll 1
  while (units >= 2) {
    issue(0), prepare(1), issue(1);
    load(1), wgmma::wait<1>(), prepare(0), issue(0);
    wgmma::wait<1>(), prepare(1), issue(1);
    const int stage = at.index;
    at.advance();
    units -= 2;
    if (units > 0) load(0);
    wgmma::wait<1>(), prepare(0);
    wgmma::wait<0>();
    shared.stage_ring.release(stage);
  }
  if (units > 0) {
    issue(0), prepare(1), issue(1);
    wgmma::wait<0>();
    shared.stage_ring.release(at.index);
    at.advance();
  }
  sums.pin();
}

}  // namespace moe::cuda::gemm
