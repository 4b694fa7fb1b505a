// What the persistent GEMM kernel is given.
#pragma once

#include "cuda/gemm/schedule.h"

namespace moe::cuda::gemm {

enum class Epilogue {
  kLinear,
  kSilu,
  kGatedSilu,  // of alternating gate and up rows, so half as many columns come out
};

// out[slot] = epilogue(weights[expert of the slot] * in[row of the slot])
struct Gemm {
  const packed::Unit* weights;
  Extent extent;
  GlobalScale scales[2];   // of even and odd rows
  const void* in;          // [.., k]
  const int* row_of_slot;  // null if slots are rows
  void* out;               // [slots, n]
  int k, n;
  Epilogue epilogue;
  float* partials;  // [kMaxPartials, kPartialFloats]
  int* arrivals;    // [kMaxSplitPanels, kPanelWarps], zeroed
};

// The previous kernel in the stream writes the plan and the tiles, and zeroes the counters.
struct Params {
  Gemm gemms[kChain];
  Plan* plan;
  Tile* tiles;
  int* next_ticket;
  int* finished_warps;  // [tiles]: progress of the first GEMM
};

}  // namespace moe::cuda::gemm
