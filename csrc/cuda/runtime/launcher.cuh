// Host-side plumbing shared by the launchers.
#pragma once

#include <cuda_runtime.h>

#include <atomic>

#include "cuda/runtime/device.h"
#include "cuda/runtime/gpu.h"

namespace moe::cuda {

constexpr int kMaxDevices = 64;

void check(cudaError_t error);

// Makes the stream's device current while it lives, and refuses one that has no kernels here.
class Launcher {
 public:
  explicit Launcher(Stream stream);

  cudaStream_t stream() const { return static_cast<cudaStream_t>(stream_.handle); }
  int device() const { return stream_.device; }
  const Gpu& gpu() const { return gpu_; }

  // The kernel starts after all earlier work in the stream.
  template <typename Kernel, typename... Args>
  void launch(Kernel kernel, dim3 grid, dim3 threads, const Args&... args) const {
    const cudaLaunchConfig_t config{grid, threads, 0, stream(), nullptr, 0};
    check(cudaLaunchKernelEx(&config, kernel, args...));
  }

  // The kernel may start before the previous one ends. It must call ptx::pdl_wait
  // before it touches anything that unfinished work reads or writes. Only where the previous kernel
  // is ours, and has waited itself, is the work before that known to be finished.
  template <typename Kernel, typename... Args>
  void launch_pdl(Kernel kernel, dim3 grid, int threads, size_t shared_bytes,
                  const Args&... args) const {
    cudaLaunchAttribute pdl = pdl_attribute();
    const cudaLaunchConfig_t config{grid,     dim3(threads), shared_bytes,
                                    stream(), &pdl,          gpu_.has_pdl};
    check(cudaLaunchKernelEx(&config, kernel, args...));
  }

  // The same, in clusters of `cluster` consecutive blocks. More than one needs sm_90.
  template <typename Kernel, typename... Args>
  void launch_clusters(Kernel kernel, int blocks, int cluster, int threads, size_t shared_bytes,
                       const Args&... args) const {
    if (cluster == 1) return launch_pdl(kernel, blocks, threads, shared_bytes, args...);
    cudaLaunchAttribute attributes[2] = {pdl_attribute(), {cudaLaunchAttributeClusterDimension}};
    attributes[1].val.clusterDim = {static_cast<unsigned>(cluster), 1, 1};
    const cudaLaunchConfig_t config{dim3(blocks), dim3(threads), shared_bytes,
                                    stream(),     attributes,    2};
    check(cudaLaunchKernelEx(&config, kernel, args...));
  }

  // A kernel may have over 48 KB only after asking, once on each device.
  template <auto kKernel>
  void allow_all_shared_memory() const {
    static std::atomic<bool> allowed[kMaxDevices];
    if (allowed[device()]) return;
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               gpu_.shared_bytes));
    allowed[device()] = true;
  }

  // Enough blocks for a grid-stride loop over `count` things.
  int blocks_for(int64_t count, int threads) const {
    return min<int64_t>(ceil_div(count, threads), 32 * gpu_.multiprocessors);
  }

 private:
  static cudaLaunchAttribute pdl_attribute() {
    cudaLaunchAttribute pdl{cudaLaunchAttributeProgrammaticStreamSerialization};
    pdl.val.programmaticStreamSerializationAllowed = 1;
    return pdl;
  }

  Stream stream_;
  Gpu gpu_;
  DeviceScope scope_;
};

template <typename Body>
__device__ __forceinline__ void grid_stride(int64_t count, Body body) {
  const int64_t stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = int64_t{blockIdx.x} * blockDim.x + threadIdx.x; i < count; i += stride) body(i);
}

}  // namespace moe::cuda
