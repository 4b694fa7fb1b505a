// What to compute: one GEMM, or an MLP's two, on groups of rows or on routed tokens.
#pragma once

#include "cuda/gemm/gemm.h"
#include "cuda/gemm/work_tile.h"
#include "cuda/moe/routing.h"
#include "cuda/scheduler/cost_model.h"
#include "ops/groups.h"

namespace moe::cuda {

// What a launch may assume of its neighbours in the stream. Only the split-K kernel uses both.
struct Overlap {
  bool next_is_ours;  // so it waits for this launch, and may start early
  bool independent;   // the previous kernel is ours, has waited, and writes nothing that this reads
};

struct Problem {
  Routing routing;
  Groups groups;  // with a routing, one for each expert, and the routes give the counts
  DType dtype;    // of the activations
  int num_gemms;
  Gemm gemms[kMaxGemms];  // their weights have one format
  bool batch_invariant;   // the order of a sum must not depend on the other rows
  Overlap overlap;
  int other_ranks;  // which are known to hold their share of the routes' experts

  bool is_plain() const { return gemms[0].plain && gemms[num_gemms - 1].plain; }

  // What the host must expect: all ids local that may be, and all groups full. Shared experts are
  // left out.
  Load expected_load() const {
    const int rows = routing.tokens
                         ? ceil_div(routing.tokens * routing.routes.top_k, 1 + other_ranks)
                         : groups.total_rows();
    return {rows, min(rows, routing.tokens ? routing.routes.routed : groups.size)};
  }

  // The most rows that the GEMMs can have.
  int64_t max_slots() const {
    return routing.tokens ? int64_t{routing.tokens} * routing.routes.fan_out()
                          : groups.total_rows();
  }
};

}  // namespace moe::cuda
