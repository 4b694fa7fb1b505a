// One GEMM, as the main loop and the epilogue see it. Plain C++, for host and device.
#pragma once

#include "cuda/gemm/traits.h"
#include "cuda/runtime/arena.h"
#include "cuda/runtime/gpu.h"
#include "formats/weights.h"
#include "ops/activation.h"

namespace moe::cuda {

// A float16 result that overflows is also stored divided by this, at Gemm::overflow_offset.
constexpr float kOverflowDivisor = 65536;

// See fp8_sums.cuh. Each block has room for this many vectors of promoted sums.
constexpr int kPromotedKTiles = 20, kPromotedVectors = 18 * 256;
constexpr int kMaxFp8K = 1 << 16;  // many more promoted sums would not add up in bfloat16

// out[slot] = activation((weights[expert of the slot] . in[row of the slot]) * scales + bias)
struct Gemm {
  Weights weights;
  int n_tiles, k_tiles;
  const void* in;
  void* out;
  uint32_t in_pitch, out_pitch;  // bytes for each row
  bool gathered;                 // its rows lie anywhere in `in`, where TMA cannot fetch them
  bool activated;                // it is the first of an MLP's two GEMMs
  bool plain;  // nothing below applies, except the input scales, and SiLU if the weights are gated

  // Each of these arrays may be null.
  const float* input_scales;   // [experts]
  const float* slot_scales;    // [slots]
  const float* output_scales;  // [experts]: round the output to NVFP4 under these
  const void* biases[2];       // [experts, n], of the even and the odd rows
  DType bias_dtype;
  Activation activation;
  int64_t overflow_offset;  // bytes from `out` to an array like it, or 0 for none
  float* fp8_scales;        // W4A8: of the rows of `in`, which fp8_rows.cuh describes
  void* promoted;           // W4A8, if k is long

  static Gemm of(const Weights& weights, const void* in, void* out, DType in_dtype,
                 DType out_dtype) {
    Gemm gemm{weights, weights.n_tiles(), weights.k_tiles(), in, out};
    gemm.in_pitch = weights.k * size_of(in_dtype), gemm.out_pitch = weights.n * size_of(out_dtype);
    if (weights.w4a8) gemm.k_tiles = ceil_div(gemm.k_tiles, 2);
    return gemm;
  }

  void take_promoted(Arena& arena) {
    if (k_tiles > kPromotedKTiles)
      promoted = arena.take<char>(kMaxMultiprocessors * kPromotedVectors * 16);
  }

  void read_fp8_inputs(const void* rows, const float* scales, Arena& arena) {
    in = rows, in_pitch = k_tiles * kRowBytes, gathered = true;
    fp8_scales = const_cast<float*>(scales), take_promoted(arena);
  }

  // W4A8: lays out `in` for `rows` that round_inputs_to_fp8 is to fill.
  void take_fp8_inputs(int64_t rows, Arena& arena) {
    const void* const values = arena.take<char>(rows * k_tiles * kRowBytes);
    read_fp8_inputs(values, arena.take<float>(rows), arena);
  }
};

}  // namespace moe::cuda
