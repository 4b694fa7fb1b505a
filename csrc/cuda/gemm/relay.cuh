// How the helpers of a pass hand their float32 sums to the block that owns it.
//
// The sums are their own signal. A helper blanks its relay before the grid's first barrier, and the
// owner reads until no word is blank: one trip through L2, where a fence and a flag would take
// three.
#pragma once

#include "cuda/gemm/accumulators.cuh"
#include "cuda/gemm/problem.h"

namespace moe::cuda::gemm {

// A relay is [token][quad of the pass], and a quad's four rows are one vector.
template <typename Blocking>
class Relay {
 public:
  MOE_DEVICE Relay(const Params& p, const Gemm& gemm)
      : stride_(p.relay_tokens * kQuads),
        vectors_(reinterpret_cast<uint4*>(gemm.relays) + blockIdx.x * stride_) {}

  // By one warp.
  MOE_DEVICE void blank(int tokens) const {
#pragma unroll 4
    for (int first = 0; first < tokens * kQuads; first += kWarpSize)
      __stcg(vectors_ + first + lane_id(), {kBlank, kBlank, kBlank, kBlank});
  }

  template <int kOctets>
  MOE_DEVICE void send(int tokens, Accumulators<kOctets>& sums) const {
    for_each_token<kOctets>(tokens, [&](int octet, int i) {
      const auto word = [&](int row) {
        return lesser(bit_cast<uint32_t>(sums.at(octet, i, row)), kBlank - 1);
      };
      ptx::store_relaxed(at(token_in_octet()) + (octet * kOctet + i) * kQuads,
                         uint4{word(0), word(1), word(2), word(3)});
    });
  }

  // Adds the sums of the next blocks, in a fixed order.
  template <int kOctets>
  MOE_DEVICE void receive(int helpers, int tokens, Accumulators<kOctets>& sums) const {
    // Two tokens leave three lanes of each quad idle, so those read from helpers of their own.
    if (kOctets == 1 && tokens <= 2 && helpers > kHelpers<kOctets>) {
      const int lane = threadIdx.x % 4;
      if (lane > 0) sums = {};
      add(lane, 4, helpers, tokens, sums);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        float& sum = sums.at(0, i / 4, i % 4);
        sum += __shfl_xor_sync(kAllLanes, sum, 1), sum += __shfl_xor_sync(kAllLanes, sum, 2);
      }
    } else {
      add(0, 1, helpers, tokens, sums);
    }
  }

 private:
  static constexpr int kQuads = Blocking::kConsumers * packed::kQuads;

  // As many helpers and octets at a time as there are registers for.
  template <int kOctets>
  static constexpr int kHelpers = kOctets == 1   ? 6
                                  : kOctets == 2 ? 3
                                                 : 1;
  template <int kOctets>
  static constexpr int kOctetsAtOnce = kOctets <= 4   ? kOctets
                                       : kOctets <= 6 ? 3
                                                      : 2;

  MOE_DEVICE uint4* at(int token) const { return vectors_ + token * kQuads + threadIdx.x / 4; }

  // This thread is `lane` of the `lanes` that share its tokens.
  template <int kOctets>
  MOE_DEVICE void add(int lane, int lanes, int helpers, int tokens,
                      Accumulators<kOctets>& sums) const {
    constexpr int kTurns = 2 * kOctetsAtOnce<kOctets>, kVectors = kHelpers<kOctets> * kTurns;
    const int first_token = token_in_octet() - 2 * lane;
#pragma unroll 1
    for (int first = 1; first <= helpers; first += lanes * kHelpers<kOctets>) {
#pragma unroll
      for (int first_turn = 0; first_turn < 2 * kOctets; first_turn += kTurns) {
        uint4 parts[kVectors] = {};
        do {
#pragma unroll
          for (int i = 0; i < kVectors; ++i) {
            const int helper = first + lane * kHelpers<kOctets> + i / kTurns,
                      turn = first_turn + i % kTurns;
            const int token = turn / 2 * kOctet + turn % 2;
            const bool real = turn / 2 + 1 < kOctets || first_token + token < tokens;
            if (turn < 2 * kOctets)
              parts[i] = ptx::load_relaxed_if(helper <= helpers && real,
                                              at(first_token) + helper * stride_ + token * kQuads);
          }
        } while (any_blank_in_warp(parts));
#pragma unroll
        for (int i = 0; i < kVectors; ++i) {
          const int turn = first_turn + i % kTurns;
          const uint32_t rows[4] = {parts[i].x, parts[i].y, parts[i].z, parts[i].w};
#pragma unroll
          for (int row = 0; row < 4; ++row)
            if (turn < 2 * kOctets) sums.at(turn / 2, turn % 2, row) += bit_cast<float>(rows[row]);
        }
      }
    }
  }

  int stride_;  // to the next block's
  uint4* vectors_;
};

}  // namespace moe::cuda::gemm
