// A chunk of an MoE's tokens, on their way into slots and back. Plain C++, for host and device.
#pragma once

#include "common/fast_divisor.h"
#include "ops/routes.h"

namespace moe::cuda {

constexpr int kStripColumns = 256;  // that a warp of the finalize takes at a time

struct Routing {
  Routes routes;
  int64_t first_token;
  int tokens;                 // 0 if there is no routing: the groups' rows are then the slots
  bool row_for_each_route;    // of the first GEMM's input, rather than for each token
  void* out;                  // [all tokens, hidden]
  const void* shared_output;  // the same, or null: see MoeParams

  MOE_INLINE int row(int token, int choice) const {
    return row_for_each_route ? token * routes.fan_out() + choice : token;
  }
};

struct RoutingConfig {
  int finalize_warps;  // that share one token

  // The rest is for the decode kernel.
  bool polls_products;  // the finalize waits for its own products, rather than for the whole grid
  int bitmap_words;     // for each expert
  FastDivisor by_fan_out;
};

}  // namespace moe::cuda
