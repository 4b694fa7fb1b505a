// Host-side plumbing shared by the launchers.
#pragma once

#include <cuda_runtime.h>

#include "cuda/api.h"

namespace moe::cuda {

constexpr int kMaxDevices = 64;

void check(cudaError_t error);

// Makes the stream's device current while it lives, and refuses one that has no kernels here.
class Launcher {
 public:
  explicit Launcher(Stream stream);

  cudaStream_t stream() const { return static_cast<cudaStream_t>(stream_.handle); }
  int device() const { return stream_.device; }
  int multiprocessors() const { return multiprocessors_; }

  // The kernel starts after all earlier work in the stream.
  template <typename Kernel, typename... Args>
  void launch(Kernel kernel, dim3 grid, int threads, const Args&... args) const {
    const cudaLaunchConfig_t config{grid, dim3(threads), 0, stream(), nullptr, 0};
    check(cudaLaunchKernelEx(&config, kernel, args...));
  }

  // The kernel may start before the previous one ends. It must call ptx::wait_for_previous_grid
  // before it touches anything that earlier work reads or writes.
  template <typename Kernel, typename... Args>
  void launch_early(Kernel kernel, dim3 grid, int threads, size_t shared_bytes,
                    const Args&... args) const {
    cudaLaunchAttribute early{};
    early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    early.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{grid, dim3(threads), shared_bytes, stream(), &early, 1};
    check(cudaLaunchKernelEx(&config, kernel, args...));
  }

  // Enough blocks for a grid-stride loop over `count` things.
  int blocks_for(int64_t count, int threads) const {
    return lesser<int64_t>(ceil_div(count, threads), 32 * multiprocessors_);
  }

 private:
  Stream stream_;
  int multiprocessors_;
  DeviceScope scope_;
};

template <typename Body>
__device__ __forceinline__ void grid_stride(int64_t count, Body body) {
  const int64_t stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += stride) body(i);
}

}  // namespace moe::cuda
