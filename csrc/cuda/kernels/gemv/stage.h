// The GEMV kernel's operands in shared memory. Plain C++, so that its heuristics know their sizes.
#pragma once

#include "cuda/gemm/traits.h"

namespace moe::cuda {

// Of each warp. More would only make a poll or a fetch of code wait behind more weights.
constexpr int kGemvStages = 3;

// What the eight quads of a warp multiply in one step.
struct alignas(16) GemvStage {
  uint32_t codes[2][32][4], scales[8][4];
};

// Tokens lie k-tile after k-tile, with gaps that keep ldmatrix free of bank conflicts.
constexpr int kOperandPitch = kRowBytes + 16;

// Where a token's 16-byte vector `index` lies.
MOE_INLINE uint32_t operand_offset(uint32_t index) { return 16 * (index + index / 8); }

}  // namespace moe::cuda
