// Split-K's reduction: the blocks of a cluster add up their partial sums, in the order of their
// ranks, through distributed shared memory.
//
// The blocks own the n8s of the token tile in rotation. A thread sends its sums to the same thread
// of their owner, so no barrier joins the threads of a block. The buffer is
// [owned n8][sender][m64 half][thread], and each vector is four neighbouring registers: send() is
// straight code that runs once, so what it costs is fetching its instructions.
#pragma once

#include "cuda/gemm/accumulators.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/scheduler/split_k.h"

namespace moe::cuda {

template <typename Traits>
class ClusterReduce {
 public:
  // `arrived` counts each consumer thread once. A consumer that has no n-tile passes no `tokens`.
  MOE_DEVICE ClusterReduce(void* buffer, ptx::MBarrier& arrived, int splits, int rank, int tokens)
      : mine_(static_cast<float4*>(buffer) + threadIdx.x),
        arrived_(arrived),
        splits_(Traits::kHopper ? splits : 1),
        rank_(rank),
        n8s_(ceil_div(tokens - token_in_n8(), kN8)) {
    if constexpr (Traits::kHopper)
      arrived.arrive_expect_tx(ceil_div(n8s_ - rank, splits) * (splits - 1) * 2 * sizeof(float4));
  }

  // The buffer must be free in every block of the cluster.
  template <typename W>
  MOE_DEVICE void send(Accumulators<W>& sums) const {
    float4* to = mine_ + rank_ * kSender;
    int owner = 0;
#pragma unroll
    for (int n8 = 0; n8 < W::kN8s; ++n8) {
      if (n8 >= W::kFullN8s && n8 >= n8s_) break;
      const float4 low = sums.vector(n8, 0), high = sums.vector(n8, 1);
      if (owner == rank_) {
        to[0] = low, to[kThreads] = high;
      } else if constexpr (Traits::kHopper) {
        const uint32_t there = ptx::peer_address(ptx::shared_address(to), owner),
                       arrived = ptx::peer_address(arrived_.address(), owner);
        ptx::store_to_peer(there, low, arrived);
        ptx::store_to_peer(there + kThreads * sizeof(float4), high, arrived);
      }
      if (++owner == splits_) owner = 0, to += splits_ * kSender;
    }
  }

  // Calls use(token of the tile, the totals of its four rows) for the n8s that this block owns. The
  // tokens run on past the tile's, with garbage.
  template <typename Use>
  MOE_DEVICE void receive(Use use) const {
    if constexpr (Traits::kHopper) arrived_.wait_for_peers(0);
    const float4* from = mine_;
    const int stride = splits_ * kSender;
#pragma unroll 1
    for (int first = rank_; first < n8s_; first += kN8sInFlight * splits_) {
      float4 totals[2 * kN8sInFlight];
      const auto part = [&](int i, int sender) {
        return from[i / 2 * stride + sender * kSender + i % 2 * kThreads];
      };
#pragma unroll
      for (int i = 0; i < 2 * kN8sInFlight; ++i) totals[i] = part(i, 0);
#pragma unroll 1
      for (int sender = 1; sender < splits_; ++sender) {
#pragma unroll
        for (int i = 0; i < 2 * kN8sInFlight; ++i) add(totals[i], part(i, sender));
      }
#pragma unroll
      for (int i = 0; i < kN8sInFlight; ++i) {
        const int token = (first + i * splits_) * kN8 + token_in_n8();
        const float4 low = totals[2 * i], high = totals[2 * i + 1];
        use(token, float4{low.x, low.z, high.x, high.z});
        use(token + 1, float4{low.y, low.w, high.y, high.w});
      }
      from += kN8sInFlight * stride;
    }
  }

 private:
  static constexpr int kThreads = Traits::kConsumerThreads, kSender = 2 * kThreads;

  static MOE_DEVICE void add(float4& total, float4 part) {
    total.x += part.x, total.y += part.y, total.z += part.z, total.w += part.w;
  }

  float4* mine_;
  ptx::MBarrier& arrived_;
  int splits_, rank_;
  int n8s_;  // in which this thread has a real token
};

}  // namespace moe::cuda
