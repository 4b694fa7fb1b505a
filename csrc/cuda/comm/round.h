// One round of an MoE over peer memory: this rank's tokens, and their places. Plain C++.
//
// An inbox has a row for each token that any rank may bring: row = sender * capacity + token. It is
//
//   [ ids: int32 [rows, top_k] | weights: float32, the same | FP8 scales [rows] | rows ]
//
// The ids count from the receiver's first expert, and are -1 for the experts of others. A row that
// has no route there is not sent.
#pragma once

#include "cuda/comm/peers.h"
#include "ops/dispatch.h"

namespace moe::cuda {

struct Round {
  Peers peers;
  uint32_t signature;
  int capacity, tokens;
  Choices choices;  // its bins are the ranks
  const void* x;
  int hidden;
  bool fp8;        // rows travel as fp8_rows.cuh lays them out
  uint32_t pitch;  // of a row that travels

  // The largest capacity whose inbox fits, and whose results do if each row has one of 16 bits.
  static int64_t most_tokens(const Peers& peers, int hidden, int top_k) {
    const size_t row_bytes = round_up<size_t>(2 * hidden, 128) + (2 * top_k + 1) * sizeof(float);
    return min<size_t>((peers.region_bytes - kRowAlignment) / row_bytes, kMaxInboxRows) /
           peers.ranks;
  }

  MOE_INLINE int inbox_rows() const { return peers.ranks * capacity; }
  MOE_INLINE int first_row() const { return peers.rank * capacity; }  // of this rank, in any inbox

  // In the inbox of `rank`.
  MOE_INLINE int32_t* ids(int rank) const { return reinterpret_cast<int32_t*>(peers.inbox(rank)); }
  MOE_INLINE float* weights(int rank) const {
    return reinterpret_cast<float*>(ids(rank)) + inbox_routes();
  }
  MOE_INLINE float* scales(int rank) const { return weights(rank) + inbox_routes(); }
  MOE_INLINE char* rows(int rank) const {
    const uint32_t before = (2 * inbox_routes() + inbox_rows()) * sizeof(float);
    return peers.inbox(rank) + round_up(before, kRowAlignment);
  }

 private:
  static constexpr uint32_t kRowAlignment = 256;

  MOE_INLINE int inbox_routes() const { return inbox_rows() * choices.top_k; }
};

}  // namespace moe::cuda
