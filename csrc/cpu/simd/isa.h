// The NVFP4 kernel, compiled once for each instruction set, and the choice among them.
#pragma once

#include <array>

#include "formats/packed.h"

namespace moe::cpu {

struct alignas(64) TileSums : std::array<float, kTileN> {};

// One n-tile of weights, without their global scales, times some rows of inputs.
struct TileProduct {
  const packed::Tile* tiles;  // [k-tiles]
  const float* inputs;        // [rows, k]
  int64_t rows;
  int k;
  bool w4a8;       // see Weights
  TileSums* sums;  // [rows], zeros on entry. The even columns come first, and then the odd ones
};

namespace avx512 {
void multiply(const TileProduct& p);
}
namespace avx2 {
void multiply(const TileProduct& p);
}
namespace portable {
void multiply(const TileProduct& p);
}

using TileKernel = void (*)(const TileProduct&);

// That with the widest vectors that this CPU has, or the one that PADDLE_MOE_OPS_FORCE_ISA names.
TileKernel choose_kernel();

}  // namespace moe::cpu
