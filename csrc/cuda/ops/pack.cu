#include <stdexcept>

#include "cuda/runtime/launcher.cuh"
#include "ops/pack.h"

namespace moe::cuda {
namespace {

constexpr int kThreads = 256;

// Calls body(n_tile, quad, step). Neighbouring threads take the cells of one tile.
template <typename Body>
__device__ void for_each_cell(const RepackParams& p, Body body) {
  grid_stride(p.cells(), [&](int64_t cell) {
    const int64_t tile = cell / (kSteps * kQuads);
    const int k_tiles = k_tiles_of(p.k);
    body(NTile(p, tile / k_tiles), cell / kSteps % kQuads, tile % k_tiles * kSteps + cell % kSteps);
  });
}

__global__ void pack_kernel(const __grid_constant__ RepackParams p, ScaleId* first_invalid) {
  for_each_cell(p, [&](const NTile& n_tile, int quad, int step) {
    const ScaleId invalid = n_tile.pack(quad, step);
    if (invalid != kNoScale) atomicMin(first_invalid, invalid);
  });
}

__global__ void flag_faint_kernel(packed::Tile* tiles, int64_t count) {
  grid_stride(count, [&](int64_t tile) { packed_fp8::flag_if_faint(tiles[tile]); });
}

__global__ void unpack_kernel(const __grid_constant__ RepackParams p) {
  for_each_cell(p, [](const NTile& n_tile, int quad, int step) { n_tile.unpack(quad, step); });
}

// A block for each n-tile, and a thread for each quad.
__global__ void refresh_kernel(const __grid_constant__ RepackParams p, const Groups groups) {
  const NTile n_tile(p, blockIdx.x);
  const int quad = threadIdx.x;
  if (groups.count(n_tile.matrix()) == 0 || !__syncthreads_or(n_tile.is_stale(quad))) return;
  for (int step = 0; step < p.steps(); ++step)
    if (step != n_tile.sample(quad)) n_tile.pack(quad, step);
  // The samples go last, so that another stream that finds them fresh finds the rest so too.
  __threadfence();
  __syncthreads();
  n_tile.pack(quad, n_tile.sample(quad));
}

__global__ void refresh_all_kernel(const __grid_constant__ RepackParams p, const Groups groups) {
  for_each_cell(p, [&](const NTile& n_tile, int quad, int step) {
    if (groups.count(n_tile.matrix()) > 0) n_tile.refresh(quad, step);
  });
}

}  // namespace

ScaleId pack(const RepackParams& p, ScaleId* workspace, Stream stream) {
  const Launcher on(stream);
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(on.stream(), &capture));
  if (capture != cudaStreamCaptureStatusNone)
    throw std::runtime_error(
        "weights cannot be packed while a graph is captured: run the same code once before");
  static_assert(kNoScale == 0xFFFFFFFFFFFFFFFF);
  check(cudaMemsetAsync(workspace, 0xFF, sizeof(ScaleId), on.stream()));
  on.launch(pack_kernel, on.blocks_for(p.cells(), kThreads), kThreads, p, workspace);
  if (p.w4a8)
    on.launch(flag_faint_kernel, on.blocks_for(p.all_tiles(), kThreads), kThreads, p.tiles,
              p.all_tiles());
  ScaleId invalid;
  check(cudaMemcpyAsync(&invalid, workspace, sizeof(invalid), cudaMemcpyDeviceToHost, on.stream()));
  check(cudaStreamSynchronize(on.stream()));
  return invalid;
}

void unpack(const RepackParams& p, Stream stream) {
  const Launcher on(stream);
  on.launch(unpack_kernel, on.blocks_for(p.cells(), kThreads), kThreads, p);
}

void refresh(const RepackParams& p, const Groups& groups, Stream stream) {
  const Launcher on(stream);
  on.launch(refresh_kernel, p.matrices * p.n_tiles(), kQuads, p, groups);
}

void refresh_all(const RepackParams& p, const Groups& groups, Stream stream) {
  const Launcher on(stream);
  on.launch(refresh_all_kernel, on.blocks_for(p.cells(), kThreads), kThreads, p, groups);
}

}  // namespace moe::cuda
