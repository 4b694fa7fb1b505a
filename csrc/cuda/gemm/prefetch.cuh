// Memory is idle while the narrow kernel takes its census. These bring into L2 some of what will be
// needed. Each is called by one warp of every block.
#pragma once

#include "cuda/gemm/problem.h"
#include "cuda/ptx.cuh"

namespace moe::cuda::gemm {

MOE_DEVICE uint32_t lane_of_grid() { return lane_id() * gridDim.x + blockIdx.x; }

// The first pieces of an array. Every block touches it, which also teaches its TLB the page.
MOE_DEVICE void prefetch_start(const void* array, int64_t bytes) {
  constexpr int kPiece = 4096, kPieces = 8;  // for each block
  const uintptr_t first = reinterpret_cast<uintptr_t>(array) / 16 * 16;
  const int64_t offset = lane_of_grid() * kPiece, left = bytes / 16 * 16 - offset;
  if (left > 0 && lane_id() < kPieces)
    ptx::prefetch_bulk(reinterpret_cast<const void*>(first + offset),
                       lesser<int64_t>(left, kPiece));
  if (lane_id() == 0) ptx::prefetch_line(array);
}

MOE_DEVICE void prefetch_inputs(const Params& p) {
  const Routing& routing = p.routing;
  const int top_k = routing.routes.top_k, row_bytes = sizeof(uint16_t) * p.gemms[0].k;
  if (routing.tokens) {
    prefetch_start(p.gemms[0].in, int64_t{routing.row(routing.tokens, 0)} * row_bytes);
    prefetch_start(routing.routes.weights + routing.first_token * top_k,
                   sizeof(float) * routing.tokens * top_k);
  } else if (p.groups.layout != Groups::kMasked) {
    prefetch_start(p.gemms[0].in, p.groups.capacity * row_bytes);
  }
}

// A sample of the busy experts' weights, spread evenly so that every block gains.
MOE_DEVICE void prefetch_weights(const Params& p) {
  constexpr int kUnits = 12;  // for each block
  const Routing& routing = p.routing;
  const uint32_t top_k = routing.routes.top_k, group = lane_of_grid() % p.groups.size;
  const int expert =
      routing.tokens ? routing.routes.local(routing.routes.id(
                           routing.first_token * top_k + lane_of_grid() % (routing.tokens * top_k)))
      : p.groups.count(group) > 0 ? static_cast<int>(group)
                                  : -1;
  const Gemm& gemm = p.gemms[0];
  const int units = gemm.extent.panels * gemm.extent.units;
  const int unit = lesser<int>(lane_of_grid() * __fdividef(units, kUnits * gridDim.x), units - 1);
  if (lane_id() < kUnits && expert >= 0)
    ptx::prefetch_bulk(gemm.weights + int64_t{expert} * units + unit, sizeof(packed::Unit));
}

}  // namespace moe::cuda::gemm
