// How a kernel runs a problem. heuristics.h makes these, from shapes and the GPU alone.
#pragma once

#include <ostream>

#include "cuda/moe/routing.h"
#include "cuda/scheduler/cost_model.h"
#include "cuda/scheduler/stream_k.h"
#include "ops/groups.h"

namespace moe::cuda {

// Of the decode or the prefill kernel.
struct Config {
  Groups groups;  // that are scheduled: the problem's, or the routes of a single token
  RoutingConfig routing;
  int stages, shared_bytes;
  int stage_clocks;  // in which memory delivers the weights of one stage; 0 not to throttle
  StageCosts costs;
  WeightTiling tilings[kMaxGemms];
  StreamKPartition partitions[kMaxGemms];  // decode

  // Only the GPU knows how full masked groups are. So both kernels are launched, and the decode
  // kernel asks `model` which of them does the work.
  bool device_chooses;
  CostModel model;
};

// Of the split-K kernel. Its grid is [token tiles][passes][splits], and the splits are a cluster.
struct SplitKConfig {
  int consumers;
  int resident;  // blocks that share a multiprocessor
  int tile_tokens, token_tiles, passes, splits;
  int stages, shared_bytes;

  int64_t blocks() const { return int64_t{token_tiles} * passes * splits; }
};

// Of the multicast kernel. Its grid is [token tiles][n-tiles], and neighbours are a cluster.
struct MulticastConfig {
  int tile_tokens, tile_n;
  int token_tiles, n_tiles;  // the last n-tile may only fill its cluster
  int stages, shared_bytes;

  int64_t blocks() const { return int64_t{token_tiles} * n_tiles; }
};

inline std::ostream& operator<<(std::ostream& out, const Config& c) {
  return out << "groups=" << c.groups.size << " tile_tokens=" << c.costs.tile_tokens
             << " passes=" << c.tilings[0].passes << '+' << c.tilings[1].passes
             << " stages=" << c.stages << " shared_bytes=" << c.shared_bytes
             << " single_token=" << c.routing.single_token
             << " bitmap_words=" << c.routing.bitmap_words
             << " finalize_warps=" << c.routing.finalize_warps
             << " device_chooses=" << c.device_chooses;
}

inline std::ostream& operator<<(std::ostream& out, const SplitKConfig& c) {
  return out << "consumers=" << c.consumers << " tile_tokens=" << c.tile_tokens
             << " token_tiles=" << c.token_tiles << " passes=" << c.passes << " splits=" << c.splits
             << " stages=" << c.stages << " shared_bytes=" << c.shared_bytes;
}

inline std::ostream& operator<<(std::ostream& out, const MulticastConfig& c) {
  return out << "tile_tokens=" << c.tile_tokens << " tile_n=" << c.tile_n
             << " token_tiles=" << c.token_tiles << " n_tiles=" << c.n_tiles
             << " stages=" << c.stages << " shared_bytes=" << c.shared_bytes;
}

}  // namespace moe::cuda
