// A neighbour like FastDeploy's prefill RoPE: it is launched as a programmatic dependent, and reads
// the result of the kernel before it without waiting for that kernel.
#include <cuda_runtime.h>

namespace {

// From the end, which is what a kernel writes last.
__global__ void copy_kernel(const char* from, char* to, long bytes) {
  const long stride = gridDim.x * blockDim.x;
  for (long i = bytes - 1 - (blockIdx.x * blockDim.x + threadIdx.x); i >= 0; i -= stride)
    to[i] = __ldcg(from + i);
}

// Invites its dependent in at once, and writes ones a millisecond later.
__global__ void late_kernel(char* to, long bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
  for (int i = 0; i < 1000; ++i) __nanosleep(1000);
  for (long i = threadIdx.x; i < bytes; i += blockDim.x) to[i] = 1;
}

}  // namespace

extern "C" int hasty_copy(const char* from, char* to, long bytes, cudaStream_t stream) {
  cudaLaunchAttribute pdl{cudaLaunchAttributeProgrammaticStreamSerialization};
  pdl.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{128, 128, 0, stream, &pdl, 1};
  return cudaLaunchKernelEx(&config, copy_kernel, from, to, bytes);
}

extern "C" int write_late(char* to, long bytes, cudaStream_t stream) {
  late_kernel<<<1, 128, 0, stream>>>(to, bytes);
  return cudaGetLastError();
}

extern "C" int major_version() {
  int major = 0;
  cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, 0);
  return major;
}
