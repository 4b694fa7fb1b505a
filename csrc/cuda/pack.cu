#include <stdexcept>

#include "cuda/launch.cuh"

namespace moe::cuda {
namespace {

constexpr int kThreads = 256;

// Calls body(panel, quad, step). Neighbouring threads take the cells of one unit.
template <typename Body>
__device__ void for_each_cell(const RepackParams& p, Body body) {
  grid_stride(p.cells(), [&](int64_t cell) {
    const int64_t unit = cell / (packed::kSteps * packed::kQuads);
    const int units = packed::units_of(p.k);
    body(Panel(p, unit / units), cell / packed::kSteps % packed::kQuads,
         unit % units * packed::kSteps + cell % packed::kSteps);
  });
}

__global__ void pack_kernel(const __grid_constant__ RepackParams p, ScaleId* first_invalid) {
  for_each_cell(p, [&](const Panel& panel, int quad, int step) {
    const ScaleId invalid = panel.pack(quad, step);
    if (invalid != kNoScale) atomicMin(first_invalid, invalid);
  });
}

__global__ void unpack_kernel(const __grid_constant__ RepackParams p) {
  for_each_cell(p, [](const Panel& panel, int quad, int step) { panel.unpack(quad, step); });
}

// A block for each panel, and a thread for each quad.
__global__ void refresh_kernel(const __grid_constant__ RepackParams p, const Groups groups) {
  const Panel panel(p, blockIdx.x);
  const int quad = threadIdx.x;
  if (groups.count(panel.matrix()) == 0 || !__syncthreads_or(panel.is_stale(quad))) return;
  for (int step = 0; step < p.steps(); ++step)
    if (step != panel.sample(quad)) panel.pack(quad, step);
  // The samples go last, so that another stream that finds them fresh finds the rest so too.
  __threadfence();
  __syncthreads();
  panel.pack(quad, panel.sample(quad));
}

}  // namespace

ScaleId pack(const RepackParams& p, ScaleId* scratch, Stream stream) {
  const Launcher on(stream);
  cudaStreamCaptureStatus capture;
  check(cudaStreamIsCapturing(on.stream(), &capture));
  if (capture != cudaStreamCaptureStatusNone)
    throw std::runtime_error(
        "weights cannot be packed while a graph is captured: run the same code once before");
  static_assert(kNoScale == 0xFFFFFFFFFFFFFFFF);
  check(cudaMemsetAsync(scratch, 0xFF, sizeof(ScaleId), on.stream()));
  on.launch(pack_kernel, on.blocks_for(p.cells(), kThreads), kThreads, p, scratch);
  ScaleId invalid;
  check(cudaMemcpyAsync(&invalid, scratch, sizeof(invalid), cudaMemcpyDeviceToHost, on.stream()));
  check(cudaStreamSynchronize(on.stream()));
  return invalid;
}

void unpack(const RepackParams& p, Stream stream) {
  const Launcher on(stream);
  on.launch(unpack_kernel, on.blocks_for(p.cells(), kThreads), kThreads, p);
}

void refresh(const RepackParams& p, const Groups& groups, Stream stream) {
  const Launcher on(stream);
  on.launch(refresh_kernel, p.matrices * p.panels(), packed::kQuads, p, groups);
}

}  // namespace moe::cuda
