// From a consumer's sums to results: scales, bias, activation and rounding. Warps finish on their
// own: nothing here syncs a block.
#pragma once

#include "cuda/gemm/row_sinks.cuh"

namespace moe::cuda {

constexpr float kMaxFloat16 = 65504;

// Of four neighbouring rows.
MOE_DEVICE void load_biases(const Gemm& gemm, int expert, int first_row, float (&biases)[4]) {
  const int n = gemm.weights.n;
#pragma unroll
  for (int row = 0; row < 4; ++row) {
    const void* const bias = gemm.biases[row % 2];
    const int column = (first_row + row) >> gemm.weights.gated;
    biases[row] = bias && column < n ? load_float(bias, gemm.bias_dtype, expert * n + column) : 0;
  }
}

// Applies the activation, if there is one, to four rows. Then calls finish(their two or four
// columns).
template <typename Finish>
MOE_DEVICE void activate(const Gemm& gemm, float (&v)[4], Finish finish) {
  const bool gated = gemm.weights.gated;
  // Without a gate this takes two rounds, so that the activations' code appears once.
  float pair[2];
#pragma unroll 1
  for (int round = !gemm.activated ? 0 : gated ? 1 : 2; round > 0; --round) {
    pair[0] = gemm.activation(v[0], gated ? v[1] : 1);
    pair[1] = gemm.activation(gated ? v[2] : v[1], gated ? v[3] : 1);
    v[0] = v[2], v[1] = v[3], v[2] = pair[0], v[3] = pair[1];
  }
  gated ? finish(pair) : finish(v);
}

// Rounds to NVFP4 for the next GEMM. A block of 16 columns lies across neighbouring quads.
template <int kColumns>
MOE_DEVICE void round_for_w4a4(float (&v)[kColumns], float inverse_scale) {
  uint32_t largest = 0;
#pragma unroll
  for (const float value : v) largest = max(largest, magnitude_bits(value));
#pragma unroll
  for (int lanes = 4; lanes < 4 * kBlockSize / kColumns; lanes *= 2)
    largest = max(largest, __shfl_xor_sync(kAllLanes, largest, lanes));
  const BlockRounding rounding(bit_cast<float>(largest), inverse_scale);
#pragma unroll
  for (float& value : v) value = rounding.value(value);
}

// An expert's output may overflow float16 although its weighted sum does not. Such a result is
// stored twice: scaled down at `to`, and then as infinity in its own place, which sends the
// finalize to look here. The fence orders the two for a finalize that polls.
template <int kColumns>
MOE_DEVICE void store_overflow(char* to, bool wanted, const float (&v)[kColumns]) {
  float scaled[kColumns];
  bool overflows = false;
#pragma unroll
  for (int i = 0; i < kColumns; ++i)
    overflows |= fabsf(v[i]) > kMaxFloat16, scaled[i] = v[i] / kOverflowDivisor;
  if (!__any_sync(kAllLanes, wanted && overflows)) return;
  if (wanted) store_columns<f16>(to, scaled);
  __threadfence();
}

// Across the warp.
template <typename W>
MOE_DEVICE bool any_overflows_float16(int tokens, const float (&scales)[4], Accumulators<W>& sums) {
  float largest[4] = {};
  for_each_token<W>(tokens, [&](int n8, int i) {
#pragma unroll
    for (int row = 0; row < 4; ++row)
      largest[row] = fmaxf(largest[row], fabsf(sums.at(n8, i, row)));
  });
  bool overflows = false;
#pragma unroll
  for (int row = 0; row < 4; ++row) overflows |= fabsf(largest[row] * scales[row]) > kMaxFloat16;
  return __any_sync(kAllLanes, overflows);
}

// The two common cases, unrolled.
template <typename Out, bool kGatedSilu, typename W, typename Sink>
MOE_DEVICE void store_plain(const TokenTile& tile, int n_tile, const float (&scales)[4],
                            Accumulators<W>& sums, Sink sink) {
  const auto out = sink(first_row(n_tile) >> kGatedSilu, kGatedSilu);
  if (!out.inside()) return;
  for_each_token<W>(tile.tokens, [&](int n8, int i) {
    float v[4];
#pragma unroll
    for (int row = 0; row < 4; ++row) v[row] = sums.at(n8, i, row) * scales[row];
    if constexpr (kGatedSilu)
      store_columns<Out, 2>(out.at(n8, i), {silu(v[0]) * v[1], silu(v[2]) * v[3]});
    else
      store_columns<Out>(out.at(n8, i), v);
  });
}

// Everything else, as a loop: unrolled for each width, it would be most of the kernel's code.
template <typename Out, typename W, typename Sink>
MOE_DEVICE void store_general(const Gemm& gemm, const TokenTile& tile, int n_tile,
                              const float (&scales)[4], Accumulators<W>& sums, Sink sink) {
  const auto out = sink(first_row(n_tile) >> gemm.weights.gated, gemm.activated);
  const int expert = tile.expert, tokens = uniform(tile.tokens);
  float biases[4];
  load_biases(gemm, expert, first_row(n_tile), biases);
  const float inverse_scale = gemm.output_scales ? 1 / gemm.output_scales[expert] : 0;

#pragma unroll 1
  for (int turn = 0; turn < 2 * W::kN8s; ++turn) {
    const int token = turn / 2 * kN8 + turn % 2;
    const bool real = token + token_in_n8() < tokens;
    const float slot_scale =
        gemm.slot_scales && real
            ? __ldcg(gemm.slot_scales + tile.first_slot + token_in_n8() + token)
            : 1;
    float v[4];
    sums.pick(turn, v);
#pragma unroll
    for (int row = 0; row < 4; ++row) v[row] = v[row] * scales[row] * slot_scale + biases[row];
    activate(gemm, v, [&](auto& columns) {
      if (gemm.output_scales) round_for_w4a4(columns, inverse_scale);
      if constexpr (std::is_same_v<Out, f16> && sizeof(columns) == sizeof(v))
        if (gemm.overflow_offset)
          store_overflow(out.at(turn / 2, turn % 2) + gemm.overflow_offset, real && out.inside(),
                         columns);
      if (real && out.inside()) store_columns<Out>(out.at(turn / 2, turn % 2), columns);
    });
  }
}

// `rows` is for kMega: see ScatteredRowSink.
template <typename Traits, typename W>
MOE_DEVICE void store_results(const Gemm& gemm, const TokenTile& tile, int n_tile,
                              const float (&scales)[4], Accumulators<W>& sums,
                              char* const* rows = nullptr) {
  using Out = typename Traits::Out;
  const auto sink = [&](int column, bool staged) MOE_LAMBDA {
    if constexpr (Traits::kMega)
      return ScatteredRowSink<Out>(gemm, tile, column, staged, rows);
    else
      return RowSink<Out>(gemm, tile, column, staged);
  };
  bool plain = Traits::kPlainOnly || gemm.plain;
  if constexpr (std::is_same_v<Out, f16>)
    if (plain && gemm.overflow_offset) plain = !any_overflows_float16(tile.tokens, scales, sums);
  if (!plain)
    store_general<Out>(gemm, tile, n_tile, scales, sums, sink);
  else if (gemm.weights.gated)
    store_plain<Out, true>(tile, n_tile, scales, sums, sink);
  else
    store_plain<Out, false>(tile, n_tile, scales, sums, sink);
}

}  // namespace moe::cuda
