#include "cuda/launch.cuh"

namespace moe::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void pack_kernel(const __grid_constant__ RepackParams p, ScaleId* first_invalid) {
  grid_stride(p.cells(), [&](int64_t cell) {
    const ScaleId invalid = pack_cell(p, cell);
    if (invalid != kNoScale) atomicMin(first_invalid, invalid);
  });
}

__global__ void unpack_kernel(const __grid_constant__ RepackParams p) {
  grid_stride(p.cells(), [&](int64_t cell) { unpack_cell(p, cell); });
}

}  // namespace

ScaleId pack(const RepackParams& p, ScaleId* scratch, Stream stream) {
  const Launcher on(stream);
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

}  // namespace moe::cuda
