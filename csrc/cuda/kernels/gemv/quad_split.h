// How the GEMV kernel deals out a matrix. Plain C++, for host and device.
//
// Its unit is a *quad*: four rows, which four threads multiply. A block takes whole rows, so that
// no sum crosses blocks, and its own quads of threads share out their k.
#pragma once

#include "common/base.h"

namespace moe::cuda {

constexpr int kGemvThreads = 512;
constexpr int kGemvQuads = kGemvThreads / 4;
constexpr int kMaxRoundQuads = 32;

// The largest problem that it takes. The experts limit only a router in the same launch.
constexpr int kMaxGemvTokens = 4, kMaxGemvRoutes = 32, kMaxGemvExperts = 512;
constexpr int kMaxGemvActivationBytes = 72 << 10;
// What one block takes of float shared experts: of their activations, and of their results.
constexpr int kMaxGemvSharedColumns = 64, kMaxGemvSharedQuads = 32;

// Exact below 2^21, in a fifth of the instructions of an integer division.
MOE_INLINE int small_div(int a, int b) {
#ifdef __CUDA_ARCH__
  float inverse;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(static_cast<float>(b)));
  return (a + 0.5f) * inverse;
#else
  return a / b;
#endif
}

MOE_INLINE int small_ceil_div(int a, int b) { return small_div(a + b - 1, b); }

struct QuadSplit {
  int rounds;
  int quads;   // neighbouring ones, that a block takes in a round
  int slices;  // of k. Thread quad t multiplies slice t / quads of quad t % quads

  // `quads` becomes a multiple of `step`, a power of two.
  static MOE_INLINE QuadSplit of(int all_quads, int blocks, int step, int most = kMaxRoundQuads) {
    const int each = max(small_ceil_div(all_quads, blocks), 1);
    const int rounds = ceil_div<uint32_t>(each, most);
    const int quads = (small_ceil_div(each, rounds) + step - 1) & -step;
    return {rounds, quads, small_div(kGemvQuads, quads)};
  }
};

}  // namespace moe::cuda
