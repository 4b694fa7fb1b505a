// What the GEMM kernels are given.
#pragma once

#include "cuda/gemm/contest.h"
#include "cuda/gemm/shares.h"
#include "params.h"

namespace moe::cuda::gemm {

constexpr int kMaxGroups = kMaxExperts + kMaxSharedExperts;
constexpr int kStripColumns = 256;  // that a warp of the sum takes at a time

// out[slot] = epilogue(weights[expert of the slot] * in[row of the slot])
//
// Rows are row-major, except between the two GEMMs of a chain. There each tile is *staged*: it lies
// as [unit][token][64], swizzled, just as a stage wants it. Copying that costs the tensor cores
// nothing, where gathering rows costs them a twelfth of their time.
struct Gemm {
  const packed::Unit* weights;
  Extent extent;
  GlobalScale scales[2];  // of even and odd rows
  const void* in;
  void* out;
  int k, n;
  uint32_t out_pitch;  // bytes for each slot
  bool activated;      // the first of a chain, so its output is staged
  bool gated;          // rows alternate between gate and up, so half as many columns come out
  bool plain;          // nothing below applies but the input scales, and SiLU if gated

  // Each of these arrays may be null.
  const float* input_scales;   // [experts]
  const float* slot_scales;    // [slots]
  const float* output_scales;  // [experts]: round the output to NVFP4 under these
  const void* biases[2];       // [experts, n], of even and odd rows
  DType bias_dtype;
  Activation activation;

  float* relays;  // narrow kernel: [blocks, relay_tokens, rows of a pass]
};

// A chunk of an MoE's tokens, on their way into slots and back.
struct Routing {
  Routes routes;
  int64_t first_token;
  int tokens;               // 0 if there is no routing: the groups' rows are then the slots
  bool row_for_each_route;  // of the input, rather than for each token
  void* out;                // [all tokens, n of the last GEMM]
  int sum_parts;            // warps that share a token's sum

  // Narrow kernel: there is one token, and each of its routes is a group. So there is nothing to
  // sort, and blocks find their shares while the ids are still on their way.
  bool lone;
  Divisor by_fan_out;   // narrow kernel
  int mark_words;       // for each expert
  bool blank_products;  // so that the sum waits for them rather than for the whole grid

  int* row_of_slot;    // wide kernel
  int* slot_of_route;  // -1 if the expert is not here

  MOE_INLINE int row(int token, int choice) const {
    return row_for_each_route ? token * routes.fan_out() + choice : token;
  }
};

// What a planner leaves for the wide kernel.
struct Plan {
  int tiles, next_ticket;
};

struct Params {
  Routing routing;
  Groups groups;  // with a routing, one for each expert, and the routes give the counts
  int chain;      // how many GEMMs
  int stages;
  int stage_clocks;    // in which memory delivers the weights of one
  int* stored_panels;  // the items' counters

  Costs costs;  // narrow kernel
  Sharing sharing;
  int relay_tokens;
  bool contested;  // the wide kernel follows, and does the work if it wins
  Contest contest;

  Plan* plan;  // wide kernel
  Tile* tiles;

  Gemm gemms[kChain];
};

}  // namespace moe::cuda::gemm
