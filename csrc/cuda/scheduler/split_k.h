// The size of ClusterReduce's buffer. Plain C++, for host and device.
#pragma once

#include "cuda/gemm/work_tile.h"

namespace moe::cuda {

constexpr int kN8sInFlight = 2;

// A block reads whole rounds of n8s, and so past the last one.
constexpr int reduce_buffer_bytes(int consumers, int tile_tokens, int splits) {
  return round_up(tile_tokens, kN8 * kN8sInFlight * splits) * consumers * kTileN * sizeof(float);
}

}  // namespace moe::cuda
