// How every weight format cuts a matrix: into n-tiles of 128 rows, and those into k-tiles of 64.
//
// One warp group multiplies an n-tile, as two m64 halves, in steps of k16. Its quad q (threads 4q
// to 4q + 3) owns rows 4q to 4q + 3, so a thread's results are neighbours in the output and go
// there without a shuffle:
//
//   row 4q + 2 * half + i   is row g + 8i of that half's MMA fragment, where g = q % 8
//
// Gate and up count as one matrix of alternating rows, so they too meet in one thread.
#pragma once

#include "common/base.h"

namespace moe {

constexpr int kTileN = 128, kTileK = 64;
constexpr int kQuads = kTileN / 4;
constexpr int kSteps = kTileK / 16;

MOE_INLINE constexpr int n_tiles_of(int rows) { return ceil_div(rows, kTileN); }
MOE_INLINE constexpr int k_tiles_of(int k) { return ceil_div(k, kTileK); }

}  // namespace moe
