// Which sums a consumer thread holds: four neighbouring rows of a panel, for two tokens an octet.
#pragma once

#include "cuda/gemm/tiles.h"
#include "cuda/ptx.cuh"

namespace moe::cuda::gemm {

// The first of the two tokens that this thread holds in each octet.
MOE_DEVICE int token_in_octet() { return 2 * (threadIdx.x % 4); }

// The first of this thread's four rows.
MOE_DEVICE int first_row(int panel) {
  return panel * packed::kPanelRows + threadIdx.x % kWarpGroupSize / 4 * 4;
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls body(Constant<n>()) for the warp-uniform n in [kLow, kHigh], by bisection.
template <int kLow, int kHigh, typename Body>
MOE_DEVICE void with_constant(int n, Body body) {
  constexpr int kMiddle = (kLow + kHigh) / 2;
  if constexpr (kLow == kHigh)
    body(Constant<kLow>());
  else if (n <= kMiddle)
    with_constant<kLow, kMiddle>(n, body);
  else
    with_constant<kMiddle + 1, kHigh>(n, body);
}

template <typename Blocking, typename Body>
MOE_DEVICE void with_octets(const Item& item, Body body) {
  with_constant<1, Blocking::kTileTokens / kOctet>(uniform(ceil_div(item.tile.tokens, kOctet)),
                                                   body);
}

template <int kOctets>
struct Accumulators {
  float halves[2][4 * kOctets] = {};

  MOE_DEVICE float& at(int octet, int token, int row) {
    return halves[row / 2][4 * octet + 2 * (row % 2) + token];
  }

  // The rows of token `turn % 2` in octet `turn / 2`. Registers cannot be indexed, so this
  // branches.
  MOE_DEVICE void pick(int turn, float (&rows)[4]) {
    with_constant<0, 2 * kOctets - 1>(turn, [&](auto known) {
#pragma unroll
      for (int row = 0; row < 4; ++row)
        asm volatile("mov.f32 %0, %1;"
                     : "=f"(rows[row])
                     : "f"(at(known.value / 2, known.value % 2, row)));
    });
  }
};

// Calls body(octet, which of the thread's two tokens) for the real tokens of a tile.
template <int kOctets, typename Body>
MOE_DEVICE void for_each_token(int tokens, Body body) {
  const int left = tokens - token_in_octet();
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (octet + 1 < kOctets || octet * kOctet + i < left) body(octet, i);
  }
}

}  // namespace moe::cuda::gemm
