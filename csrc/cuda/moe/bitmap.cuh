// The routing bitmap sorts a few routes within each block, with no traffic between blocks. An
// expert has a bit for each input row. A row's slot follows from the bits below its own, so all
// blocks agree on it, call after call. A row that goes to an expert twice gets one slot, which the
// finalize then reads twice.
#pragma once

#include "cuda/moe/prefetched_id.cuh"
#include "cuda/moe/routing.h"
#include "cuda/ptx/atomic.cuh"
#include "cuda/scheduler/histogram.cuh"

namespace moe::cuda {

class RoutingBitmap {
 public:
  MOE_DEVICE RoutingBitmap(const Routing& routing, const RoutingConfig& config, void* memory)
      : routing_(routing), config_(config), words_(static_cast<uint32_t*>(memory)) {}

  // Also counts each expert's bits. Each turn loads the next one's ids.
  template <int kThreads>
  MOE_DEVICE void build(ThreadGroup<kThreads> threads, int* counts) const {
    Route route = load(threadIdx.x);
    clear(threads, counts);
    threads.sync();
#pragma unroll 1
    for (int first = uniform(threadIdx.x); first < routes(); first += kThreads) {
      const Route next = load(first + kThreads + lane_id());
      set(route, counts), route = next;
    }
    threads.sync();
  }

  // The two parts of build(), for routes that come from elsewhere. The threads sync after each.
  template <int kThreads>
  MOE_DEVICE void clear(ThreadGroup<kThreads>, int* counts) const {
    const int words = routing_.routes.experts() * pitch();
#pragma unroll 1
    for (int at = 0; at < words; at += kThreads)
      if (at + threadIdx.x < words) words_[at + threadIdx.x] = 0;
#pragma unroll
    for (int i = 0; i < ThreadGroup<kThreads>::kExpertsPerThread; ++i)
      if (const int e = i * kThreads + threadIdx.x; e < kMaxGroups) counts[e] = 0;
  }

  MOE_DEVICE void set(bool real, int expert, int row, int* counts) const {
    const uint32_t bit = 1u << row % 32u;
    const uint32_t before = ptx::or_shared_if(real, words_ + expert * pitch() + row / 32u, bit);
    ptx::increment_shared_if(real && !(before & bit), counts + expert);
  }

  // How many of an expert's rows come before `row`.
  MOE_DEVICE int rank(int expert, int row) const {
    int count = 0;
#pragma unroll 4
    for (int word = 0; word < pitch(); ++word)
      count += __popc(words_[expert * pitch() + word] & low_bits(row - 32 * word));
    return count;
  }

  // Writes the rows of rank `first` and the next `count`. By one warp.
  MOE_DEVICE void list(int expert, int first, uint32_t count, int* rows) const {
    __syncwarp();
#pragma unroll 4
    for (int word = 0, before = -first; word < pitch(); ++word) {
      const uint32_t bits = words_[expert * pitch() + word];
      const uint32_t at = before + __popc(bits & low_bits(lane_id()));
      if (bits >> lane_id() & 1 && at < count) rows[at] = 32 * word + lane_id();
      before += __popc(bits);
    }
    __syncwarp();
  }

 private:
  struct Route {
    PrefetchedId id;
    int token, choice;
  };

  MOE_DEVICE int routes() const { return routing_.tokens * routing_.routes.fan_out(); }
  MOE_DEVICE int pitch() const { return config_.bitmap_words; }
  static MOE_DEVICE uint32_t low_bits(int count) { return __funnelshift_lc(~0u, 0, max(count, 0)); }

  MOE_DEVICE Route load(uint32_t index) const {
    const Routes& routes = routing_.routes;
    const int token = config_.by_fan_out.divide(index), choice = index - token * routes.fan_out();
    return {PrefetchedId(token < routing_.tokens, routes, routing_.first_token + token, choice),
            token, choice};
  }

  MOE_DEVICE void set(const Route& route, int* counts) const {
    const int expert = route.id.expert(routing_.routes, route.choice),
              row = routing_.row(route.token, route.choice);
    set(route.token < routing_.tokens && expert >= 0, expert, row, counts);
  }

  const Routing& routing_;
  const RoutingConfig& config_;
  uint32_t* words_;
};

}  // namespace moe::cuda
