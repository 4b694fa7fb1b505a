// How the GEMV kernel's blocks tell each other their logits and their activations.
//
// A word is its own signal: it is stored inverted, so that zero stands for "not yet". Results never
// have all their bits set. That takes one trip through L2, where a fence and a flag take three.
//
// Block b computes *share* b of each. If it has not started when another block tires of waiting,
// that one adopts its share. Should b then start after all, it merely stores the same words again.
#pragma once

#include "cuda/kernels/gemv/quad_split.h"
#include "cuda/ptx/atomic.cuh"
#include "cuda/scheduler/launch_state.cuh"

namespace moe::cuda {

// How long a block polls before it looks for a share to adopt.
class Patience {
 public:
  MOE_DEVICE Patience() : end_(clock() + kClocks) {}
  MOE_DEVICE bool lasts() const {
    return static_cast<int>(end_ - static_cast<uint32_t>(clock())) > 0;
  }

 private:
  static constexpr uint32_t kClocks = 6000;

  uint32_t end_;
};

class alignas(128) Mailbox {
 public:
  enum Topic { kLogits, kActivations };

  // By one thread of each block.
  MOE_DEVICE void announce() {
    ptx::store_relaxed(present_ + blockIdx.x, 1u), atomicAdd(&started_, 1);
  }

  // By one thread. Returns a share that nobody has, or else -1.
  MOE_DEVICE int adopt(Topic topic) {
    if (ptx::load_relaxed(&started_) == gridDim.x) return -1;
    while (ptx::load_relaxed(examined_ + topic) < gridDim.x)
      if (const uint32_t share = atomicAdd(examined_ + topic, 1);
          share < gridDim.x && !ptx::load_relaxed(present_ + share))
        return share;
    return -1;
  }

  MOE_DEVICE void post_logit(int token, int row, float logit) {
    ptx::store_relaxed(logits_[token] + row, ~min(bit_cast<uint32_t>(logit), ptx::kSentinel - 1));
  }

  // By one warp: lane l gets rows l, l + 32 and so on. Returns whether all `rows` have come.
  template <int kPerLane>
  MOE_DEVICE bool read_logits(int token, int rows, float (&logits)[kPerLane]) {
    const Patience patience;
    bool missing;
    do {
      uint32_t lowest = 1;
#pragma unroll
      for (int i = 0; i < kPerLane; ++i) {
        const int row = i * kWarpSize + lane_id();
        const uint32_t word = ptx::load_relaxed(logits_[token] + min(row, rows - 1));
        logits[i] = bit_cast<float>(~word), lowest = min(lowest, word);
      }
      missing = lowest == 0;
    } while (__any_sync(kAllLanes, missing && patience.lasts()));
    return !__any_sync(kAllLanes, missing);
  }

  // Two 16-bit floats, as a conversion gave them.
  MOE_DEVICE void post_activations(int index, uint32_t pair) {
    ptx::store_relaxed(reinterpret_cast<uint32_t*>(activations_) + index, ~pair);
  }

  // By kGemvThreads threads, of which each calls use(index, eight activations) for its part of the
  // vectors from `begin` to `end`. Returns whether that part had come.
  template <typename Use>
  MOE_DEVICE bool read_activations(int begin, int end, Use use) {
    constexpr int kInFlight = 4;
    const Patience patience;
#pragma unroll 1
    for (int first = begin + threadIdx.x; first < end; first += kInFlight * kGemvThreads) {
      uint32_t missing = (1 << min(ceil_div(end - first, kGemvThreads), kInFlight)) - 1;
      do {
        uint4 loaded[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
          loaded[i] =
              ptx::load_relaxed_if(missing >> i & 1, activations_ + first + i * kGemvThreads);
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
          if (const uint4 v = loaded[i]; min(min(v.x, v.y), min(v.z, v.w)))
            use(first + i * kGemvThreads, uint4{~v.x, ~v.y, ~v.z, ~v.w}), missing ^= 1 << i;
      } while (missing && patience.lasts());
      if (missing) return false;
    }
    return true;
  }

  // By one warp of each block. A poll of a line that is not in L2 would go to memory.
  MOE_DEVICE void prefetch() const {
    if (const uint32_t line = lane_id() * gridDim.x + blockIdx.x; line < sizeof(Mailbox) / 128)
      ptx::prefetch_line(reinterpret_cast<const char*>(this) + 128 * line);
  }

 private:
  uint32_t started_, examined_[2];
  uint32_t present_[kMaxMultiprocessors];
  alignas(128) uint32_t logits_[kMaxGemvTokens][kMaxGemvExperts + kWarpSize];
  uint4 activations_[kMaxGemvActivationBytes / sizeof(uint4)];
};

}  // namespace moe::cuda
