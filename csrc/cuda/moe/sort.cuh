// Sorts many routes by expert, with a grid.
//
// Each block places one slice of the routes. It counts all the others too, which costs less than
// talking to the other blocks. The order within an expert is left to the atomics: a token's result
// does not depend on its slot.
#pragma once

#include "cuda/moe/routing.h"
#include "cuda/scheduler/histogram.cuh"

namespace moe::cuda {

constexpr int kSortThreads = 1024, kSortedPerThread = 2;

// A thread's part in the sort. The whole block calls each function.
class Sorter {
 public:
  MOE_DEVICE Sorter(const Routing& routing, int* row_of_slot, int* slot_of_route)
      : routing_(routing), row_of_slot_(row_of_slot), slot_of_route_(slot_of_route) {}

  // Fills in the histogram's counts.
  MOE_DEVICE void count(Histogram& histogram) {
    const Routes& routes = routing_.routes;
    const int end = begin() + blockDim.x * kSortedPerThread;
    load(begin(), all(), experts_);
#pragma unroll
    for (int i = 0; i < ThreadGroup<kSortThreads>::kExpertsPerThread; ++i)
      if (const int e = i * blockDim.x + threadIdx.x; e < routes.experts())
        histogram.counts[e] = e < routes.routed ? 0 : routing_.tokens;
    __syncthreads();
    if (begin() > 0) count_range(0, begin(), histogram);
#pragma unroll
    for (int i = 0; i < kSortedPerThread; ++i)
      if (experts_[i] != kNowhere) ranks_[i] = atomicAdd(&histogram.counts[experts_[i]], 1);
    __syncthreads();
    if (end < all()) count_range(end, all(), histogram);
  }

  // Once the histogram has its offsets, gives this block's routes their slots.
  MOE_DEVICE void place(const Histogram& histogram) const {
    const Routes& routes = routing_.routes;
#pragma unroll 1
    for (int shared = -1; shared < routes.shared; ++shared) {
#pragma unroll
      for (int i = 0; i < kSortedPerThread; ++i) {
        // The thread with a token's first choice also takes it to each shared expert.
        const uint32_t at = begin() + i * blockDim.x + threadIdx.x;
        const int token = at / routes.top_k, choice = at % routes.top_k;
        const int expert = shared < 0 ? experts_[i] : routes.routed + shared;
        if (at < all() && (shared < 0 || choice == 0))
          assign(token, shared < 0 ? choice : routes.top_k + shared,
                 expert == kNowhere ? -1
                                    : histogram.offsets[expert] + (shared < 0 ? ranks_[i] : token));
      }
    }
  }

 private:
  static constexpr int kNowhere =
      kMaxGroups;  // a bin for foreign ids: counting them saves a branch

  MOE_DEVICE int all() const { return routing_.tokens * routing_.routes.top_k; }
  MOE_DEVICE int begin() const { return blockIdx.x * blockDim.x * kSortedPerThread; }

  // This thread's bins from `first` on. From `end` on they lead nowhere.
  template <int kCount>
  MOE_DEVICE void load(int first, int end, int (&bins)[kCount]) const {
    const Routes& routes = routing_.routes;
    const auto load_as = [&](auto type) {
      const auto* ids =
          static_cast<const decltype(type)*>(routes.ids) + routing_.first_token * routes.top_k;
      // Apart from the loop below, whose branch for an expert map would let only one load fly.
      decltype(type) loaded[kCount];
#pragma unroll
      for (int i = 0; i < kCount; ++i)
        loaded[i] = __ldcg(ids + min<int>(first + i * blockDim.x + threadIdx.x, end - 1));
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int at = first + i * blockDim.x + threadIdx.x;
        bins[i] = at < end ? min<uint32_t>(routes.local(loaded[i]), kNowhere) : kNowhere;
      }
    };
    routes.int64_ids ? load_as(int64_t{}) : load_as(int32_t{});
  }

  MOE_DEVICE void count_range(int begin, int end, Histogram& histogram) const {
    constexpr int kInFlight = 8;
#pragma unroll 1
    for (int first = begin; first < end; first += kInFlight * blockDim.x) {
      int bins[kInFlight];
      load(first, end, bins);
#pragma unroll
      for (const int bin : bins) atomicAdd(&histogram.counts[bin], 1);
    }
    __syncthreads();
  }

  MOE_DEVICE void assign(int token, int choice, int slot) const {
    const int route = token * routing_.routes.fan_out() + choice;
    slot_of_route_[route] = slot;
    if (slot >= 0) row_of_slot_[slot] = routing_.row(token, choice);
  }

  const Routing& routing_;
  int *row_of_slot_, *slot_of_route_;
  int experts_[kSortedPerThread], ranks_[kSortedPerThread];
};

}  // namespace moe::cuda
