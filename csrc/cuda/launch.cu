#include <atomic>
#include <stdexcept>
#include <string>

#include "cuda/launch.cuh"

namespace moe::cuda {
namespace {

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

int multiprocessors_of_supported(int device) {
  static std::atomic<int> known[kMaxDevices];
  if (device >= kMaxDevices)
    throw std::runtime_error("GPU " + std::to_string(device) + " is past the limit of " +
                             std::to_string(kMaxDevices) + " devices");
  if (known[device]) return known[device];
  const int capability = 10 * attribute(cudaDevAttrComputeCapabilityMajor, device) +
                         attribute(cudaDevAttrComputeCapabilityMinor, device);
  if (capability != 90)
    throw std::runtime_error("the CUDA kernels need a Hopper GPU (sm_90), but GPU " +
                             std::to_string(device) + " is sm_" + std::to_string(capability));
  return known[device] = attribute(cudaDevAttrMultiProcessorCount, device);
}

}  // namespace

void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or the next call would report it again
  throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(error));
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
      multiprocessors_(multiprocessors_of_supported(stream.device)),
      scope_(stream.device) {}

void copy(void* to, const void* from, size_t bytes, Stream stream) {
  const Launcher on(stream);
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, on.stream()));
}

}  // namespace moe::cuda
