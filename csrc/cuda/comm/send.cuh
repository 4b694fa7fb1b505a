// Dispatch: the stores that take this rank's routes and rows into the inboxes. They signal nothing.
#pragma once

#include "cuda/comm/round.h"
#include "cuda/gemm/fp8_rows.cuh"

namespace moe::cuda {

// By `threads` threads, of which this is `thread`. kWhole adds what fused_moe needs to run an inbox
// as it lies: the weights, and ids of -1 up to the capacity.
template <bool kWhole>
MOE_DEVICE void send_routes(const Round& round, int thread, int threads) {
  const Choices& choices = round.choices;
  const int sent = round.tokens * choices.top_k,
            routes = kWhole ? round.capacity * choices.top_k : sent;
#pragma unroll 1
  for (int first = uniform(thread); first < routes; first += threads) {
    const int route = first + lane_id(), at = round.first_row() * choices.top_k + route;
    const int expert = route < sent ? choices.expert(0, route) : -1;
    const float weight = kWhole && expert >= 0 ? choices.weight(0, route) : 0;
    const int owner = expert < 0 ? -1 : choices.bin_of(expert),
              there = expert - choices.run(owner).begin;
#pragma unroll 1
    for (int rank = 0; rank < round.peers.ranks; ++rank) {
      if (route < routes) round.ids(rank)[at] = rank == owner ? there : -1;
      if (kWhole && route < routes) round.weights(rank)[at] = weight;
      __syncwarp();
    }
  }
}

// The rest is by one warp.

// A bit for each rank that holds any of the token's experts.
MOE_DEVICE uint32_t ranks_of(const Round& round, int token) {
  const Choices& choices = round.choices;
  const int expert = choices.expert(token, min(lane_id(), choices.top_k - 1));
  return __reduce_or_sync(kAllLanes, expert < 0 ? 0 : 1 << choices.bin_of(expert));
}

template <typename Body>
MOE_DEVICE void for_each_rank(uint32_t ranks, Body body) {
#pragma unroll 1
  for (; ranks; ranks &= ranks - 1) body(__ffs(ranks) - 1), __syncwarp();
}

// Sends the row whose vector i is vector(i). Each store of the warp is 512 contiguous bytes.
template <int kInFlight, typename Vector>
MOE_DEVICE void send_vectors(const Round& round, int token, uint32_t ranks, Vector vector) {
  const int vectors = round.pitch / sizeof(uint4);
#pragma unroll 1
  for (int first = 0; first < vectors; first += kInFlight * kWarpSize) {
    uint4 loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      loaded[i] = vector(min(first + i * kWarpSize + lane_id(), vectors - 1));
    for_each_rank(ranks, [&](int rank) {
      uint4* const to = reinterpret_cast<uint4*>(
          ptx::row_at(round.rows(rank), round.first_row() + token, round.pitch));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        if (const int at = first + i * kWarpSize + lane_id(); at < vectors) to[at] = loaded[i];
    });
  }
}

// `ranks` has a bit for each receiver. kFp8 is Round::fp8.
template <typename T, bool kFp8>
MOE_DEVICE void send_row(const Round& round, int token, uint32_t ranks) {
  const uint4* const from = reinterpret_cast<const uint4*>(static_cast<const T*>(round.x) +
                                                           int64_t{token} * round.hidden);
  if constexpr (kFp8) {
    const auto piece = [&](int index) {
      Fp8Piece<T> piece;
      piece.load(index, round.hidden, [&](int chunk) { return from[chunk]; });
      return piece;
    };
    uint32_t largest = 0;
#pragma unroll 4
    for (int first = 0; first * Fp8Piece<T>::kBytes < round.pitch; first += kWarpSize)
      largest = max(largest, piece(first + lane_id()).largest());
    const Fp8Rounding rounding = Fp8Rounding::of_token(__reduce_max_sync(kAllLanes, largest));
    for_each_rank(
        ranks, [&](int rank) { round.scales(rank)[round.first_row() + token] = rounding.scale(); });
    send_vectors<2>(round, token, ranks,
                    [&](int i) { return piece(i / 2).rounded(i % 2, rounding); });
  } else {
    send_vectors<8>(round, token, ranks, [&](int i) { return __ldcg(from + i); });
  }
}

}  // namespace moe::cuda
