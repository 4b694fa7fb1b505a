#include <map>
#include <mutex>
#include <tuple>

#include "cuda/runtime/sync_memory.cuh"

namespace moe::cuda {
namespace {

// Lets this thread allocate while a stream is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// Of the current device.
class Zeros {
 public:
  void* take(size_t bytes) {
    bytes = round_up(bytes, kAlignment);
    if (bytes > left_) next_ = allocate_chunk(), left_ = kChunkBytes;
    left_ -= bytes;
    return (next_ += bytes) - bytes;
  }

 private:
  static constexpr size_t kChunkBytes = 2 << 20, kAlignment = 256;

  // Cleared on a stream of its own, so that no graph records it and no other work is waited for.
  static char* allocate_chunk() {
    const RelaxedCapture relaxed;
    void* memory;
    cudaStream_t stream;
    check(cudaMalloc(&memory, kChunkBytes));
    check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    check(cudaMemsetAsync(memory, 0, kChunkBytes, stream));
    check(cudaStreamSynchronize(stream));
    check(cudaStreamDestroy(stream));
    return static_cast<char*>(memory);
  }

  char* next_ = nullptr;
  size_t left_ = 0;
};

}  // namespace

void* sync_memory(const Launcher& on, size_t bytes, const void* workspace) {
  unsigned long long stream_id = 0;
  if (!is_capturing({on.stream(), on.device()}))
    check(cudaStreamGetId(on.stream(), &stream_id)), workspace = nullptr;

  static std::mutex mutex;
  static Zeros zeros[kMaxDevices];
  static std::map<std::tuple<int, size_t, unsigned long long, const void*>, void*> owned;
  const std::lock_guard lock(mutex);
  void*& memory = owned[{on.device(), bytes, stream_id, workspace}];
  if (!memory) memory = zeros[on.device()].take(bytes);
  return memory;
}

}  // namespace moe::cuda
