// Sorts a few routes within each block, with no word between blocks: an expert has a bit for each
// input row. A row's slot follows from the bits below its own, so all blocks agree on it, call
// after call. A row that goes to an expert twice gets one slot, which the sum then reads twice.
#pragma once

#include "cuda/gemm/census.cuh"
#include "cuda/moe/pending.cuh"

namespace moe::cuda {

class Marks {
 public:
  MOE_DEVICE Marks(const gemm::Routing& routing, void* memory)
      : routing_(routing), words_(static_cast<uint32_t*>(memory)) {}

  // Also counts each expert's marks.
  MOE_DEVICE void mark(gemm::Team team, int* counts) const {
    routes() <= team.threads ? mark_in_rounds<1>(team, counts) : mark_in_rounds<8>(team, counts);
  }

  // The marks of an expert before `row`.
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
    Pending id;
    int token, choice;
  };

  MOE_DEVICE int routes() const { return routing_.tokens * routing_.routes.fan_out(); }
  MOE_DEVICE int pitch() const { return routing_.mark_words; }
  static MOE_DEVICE uint32_t low_bits(int count) {
    return __funnelshift_lc(~0u, 0, greater(count, 0));
  }

  template <int kInFlight>
  MOE_DEVICE void mark_in_rounds(gemm::Team team, int* counts) const {
    const int words = routing_.routes.experts() * pitch();
#pragma unroll 1
    for (int first = 0; first < routes(); first += kInFlight * team.threads) {
      Route loaded[kInFlight];
      load(team, first, loaded);
      if (first == 0) {  // while the loads are under way
#pragma unroll 1
        for (int at = 0; at < words; at += team.threads)
          if (at + threadIdx.x < words) words_[at + threadIdx.x] = 0;
#pragma unroll
        for (int i = 0; i < gemm::kExpertsPerThread; ++i)
          if (const int e = i * team.threads + threadIdx.x; e < gemm::kMaxGroups) counts[e] = 0;
        team.sync();
      }
#pragma unroll
      for (const Route& route : loaded) set(route, counts);
    }
    team.sync();
  }

  template <int kCount>
  MOE_DEVICE void load(gemm::Team team, int first, Route (&loaded)[kCount]) const {
    const Routes& routes = routing_.routes;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t at = first + i * team.threads + threadIdx.x;
      const int token = routing_.by_fan_out.divide(at), choice = at - token * routes.fan_out();
      loaded[i] = {
          Pending(routes, routing_.first_token + lesser(token, routing_.tokens - 1), choice), token,
          choice};
    }
  }

  MOE_DEVICE void set(const Route& route, int* counts) const {
    const int expert = route.id.expert(routing_.routes, route.choice),
              row = routing_.row(route.token, route.choice);
    const bool real = route.token < routing_.tokens && expert >= 0;
    const uint32_t bit = 1u << row % 32u;
    const uint32_t before = ptx::or_shared_if(real, words_ + expert * pitch() + row / 32u, bit);
    ptx::increment_shared_if(real && !(before & bit), counts + expert);
  }

  const gemm::Routing& routing_;
  uint32_t* words_;
};

}  // namespace moe::cuda
