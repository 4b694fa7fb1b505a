// A rank's buffer, and its mappings of the others'. Including this needs no CUDA header.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "cuda/comm/peers.h"

namespace moe::cuda {

// Every function throws std::runtime_error with the cause.
class MOE_EXPORT PeerMemory {
 public:
  // Waits until the buffer is ready for the others to write.
  PeerMemory(int device, int rank, int ranks, size_t bytes, double timeout_seconds);
  // Frees nothing on the GPU, since other ranks may still use it.
  ~PeerMemory();

  std::string handle() const;  // for CUDA IPC
  std::string gpu() const;     // what of it decides a call's kernels, in words

  void map(int rank, const std::string& handle);
  void map_in_process(const PeerMemory& other);  // a simulated rank, on the same GPU

  // To close: every rank unmaps, which waits for its GPU. They meet, and then each frees.
  void unmap();
  void free();

  // A round that is no more than an all-gather. A fault ends the group's use, but does not trap.
  void start_gather(const std::vector<int32_t>& words, Stream stream);
  std::vector<int32_t> await_gather();  // [ranks, words]

  const Peers& peers() const;

  // Throws if it is closed, or if an earlier call has failed or never came to its end().
  void require_usable() const;

  // A call's launches go between these two. begin() puts the stream behind the last eager call,
  // whatever stream that had.
  void begin(Stream stream);
  void end(Stream stream);

 private:
  void throw_if_failed() const;

  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace moe::cuda
