// A neighbour like a communication kernel: on a stream of its own, it keeps multiprocessors until
// the host releases it, or its time is up. The functions return a cudaError_t unless they say not.
#include <cuda_runtime.h>

#include <cstdint>

namespace {

constexpr int kMaxBlocks = 1024;

// In mapped host memory, so that the host needs no CUDA call to read or write them. Each block has
// a flag of its own, since PCIe may have no atomics.
struct Flags {
  volatile bool released, timed_out, resident[kMaxBlocks];
};

Flags* flags;
cudaStream_t own_stream;
int shared_bytes;

__device__ uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__global__ void hold_kernel(Flags* flags, uint64_t limit) {
  const uint64_t start = nanoseconds();
  flags->resident[blockIdx.x] = true;
  __threadfence_system();
  while (!flags->released) {
    if (nanoseconds() - start > limit) {
      flags->timed_out = true;
      return;
    }
    __nanosleep(10000);
  }
}

int attribute(cudaDeviceAttr which) {
  int value = 0;
  cudaDeviceGetAttribute(&value, which, 0);
  return value;
}

}  // namespace

// The count.
extern "C" int multiprocessors() { return attribute(cudaDevAttrMultiProcessorCount); }

// A block takes all the shared memory, and so has its multiprocessor to itself.
extern "C" int set_up() {
  shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  cudaFuncSetAttribute(hold_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes);
  cudaHostAlloc(&flags, sizeof(Flags), cudaHostAllocMapped);
  // Streams of one priority may share a hardware queue, where one would wait for the other.
  cudaStreamCreateWithPriority(&own_stream, cudaStreamNonBlocking, -1);
  return cudaGetLastError();
}

// Returns when all the blocks are running.
extern "C" int hold(int blocks, int milliseconds) {
  if (blocks > kMaxBlocks) return cudaErrorInvalidValue;
  flags->released = false, flags->timed_out = false;
  for (int block = 0; block < blocks; ++block) flags->resident[block] = false;
  const cudaLaunchConfig_t config{unsigned(blocks), 1, size_t(shared_bytes), own_stream};
  if (const cudaError_t error =
          cudaLaunchKernelEx(&config, hold_kernel, flags, milliseconds * uint64_t{1000000}))
    return error;
  for (int block = 0; block < blocks; ++block)
    while (!flags->resident[block])
      if (const cudaError_t state = cudaStreamQuery(own_stream); state != cudaErrorNotReady)
        return state;
  return cudaSuccess;
}

// Releases the blocks once `stream` is idle. Waiting for the device would wait for them too.
extern "C" int release_after(cudaStream_t stream) {
  const cudaError_t error = cudaStreamSynchronize(stream);
  flags->released = true;
  return error ? error : cudaStreamSynchronize(own_stream);
}

// Whether a block of the last hold left before it was released.
extern "C" int timed_out() { return flags->timed_out; }
