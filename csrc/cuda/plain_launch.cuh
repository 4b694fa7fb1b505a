// For kernels that need nothing of one architecture: they start after all earlier work.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/api.h"

namespace moe::cuda {

template <typename Kernel, typename... Args>
void launch_plainly(Kernel kernel, int64_t blocks, int threads, Stream stream,
                    const Args&... args) {
  const DeviceScope scope(stream.device);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(blocks), config.blockDim = dim3(threads);
  config.stream = static_cast<cudaStream_t>(stream.handle);
  if (cudaLaunchKernelEx(&config, kernel, args...) != cudaSuccess)
    throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(cudaGetLastError()));
}

}  // namespace moe::cuda
