// What the host decides about a fused MoE call, from its shapes alone. Needs no GPU.
#pragma once

#include <algorithm>
#include <cstddef>

#include "cuda/gemm/schedule.h"
#include "params.h"

namespace moe::cuda {

constexpr size_t kScratchLimit = size_t{1} << 30;

// Byte offsets in the scratch memory of one chunk of tokens.
struct MoeScratch {
  size_t plan, next_ticket, tiles, finished_warps, token_of_slot, slot_of_route;
  size_t arrivals[gemm::kChain], partials[gemm::kChain];
  size_t activations, products;
  size_t bytes = 0;

  MoeScratch(const MoeParams& p, int64_t tokens) {
    const size_t routes = tokens * p.routes.fan_out();
    const size_t used_experts = std::min<size_t>(p.routes.experts(), routes);
    const size_t slots = routes + used_experts * (gemm::kOctet - 1);
    const size_t max_tiles = routes / gemm::kNarrowTile + used_experts;
    plan = take<gemm::Plan>(1);
    next_ticket = take<int>(1);
    tiles = take<gemm::Tile>(max_tiles);
    finished_warps = take<int>(max_tiles);
    token_of_slot = take<int>(slots);
    slot_of_route = take<int>(routes);
    for (int i = 0; i < gemm::kChain; ++i) {
      arrivals[i] = take<int>(gemm::kMaxSplitPanels * gemm::kPanelWarps);
      partials[i] = take<float>(gemm::kMaxPartials * gemm::kPartialFloats);
    }
    activations = take<uint16_t>(slots * p.intermediate);
    products = take<uint16_t>(slots * p.hidden);
  }

 private:
  template <typename T>
  size_t take(size_t count) {
    const size_t offset = bytes;
    bytes += round_up(count * sizeof(T), 256);
    return offset;
  }
};

// Tokens go through in equal chunks, as few as fit the scratch limit.
inline int chunk_tokens(const MoeParams& p) {
  // Every block of the sort reads all of a chunk's routes, and a grid's y has 16 bits.
  constexpr int kMaxRoutes = 1 << 18, kMaxTokens = 0xFFFF;
  const int64_t most = std::min(kMaxRoutes / p.routes.fan_out(), kMaxTokens);
  for (int64_t chunks = ceil_div(p.tokens, most);; chunks += 1 + chunks / 16) {
    const int tokens = ceil_div(p.tokens, chunks);
    if (tokens == 1 || MoeScratch(p, tokens).bytes <= kScratchLimit) return tokens;
  }
}

inline int tile_tokens(const MoeParams& p, int tokens) {
  // A trained router sends a few times the mean to its busiest expert.
  constexpr int kBusiestOverMean = 3;
  const int64_t mean = ceil_div(int64_t{tokens} * p.routes.top_k, p.routes.routed);
  return std::min<int64_t>(tokens, kBusiestOverMean * mean) <= gemm::kNarrowTile ? gemm::kNarrowTile
                                                                                 : gemm::kWideTile;
}

}  // namespace moe::cuda
