#include <atomic>
#include <cctype>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <stdexcept>
#include <string>

#include "cuda/runtime/launcher.cuh"

namespace moe::cuda {
namespace {

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

__global__ void probe_kernel() {}

// Has a GPU run the mma.sync kernels within another architecture's shared memory.
void apply_forced_architecture(Gpu& gpu) {
  const char* const name = std::getenv("PADDLE_MOE_OPS_FORCE_ARCH");
  if (!name || !*name) return;
  std::string names;
  for (const Architecture& architecture : kMmaSyncArchitectures) {
    if (name == std::string(architecture.name)) {
      gpu.hopper = false;
      gpu.shared_bytes = min(gpu.shared_bytes, architecture.shared_bytes);
      gpu.has_pdl &= architecture.has_pdl;
      return;
    }
    names += (names.empty() ? "" : ", ") + std::string(architecture.name);
  }
  throw std::runtime_error("PADDLE_MOE_OPS_FORCE_ARCH must be one of " + names + ", but is " +
                           name);
}

// CUDA reports no tensor rate. The names are "NVIDIA H20" and "NVIDIA H20-3e", but not "H200".
bool is_h20(int device) {
  cudaDeviceProp properties;
  check(cudaGetDeviceProperties(&properties, device));
  const char* const model = std::strstr(properties.name, "H20");
  return model && !std::isdigit(model[3]);
}

Gpu examine(int device) {
  const int capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor, device) +
                         attribute(cudaDevAttrComputeCapabilityMinor, device);
  const std::string named =
      "GPU " + std::to_string(device) + " is sm_" + std::to_string(capability);
  if (capability < 80)
    throw std::runtime_error("the CUDA kernels need sm_80 or later, but " + named);
  const DeviceScope scope(device);
  cudaFuncAttributes compiled;
  if (const cudaError_t error = cudaFuncGetAttributes(&compiled, probe_kernel);
      error != cudaSuccess) {
    cudaGetLastError();
    throw std::runtime_error(named + ", and the kernels do not load on it (" +
                             cudaGetErrorString(error) +
                             "): install again with it in PADDLE_MOE_OPS_ARCHS");
  }
  const int multiprocessors = attribute(cudaDevAttrMultiProcessorCount, device);
  // Under load, memory and the clock fall short of their ratings by about the same tenth.
  const float bytes_per_clock = 2.f * attribute(cudaDevAttrMemoryClockRate, device) *
                                (attribute(cudaDevAttrGlobalMemoryBusWidth, device) / 8) /
                                attribute(cudaDevAttrClockRate, device) / multiprocessors;
  // What counts is the architecture that the loaded code was compiled for.
  Gpu gpu{min(multiprocessors, kMaxMultiprocessors),
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device), bytes_per_clock,
          compiled.ptxVersion == 90, compiled.ptxVersion >= 90};
  if (is_h20(device)) gpu.n8_clocks = kH20N8Clocks;
  apply_forced_architecture(gpu);
  return gpu;
}

// Simulated ranks each take a share of one GPU.
Gpu with_forced_multiprocessors(Gpu gpu) {
  const char* const setting = std::getenv("PADDLE_MOE_OPS_FORCE_MULTIPROCESSORS");
  if (!setting || !*setting) return gpu;
  char* end;
  const long count = std::strtol(setting, &end, 10);
  if (*end || count < 1 || count > gpu.multiprocessors)
    throw std::runtime_error("PADDLE_MOE_OPS_FORCE_MULTIPROCESSORS must be 1 to " +
                             std::to_string(gpu.multiprocessors) + ", but is " + setting);
  gpu.multiprocessors = count;
  return gpu;
}

const Gpu& gpu_of(int device) {
  static Gpu gpus[kMaxDevices];
  static std::atomic<bool> known[kMaxDevices];
  static std::mutex examining;
  if (device >= kMaxDevices)
    throw std::runtime_error("GPU " + std::to_string(device) + " is past the limit of " +
                             std::to_string(kMaxDevices) + " devices");
  if (!known[device]) {
    const std::lock_guard lock(examining);
    if (!known[device]) gpus[device] = examine(device), known[device] = true;
  }
  return gpus[device];
}

}  // namespace

void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
}

bool is_capturing(Stream stream) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream.handle), &status));
  return status != cudaStreamCaptureStatusNone;
}

DeviceScope::DeviceScope(int device) : device_(device) {
  check(cudaGetDevice(&previous_));
  if (previous_ != device_) check(cudaSetDevice(device_));
}

DeviceScope::~DeviceScope() {
  if (previous_ != device_) cudaSetDevice(previous_);
}

Launcher::Launcher(Stream stream)
    : stream_(stream),
      gpu_(with_forced_multiprocessors(gpu_of(stream.device))),
      scope_(stream.device) {}

void copy(void* to, const void* from, size_t bytes, Stream stream) {
  const Launcher on(stream);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, on.stream()));
}

}  // namespace moe::cuda
