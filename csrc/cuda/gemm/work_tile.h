// What a scheduler hands to a block. Plain C++, for host and device.
//
// Each *group* of tokens, an expert's, fills consecutive *slots*. A *token tile* is as many of them
// as one MMA takes, counted in n8s. In one *pass* over k, a block multiplies a token tile by one
// n-tile of weights for each of its consumers.
#pragma once

#include "formats/tiling.h"

namespace moe::cuda {

constexpr int kN8 = 8;        // tokens: the MMAs' widths are multiples of this
constexpr int kMaxGemms = 2;  // in one launch. The second reads what the first writes

struct alignas(16) TokenTile {
  int expert, first_slot, tokens;
  int siblings;  // token tiles of this expert, this one included
};

// The weights to multiply: one or more whole passes, or a part of one.
struct alignas(16) Span {
  int first_n_tile, end_n_tile;
  int first_k_tile, k_tiles;
};

struct WorkTile {
  TokenTile tile;
  Span span;
  int gemm;       // kMaxGemms once the work has run out
  int16_t range;  // Stream-K: its buffer,
  int16_t peers;  // and how many of the next have the rest of this pass
  int counter;    // where the first GEMM counts the n-tiles that it has stored for these tokens,
  int quota;      // and the count that the second waits for
};

}  // namespace moe::cuda
