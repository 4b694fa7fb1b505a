// What makes the decode kernel a Mega MoE: the four steps of peers.h, from inside its blocks.
//
//   1. The first block to start sends the routes, and announces them. The first few send the rows,
//      and signal each one.
//   2. Every block makes its histogram from all ranks' routes. A token tile then waits for its own
//      rows alone. The second GEMM's epilogue stores each product in the results of the token's own
//      rank, as [token][route].
//   3. The block that ends the GEMMs signals the finish.
//   4. The usual finalize sums this rank's results.
//
// Other ranks wait for steps 1 and 3, so only running blocks take a part in those. One that is too
// late for the roll call does step 4 alone, since its inbox may be the next round's by then.
//
// The chains of synchronization that meeting.cuh asks for, from each store to its load:
//
//   routes    the consumers' barrier, announce | warp 0's acquire, the consumers' barrier; and for
//             product_of, `histogram_ready`
//   a row     __syncwarp, signal_row | a lane's acquire, __syncwarp, then that warp's cp.async
//   products  the block's barrier, its release on the roll call, the last block's acquire there,
//             finish | warp 0's acquire, the block's barrier
//
// The last one also puts all loads from the inbox before the next round's stores to it.
#pragma once

#include "cuda/comm/meeting.cuh"
#include "cuda/comm/mega.h"
#include "cuda/comm/send.cuh"
#include "cuda/moe/bitmap.cuh"
#include "cuda/scheduler/roll_call.cuh"

namespace moe::cuda {

template <typename Traits>
class Exchange {
 public:
  struct SharedStorage {
    ptx::MBarrier enrolled;  // the roll call has answered
    RollCall* roll_call;
    int arrival;  // how many blocks started before this one, or -1 if it is too late
    int batches[2];
    int tokens[kWarpSize];  // of each rank
    uint64_t round;
  };

  MOE_DEVICE Exchange(const Routes& routes, SharedStorage& shared, const MegaParams& p)
      : p_(p), round_(p.round), routes_(routes), shared_(shared) {}

  // The shared experts' first GEMM goes ahead, as it needs no other rank's rows.
  MOE_DEVICE int phases() const { return kMaxGemms + (routes_.shared > 0); }
  MOE_DEVICE Phase phase(int index, const StreamKPartition* partitions) const {
    const int gemm = index - (routes_.shared > 0);
    if (gemm < 0)
      return {0, routes_.routed, routes_.experts(), p_.shared_partition, int(gridDim.x)};
    return {gemm, 0, gemm ? routes_.experts() : routes_.routed, partitions[gemm]};
  }

  // By the warp that has answered the roll call.
  MOE_DEVICE void enrol(RollCall& roll_call, int range) const {
    const int arrival = range < 0 ? -1 : int(gridDim.x) - 1 - range;
    if (lane_id() == 0)
      shared_.roll_call = &roll_call, shared_.arrival = arrival, shared_.enrolled.arrive();
  }

  // Step 1, and then the bitmap and the counts of the histogram. By the consumers.
  template <int kThreads>
  MOE_DEVICE void dispatch(ThreadGroup<kThreads> threads, const RoutingBitmap& bitmap,
                           int* counts) const {
    const uint64_t number = Meeting::next_round(round_.peers);
    const Meeting meeting(round_.peers, number);
    const int warp = uniform(threadIdx.x / kWarpSize);
    bitmap.clear(threads, counts);
    shared_.enrolled.wait(0);
    const int arrival = uniform(shared_.arrival);
    if (arrival == 0) {
      send_routes<false>(round_, threadIdx.x, kThreads);
      threads.sync();
      if (warp == kThreads / kWarpSize - 1) meeting.announce(round_.signature, round_.tokens);
    }
    if (arrival >= 0 && arrival < p_.senders) send_rows(threads, meeting, warp);

    if (warp == 0) {
      int tokens = 0;
      if (arrival >= 0) meeting.require(meeting.await_announcements(round_.signature, tokens));
      shared_.tokens[lane_id()] = tokens, shared_.round = number;
    }
    threads.sync();
    if (warp == 0) meeting.count_round();
    mark_routes<kThreads>(bitmap, counts, warp);
    threads.sync();
  }

  // By each warp that loads a tile of the first GEMM.
  MOE_DEVICE void await_rows(const int* rows, int tokens) const {
    const Meeting meeting = this->meeting();
#pragma unroll 1
    for (int first = 0; first < tokens; first += kWarpSize) {
      const int row = rows[min(first + lane_id(), tokens - 1)];
      meeting.require(meeting.await_rows(row, p_.by_capacity.divide(row)));
    }
  }

  // Where an expert's product for a row of the inbox goes. A token that names the expert twice has
  // one product, in the place of the first of those routes.
  MOE_DEVICE char* product_of(int expert, int row, uint32_t pitch) const {
    const int sender = p_.by_capacity.divide(row), token = row - sender * round_.capacity;
    const int32_t* const ids = round_.ids(round_.peers.rank) + row * routes_.top_k;
    int choice = routes_.top_k + expert - routes_.routed;  // as for a shared expert
#pragma unroll 4
    for (int j = routes_.top_k - 1; j >= 0; --j) choice = ids[j] == expert ? j : choice;
    return ptx::row_at(round_.peers.results(sender), token * routes_.fan_out() + choice, pitch);
  }

  // The same place, as the token's own rank sees it, or -1. Lanes must hold consecutive choices.
  MOE_DEVICE int slot_of(int token, int choice) const {
    const int expert = round_.choices.expert(token, min(choice, routes_.top_k - 1));
    const int first = __ffs(__match_any_sync(kAllLanes, expert)) - 1;
    const int before = token * routes_.fan_out();
    return choice >= routes_.top_k ? before + choice : expert < 0 ? -1 : before + first;
  }

  // Steps 3 and 4's wait. By one warp, between two barriers of the block.
  MOE_DEVICE void combine(int pieces) const {
    const Meeting meeting = this->meeting();
    meeting.finish(shared_.roll_call->is_last_to_finish(pieces));
    meeting.require(meeting.await_finish());
  }

 private:
  MOE_DEVICE Meeting meeting() const { return {round_.peers, shared_.round}; }

  // A task is one token for one rank, and blocks claim them in interleaved batches. This rank's own
  // come first, for its shared experts. Then each rank starts at a different receiver.
  template <int kThreads>
  MOE_DEVICE void send_rows(ThreadGroup<kThreads> threads, const Meeting& meeting, int warp) const {
    const Peers& peers = round_.peers;
    const uint32_t tokens = round_.tokens, stride = p_.senders * (kThreads / kWarpSize);
#pragma unroll 1
    for (int turn = 0;; turn ^= 1) {
      if (warp == 0) shared_.batches[turn] = shared_.roll_call->claim_task();
      threads.sync();
      const int batch = uniform(shared_.batches[turn]);
      if (batch >= p_.senders) return;
#pragma unroll 1
      for (uint32_t task = batch + warp * p_.senders; task < tokens * peers.ranks; task += stride) {
        const uint32_t away = task / tokens, token = task % tokens,
                       rank = (peers.rank + away) % peers.ranks;
        if (!(ranks_of(round_, token) >> rank & 1) && (away || !routes_.shared)) continue;
        send_row<typename Traits::Out, Traits::kFp8>(round_, token, 1 << rank);
        meeting.signal_row(lane_id() == 0, rank, round_.first_row() + token);
      }
    }
  }

  // The warps share out the senders.
  template <int kThreads>
  MOE_DEVICE void mark_routes(const RoutingBitmap& bitmap, int* counts, uint32_t warp) const {
    constexpr int kInFlight = 4, kWarps = kThreads / kWarpSize;
    static_assert(kWarps >= kMaxPeers);
    const uint32_t ranks = round_.peers.ranks, sender = warp % ranks,
                   stride = (kWarps - sender + ranks - 1) / ranks * kWarpSize;
    const int routes = uniform(shared_.tokens[sender]) * routes_.top_k,
              first_row = sender * round_.capacity;
    const int32_t* const ids = round_.ids(round_.peers.rank) + first_row * routes_.top_k;
#pragma unroll 1
    for (int first = warp / ranks * kWarpSize; first < routes; first += kInFlight * stride) {
      int experts[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        experts[i] = __ldcg(ids + min<int>(first + i * stride + lane_id(), routes - 1));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int route = first + i * stride + lane_id();
        bitmap.set(route < routes && experts[i] >= 0, experts[i],
                   first_row + p_.by_top_k.divide(route), counts);
      }
    }
    const int own = uniform(shared_.tokens[round_.peers.rank]);
#pragma unroll 1
    for (int expert = routes_.routed; expert < routes_.experts(); ++expert)
#pragma unroll 1
      for (int first = warp * kWarpSize; first < own; first += kThreads)
        bitmap.set(first + lane_id() < own, expert, round_.first_row() + first + lane_id(), counts);
  }

  const MegaParams& p_;
  const Round& round_;
  const Routes& routes_;  // for their sizes: `routed` counts this rank's experts
  SharedStorage& shared_;
};

}  // namespace moe::cuda
