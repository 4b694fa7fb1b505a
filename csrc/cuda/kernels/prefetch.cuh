// Memory is idle while the decode kernel computes its histogram. These bring into L2 some of what
// will be needed. Each is called by one warp of every block.
#pragma once

#include "cuda/kernels/problem.h"
#include "cuda/ptx/copy.cuh"

namespace moe::cuda {

MOE_DEVICE uint32_t lane_of_grid() { return lane_id() * gridDim.x + blockIdx.x; }

// The first pieces of an array. Every block touches it, which also teaches its TLB the page.
MOE_DEVICE void prefetch_start(const void* array, int64_t bytes) {
  constexpr int kPiece = 4096, kPieces = 8;  // for each block
  const uintptr_t first = reinterpret_cast<uintptr_t>(array) / 16 * 16;
  const int64_t offset = lane_of_grid() * kPiece, left = bytes / 16 * 16 - offset;
  if (left > 0 && lane_id() < kPieces)
    ptx::tma_prefetch(reinterpret_cast<const void*>(first + offset), min<int64_t>(left, kPiece));
  if (lane_id() == 0) ptx::prefetch_line(array);
}

MOE_DEVICE void prefetch_inputs(const Problem& p) {
  const Routing& routing = p.routing;
  const Gemm& gemm = p.gemms[0];
  if (routing.tokens) {
    const Routes& routes = routing.routes;
    const auto of_tokens = [&](const void* array, int pitch) {
      prefetch_start(static_cast<const char*>(array) + routing.first_token * pitch,
                     routing.tokens * pitch);
    };
    of_tokens(routes.ids, routes.top_k * sizeof(int32_t) << routes.int64_ids);
    prefetch_start(gemm.in, int64_t{routing.row(routing.tokens, 0)} * gemm.in_pitch);
    of_tokens(routes.weights, routes.top_k * size_of(routes.weights_dtype));
  } else if (p.groups.layout != Groups::kMasked) {
    prefetch_start(gemm.in, p.groups.capacity * gemm.in_pitch);
  }
}

// A sample of the busy experts' NVFP4 weights, spread evenly so that every block gains.
MOE_DEVICE void prefetch_weights(const Problem& p) {
  constexpr int kTiles = 12;  // for each block
  const Routing& routing = p.routing;
  const uint32_t top_k = routing.routes.top_k, group = lane_of_grid() % p.groups.size;
  const int expert =
      routing.tokens ? routing.routes.local(routing.routes.id(
                           routing.first_token * top_k + lane_of_grid() % (routing.tokens * top_k)))
      : p.groups.count(group) > 0 ? static_cast<int>(group)
                                  : -1;
  const Gemm& gemm = p.gemms[0];
  const int tiles = gemm.n_tiles * gemm.weights.k_tiles();
  const int tile = min<int>(lane_of_grid() * __fdividef(tiles, kTiles * gridDim.x), tiles - 1);
  if (lane_id() < kTiles && expert >= 0)
    ptx::tma_prefetch(gemm.weights.tiles + int64_t{expert} * tiles + tile, sizeof(packed::Tile));
}

}  // namespace moe::cuda
