#include <map>
#include <mutex>
#include <tuple>
#include <utility>

#include "cuda/runtime/sync_memory.cuh"

namespace moe::cuda {
namespace {

// Lets this thread allocate and wait while a stream is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// Of the current device.
class Pool {
 public:
  // An eager call's is cleared in its own stream. A graph must not record that, so a captured
  // call's is cleared at once, on another.
  void* take_zeros(size_t bytes, cudaStream_t stream, bool captured) {
    const RelaxedCapture relaxed;
    bytes = round_up(bytes, kAlignment);
    if (bytes > left_) left_ = 0, check(cudaMalloc(&next_, kChunkBytes)), left_ = kChunkBytes;
    if (captured && !aside_) check(cudaStreamCreateWithFlags(&aside_, cudaStreamNonBlocking));
    check(cudaMemsetAsync(next_, 0, bytes, captured ? aside_ : stream));
    if (captured) check(cudaStreamSynchronize(aside_));
    left_ -= bytes;
    return std::exchange(next_, next_ + bytes);
  }

 private:
  static constexpr size_t kChunkBytes = 2 << 20, kAlignment = 256;

  char* next_ = nullptr;
  size_t left_ = 0;
  cudaStream_t aside_ = nullptr;
};

}  // namespace

void* sync_memory(const Launcher& on, size_t bytes, const void* workspace) {
  unsigned long long stream_id = 0;
  const bool captured = is_capturing({on.stream(), on.device()});
  if (!captured) check(cudaStreamGetId(on.stream(), &stream_id)), workspace = nullptr;

  static std::mutex mutex;
  static Pool pools[kMaxDevices];
  static std::map<std::tuple<int, int, size_t, unsigned long long, const void*>, void*> owned;
  const std::lock_guard lock(mutex);
  void*& memory = owned[{on.device(), on.gpu().multiprocessors, bytes, stream_id, workspace}];
  if (!memory) memory = pools[on.device()].take_zeros(bytes, on.stream(), captured);
  return memory;
}

}  // namespace moe::cuda
