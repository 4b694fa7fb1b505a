// Stream-K's fix-up: the peers of a pass hand their float32 partial sums to the block that owns it.
//
// The sums are their own signal. A peer's buffer is filled with sentinels before the blocks first
// meet, and the owner reads until none is left: one trip through L2, where a fence and a flag
// would take three.
#pragma once

#include "cuda/gemm/accumulators.cuh"
#include "cuda/ptx/atomic.cuh"

namespace moe::cuda {

// Each range's buffer is [token][quad of the pass], and a quad's four rows are one vector.
template <int kConsumers>
class Fixup {
 public:
  MOE_DEVICE Fixup(float* partials, int max_tokens, int range)
      : stride_(max_tokens * kPassQuads),
        vectors_(reinterpret_cast<uint4*>(partials) + range * stride_) {}

  // By one warp.
  MOE_DEVICE void write_sentinels(int tokens) const {
#pragma unroll 4
    for (int first = 0; first < tokens * kPassQuads; first += kWarpSize)
      __stcg(vectors_ + first + lane_id(), ptx::sentinels());
  }

  template <typename W>
  MOE_DEVICE void send(int tokens, Accumulators<W>& sums) const {
    for_each_token<W>(tokens, [&](int n8, int i) {
      // A NaN with all bits set would look like a sentinel.
      const auto word = [&](int row) {
        return min(bit_cast<uint32_t>(sums.at(n8, i, row)), ptx::kSentinel - 1);
      };
      ptx::store_relaxed(at(token_in_n8()) + (n8 * kN8 + i) * kPassQuads,
                         uint4{word(0), word(1), word(2), word(3)});
    });
  }

  // Adds the sums of the next ranges, in a fixed order.
  template <typename W>
  MOE_DEVICE void receive(int peers, int tokens, Accumulators<W>& sums) const {
    // Two tokens leave three lanes of each quad idle, so those read from peers of their own.
    if (W::kN8s == 1 && tokens <= 2 && peers > kPeers<W::kN8s>) {
      const int lane = threadIdx.x % 4;
      if (lane > 0) sums = {};
      add(lane, 4, peers, tokens, sums);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& sum = sums.at(0, i / 4, i % 4);
        sum += __shfl_xor_sync(kAllLanes, sum, 1), sum += __shfl_xor_sync(kAllLanes, sum, 2);
      }
    } else {
      add(0, 1, peers, tokens, sums);
    }
  }

 private:
  static constexpr int kPassQuads = kConsumers * kQuads;

  // As many peers and n8s at a time as there are registers for.
  template <int kN8s>
  static constexpr int kPeers = kN8s == 1   ? 6
                                : kN8s == 2 ? 3
                                            : 1;
  template <int kN8s>
  static constexpr int kN8sAtOnce = kN8s <= 4   ? kN8s
                                    : kN8s <= 6 ? 3
                                                : 2;

  MOE_DEVICE uint4* at(int token) const { return vectors_ + token * kPassQuads + threadIdx.x / 4; }

  // This thread is `lane` of the `lanes` that share its tokens.
  template <typename W>
  MOE_DEVICE void add(int lane, int lanes, int peers, int tokens, Accumulators<W>& sums) const {
    constexpr int kTurns = 2 * kN8sAtOnce<W::kN8s>, kVectors = kPeers<W::kN8s> * kTurns;
    const int first_token = token_in_n8() - 2 * lane;
#pragma unroll 1
    for (int first = 1; first <= peers; first += lanes * kPeers<W::kN8s>) {
#pragma unroll
      for (int first_turn = 0; first_turn < 2 * W::kN8s; first_turn += kTurns) {
        uint4 parts[kVectors] = {};
        do {
#pragma unroll
          for (int i = 0; i < kVectors; ++i) {
            const int peer = first + lane * kPeers<W::kN8s> + i / kTurns,
                      turn = first_turn + i % kTurns;
            const int token = turn / 2 * kN8 + turn % 2;
            const bool real = turn / 2 < W::kFullN8s || first_token + token < tokens;
            if (turn < 2 * W::kN8s)
              parts[i] = ptx::load_relaxed_if(
                  peer <= peers && real, at(first_token) + peer * stride_ + token * kPassQuads);
          }
        } while (ptx::any_sentinel(parts));
#pragma unroll
        for (int i = 0; i < kVectors; ++i) {
          const int turn = first_turn + i % kTurns;
          const uint32_t rows[4] = {parts[i].x, parts[i].y, parts[i].z, parts[i].w};
#pragma unroll
          for (int row = 0; row < 4; ++row)
            if (turn < 2 * W::kN8s) sums.at(turn / 2, turn % 2, row) += bit_cast<float>(rows[row]);
        }
      }
    }
  }

  int stride_;  // to the next range's
  uint4* vectors_;
};

}  // namespace moe::cuda
