// The steps of peers.h as kernels of their own, around any launches that run an inbox.
//
// A rank leaves the weighted sum over its experts in its own results, one row for each of the
// inbox. The token's own rank then reads them from there. So a token crosses once each way for each
// rank that it visits. Only meet_kernel waits, with one warp, and the rest of the GPU stays free.
//
// The stream's order puts the other kernels' stores before its releases, and their loads after its
// acquires.
#pragma once

#include "cuda/comm/meeting.cuh"
#include "cuda/comm/send.cuh"
#include "cuda/ptx/mma.cuh"

namespace moe::cuda {

constexpr int kChainWarps = 8, kChainThreads = kChainWarps * kWarpSize;

MOE_DEVICE int warp_of_grid() {
  return blockIdx.x * kChainWarps + uniform(threadIdx.x / kWarpSize);
}

// A warp for each token.
template <typename T, bool kFp8>
__global__ void __launch_bounds__(kChainThreads) send_kernel(const __grid_constant__ Round round) {
  send_routes<true>(round, blockIdx.x * kChainThreads + threadIdx.x, gridDim.x * kChainThreads);
  if constexpr (!kFp8 || ptx::kHasWgmma)
    if (const int token = warp_of_grid(); token < round.tokens)
      send_row<T, kFp8>(round, token, ranks_of(round, token));
}

enum Step { kAnnounce = 1, kAwaitAnnouncements = 2, kFinish = 4 };

__global__ void __launch_bounds__(kWarpSize)
    meet_kernel(const __grid_constant__ Round round, int steps) {
  const Meeting meeting(round.peers, Meeting::next_round(round.peers));
  int tokens;
  if (steps & kAnnounce) meeting.announce(round.signature, round.tokens);
  if (steps & kAwaitAnnouncements)
    meeting.require(meeting.await_announcements(round.signature, tokens));
  if (steps & kFinish)
    meeting.finish(), meeting.count_round(), meeting.require(meeting.await_finish());
}

constexpr int kCombineColumns = 4 * kWarpSize * 8;  // of one warp

// Adds the ranks' sums in their order, in float32. With `adds`, it adds them to what `out` holds.
template <typename T>
__global__ void __launch_bounds__(kChainThreads)
    combine_kernel(const __grid_constant__ Round round, void* out, bool adds) {
  const int token = warp_of_grid();
  if (token >= round.tokens) return;
  const uint32_t ranks = ranks_of(round, token), pitch = round.hidden * sizeof(T);
  const int end = min<int>(round.hidden, (blockIdx.y + 1) * kCombineColumns) / 8;
  uint4* const to = reinterpret_cast<uint4*>(ptx::row_at(static_cast<char*>(out), token, pitch));
#pragma unroll 1
  for (int at = blockIdx.y * kCombineColumns / 8 + lane_id(); at < end; at += kWarpSize) {
    uint4 parts[1 + kMaxPeers] = {adds ? to[at] : uint4{}};
#pragma unroll
    for (int rank = 0; rank < kMaxPeers; ++rank)
      if (ranks >> rank & 1)
        parts[1 + rank] = __ldcs(reinterpret_cast<const uint4*>(ptx::row_at(
                                     round.peers.results(rank), round.first_row() + token, pitch)) +
                                 at);
    const auto sum = [&](uint32_t uint4::* word) {
      float2 pair{};
#pragma unroll
      for (const uint4& part : parts) {
        const float2 values = ptx::widen_pair<T>(part.*word);
        pair.x += values.x, pair.y += values.y;
      }
      return ptx::round_pair<T>(pair.x, pair.y);
    };
    to[at] = {sum(&uint4::x), sum(&uint4::y), sum(&uint4::z), sum(&uint4::w)};
  }
}

}  // namespace moe::cuda
