// The global memory in which the decode and the prefill kernel keep their books. It needs no
// zeroing: each launch prepares what it will read.
#pragma once

#include "cuda/kernels/problem.h"
#include "cuda/runtime/arena.h"
#include "cuda/runtime/gpu.h"
#include "cuda/scheduler/tile_scheduler.h"

namespace moe::cuda {

constexpr int kMinPrefillTileTokens = 64;
constexpr int kMaxDecodeTileTokens = 64, kMaxDecodeConsumers = 4;

struct Workspace {
  int* counters;  // of the n-tiles that the first GEMM has stored: see WorkTile::counter

  // Decode
  float* partials[kMaxGemms];  // for the fix-up: [ranges, partial_tokens, rows of a pass]
  int partial_tokens;

  // Prefill
  Plan* plan;
  TokenTile* token_tiles;
  int* row_of_slot;
  int* slot_of_route;  // -1 if the expert is not here

  // Enough for either kernel on any GPU, and for this problem with fewer tokens.
  static Workspace of(const Problem& problem, Arena& arena, int first_gemm_phases = 1) {
    const int64_t slots = problem.max_slots();
    const size_t tiles = slots / kMinPrefillTileTokens + problem.groups.size;
    Workspace w{};
    w.plan = arena.take<Plan>(1);
    w.token_tiles = arena.take<TokenTile>(tiles);
    w.counters = arena.take<int>(tiles);
    w.partial_tokens = min<int64_t>(slots, kMaxDecodeTileTokens);
    for (int g = 0; g < problem.num_gemms; ++g)
      w.partials[g] = arena.take<float>((g ? 1 : first_gemm_phases) * kMaxMultiprocessors *
                                        w.partial_tokens * kMaxDecodeConsumers * kTileN);
    if (problem.routing.tokens)
      w.row_of_slot = arena.take<int>(slots), w.slot_of_route = arena.take<int>(slots);
    return w;
  }
};

}  // namespace moe::cuda
