// Which sums a consumer thread holds: four neighbouring rows of an n-tile, for two tokens of each
// n8.
#pragma once

#include "cuda/gemm/traits.h"
#include "cuda/ptx/warp.cuh"

namespace moe::cuda {

// The first of the two tokens that this thread holds in each n8.
MOE_DEVICE int token_in_n8() { return 2 * (threadIdx.x % 4); }

// Orders a tile's tokens so that those of a thread in two n8s are neighbours.
MOE_DEVICE uint32_t by_thread(uint32_t token) {
  return token / 16 * 16 + token % 8 / 2 * 4 + token / 8 % 2 * 2 + token % 2;
}

// The first of this thread's four rows.
MOE_DEVICE int first_row(int n_tile) {
  return n_tile * kTileN + threadIdx.x % kWarpGroupSize / 4 * 4;
}

// A compiled width of the token tile. The first kFullN8s are known to be full of real tokens.
template <int kCount, int kFullCount>
struct Width {
  static constexpr int kN8s = kCount, kFullN8s = kFullCount;
};

// Calls body(Width) with the narrowest width that holds `tokens`, which is warp-uniform.
template <typename Traits, typename Body>
MOE_DEVICE void with_width(int tokens, Body body) {
  constexpr int kStep = Traits::kTokenStep, kStepN8s = kStep / kN8;
  with_constant<1, Traits::kTileTokens / kStep>(
      uniform(ceil_div(tokens, kStep)), [&](auto steps) MOE_LAMBDA {
        body(Width<steps.value * kStepN8s, (steps.value - 1) * kStepN8s>());
      });
}

template <typename W>
struct Accumulators {
  float halves[2][4 * W::kN8s] = {};

  MOE_DEVICE float& at(int n8, int token, int row) {
    return halves[row / 2][4 * n8 + 2 * (row % 2) + token];
  }

  // Two rows, each for both tokens.
  MOE_DEVICE float4 vector(int n8, int half) const {
    const float* const v = halves[half] + 4 * n8;
    return {v[0], v[1], v[2], v[3]};
  }

  // The rows of token `turn % 2` in n8 `turn / 2`. Registers cannot be indexed, so this branches.
  MOE_DEVICE void pick(int turn, float (&rows)[4]) {
    with_constant<0, 2 * W::kN8s - 1>(turn, [&](auto known) {
#pragma unroll
      for (int row = 0; row < 4; ++row)
        asm volatile("mov.f32 %0, %1;"
                     : "=f"(rows[row])
                     : "f"(at(known.value / 2, known.value % 2, row)));
    });
  }
};

// Calls body(n8, which of the thread's two tokens) for the real tokens of a tile.
template <typename W, typename Body>
MOE_DEVICE void for_each_token(int tokens, Body body) {
  const int left = tokens - token_in_n8();
#pragma unroll
  for (int n8 = 0; n8 < W::kN8s; ++n8) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (n8 < W::kFullN8s || n8 * kN8 + i < left) body(n8, i);
  }
}

}  // namespace moe::cuda
