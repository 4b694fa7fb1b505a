// Keeps some multiprocessors busy for a while, as a communication kernel does. serving.py loads it.
#include <cuda_runtime.h>

#include <cstdint>

namespace {

// Over half of a multiprocessor's shared memory, so that no two blocks share one.
constexpr int kSharedBytes = 120 << 10, kThreads = 512;

__device__ unsigned started_blocks;  // of all launches
unsigned launched_blocks;

__device__ uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__global__ void hold_kernel(uint64_t duration) {
  const uint64_t start = nanoseconds();
  if (threadIdx.x == 0) atomicAdd(&started_blocks, 1);
  while (nanoseconds() - start < duration) continue;
}

__global__ void await_kernel(unsigned blocks) {
  while (atomicAdd(&started_blocks, 0) < blocks) __nanosleep(200);
}

}  // namespace

// Holds on `own`. What is queued on `other` after this starts only when all the blocks are running.
extern "C" int hold(int blocks, int microseconds, cudaStream_t own, cudaStream_t other) {
  cudaFuncSetAttribute(hold_kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes);
  hold_kernel<<<blocks, kThreads, kSharedBytes, own>>>(microseconds * uint64_t{1000});
  if (const cudaError_t error = cudaGetLastError()) return error;
  launched_blocks += blocks;
  await_kernel<<<1, 1, 0, other>>>(launched_blocks);
  return cudaGetLastError();
}
