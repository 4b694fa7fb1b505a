// What the Mega MoE kernel is given, beside the decode kernel's parameters. Plain C++.
#pragma once

#include "cuda/comm/round.h"
#include "cuda/scheduler/stream_k.h"

namespace moe::cuda {

struct MegaParams {
  Round round;
  int senders;  // how many blocks send rows: the first to start, which have the last ranges
  StreamKPartition shared_partition;  // of the shared experts' first GEMM, over the other blocks
  FastDivisor by_capacity, by_top_k;

  static MegaParams of(const Round& round, bool has_shared, const StageCosts& costs, int blocks) {
    constexpr int kLeastTasks = 4;  // of a sender
    // A quarter of the multiprocessors can keep NVLink busy.
    const int senders = min(ceil_div(round.tokens * round.peers.ranks, kLeastTasks),
                            has_shared ? ceil_div(blocks, 4) : blocks);
    return {round, senders, StreamKPartition(costs, max(blocks - senders, 1), 1),
            FastDivisor(round.capacity), FastDivisor(round.choices.top_k)};
  }
};

}  // namespace moe::cuda
