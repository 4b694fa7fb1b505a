// What to compute: one GEMM, or an MLP's two, on groups of rows or on routed tokens.
#pragma once

#include "cuda/gemm/gemm.h"
#include "cuda/gemm/work_tile.h"
#include "cuda/moe/routing.h"
#include "ops/groups.h"

namespace moe::cuda {

struct Problem {
  Routing routing;
  Groups groups;  // with a routing, one for each expert, and the routes give the counts
  DType dtype;    // of the activations
  int num_gemms;
  Gemm gemms[kMaxGemms];  // their weights have one format

  bool is_plain() const { return gemms[0].plain && gemms[num_gemms - 1].plain; }

  // The most rows that the GEMMs can have.
  int64_t max_slots() const {
    return routing.tokens ? int64_t{routing.tokens} * routing.routes.fan_out()
                          : groups.total_rows();
  }
};

}  // namespace moe::cuda
