// How a kernel runs a problem. heuristics.h makes these, from shapes and the GPU alone.
#pragma once

#include <ostream>

#include "cuda/kernels/gemv/quad_split.h"
#include "cuda/moe/routing.h"
#include "cuda/scheduler/cost_model.h"
#include "cuda/scheduler/stream_k.h"

namespace moe::cuda {

// Of the decode or the prefill kernel.
struct Config {
  RoutingConfig routing;
  int stages, shared_bytes;
  int stage_clocks;  // in which memory delivers the weights of one stage; 0 not to throttle
  StageCosts costs;
  WeightTiling tilings[kMaxGemms];
  StreamKPartition partitions[kMaxGemms];  // decode

  // Only the GPU knows how full masked groups are, and how many ids lead to experts elsewhere. So
  // both kernels are launched, and the decode kernel asks `model` which of them does the work.
  bool device_chooses;
  CostModel model;
};

// Of the GEMV kernel. Only the GPU knows how many routes lead here, so it splits the first GEMM.
struct GemvConfig {
  int input_rows;
  int shared_k_tiles;  // of a token's activations in float shared experts
  int shared_columns;  // of those, in each share
  int route_quads;     // of one route in the first GEMM, up to whole k-tiles of the second
  int quad_step;
  QuadSplit down;
  FastDivisor by_route_quads, by_k_tiles;  // of the first GEMM
  int shared_bytes;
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
  return out << "tile_tokens=" << c.costs.tile_tokens << " passes=" << c.tilings[0].passes << '+'
             << c.tilings[1].passes << " stages=" << c.stages << " shared_bytes=" << c.shared_bytes
             << " bitmap_words=" << c.routing.bitmap_words
             << " finalize_warps=" << c.routing.finalize_warps
             << " device_chooses=" << c.device_chooses;
}

inline std::ostream& operator<<(std::ostream& out, const GemvConfig& c) {
  return out << "input_rows=" << c.input_rows << " shared_k_tiles=" << c.shared_k_tiles
             << " down_rounds=" << c.down.rounds << " down_quads=" << c.down.quads
             << " shared_bytes=" << c.shared_bytes;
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
