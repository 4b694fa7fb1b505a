// What a consumer warp does with its sums. Warps finish on their own: nothing here syncs a block.
//
// A warp stores 64 contiguous bytes for each token (32 if gated): whole sectors, from registers.
#pragma once

#include "cuda/gemm/accumulators.cuh"
#include "cuda/gemm/decode.cuh"
#include "cuda/gemm/problem.h"

namespace moe::cuda::gemm {

// The global scales of a thread's four rows, with the decoder's divisor undone.
struct RowScales {
  float values[4];

  MOE_DEVICE RowScales(const Gemm& gemm, int expert, int panel) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const GlobalScale& scale = gemm.scales[i % 2];
      const uint32_t rows = scale.rows,
                     row = lesser((first_row(panel) + i) >> gemm.gated, gemm.n - 1);
      values[i] = __ldg(scale.values + (rows ? expert * rows + row : expert));
    }
    factor = gemm.input_scales ? __ldg(gemm.input_scales + expert) : 1;
  }

  // Apart from the loads, so that a main loop between the two hides their latency.
  MOE_DEVICE void combine() {
#pragma unroll
    for (float& value : values) value *= factor * kDecodeDivisor;
  }

 private:
  float factor;
};

// Where a thread's results go, given the first of its columns.
template <typename T>
class Destination {
 public:
  MOE_DEVICE Destination(const Gemm& gemm, const Tile& tile, int column, bool staged) {
    const uint32_t token = token_in_octet(), byte = column * sizeof(T);
    char* const first = ptx::row_at(static_cast<char*>(gemm.out), tile.first_slot, gemm.out_pitch);
    if (staged) {
      first_ = first + ((byte / kRowBytes * tile.tokens + token) * kRowBytes +
                        (byte % kRowBytes ^ 16 * token));
      pitch_ = kRowBytes, odd_flip_ = 16;
    } else {
      first_ = first + (token * gemm.out_pitch + byte);
      pitch_ = gemm.out_pitch, odd_flip_ = 0;
    }
    // A staged row's padding is stored too, as zeros: the next GEMM reads whole units.
    inside_ = byte < gemm.out_pitch;
  }

  MOE_DEVICE bool inside() const { return inside_; }

  // The stores are relaxed ones, because the sum may be waiting for these very words.
  MOE_DEVICE void store(int octet, int i, const float (&v)[2]) const {
    ptx::store_relaxed(at(octet, i), ptx::round_pair<T>(v[0], v[1]));
  }

  MOE_DEVICE void store(int octet, int i, const float (&v)[4]) const {
    ptx::store_relaxed(at(octet, i),
                       uint2{ptx::round_pair<T>(v[0], v[1]), ptx::round_pair<T>(v[2], v[3])});
  }

 private:
  MOE_DEVICE char* at(int octet, int i) const {
    char* const first =
        reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(first_) ^ i * odd_flip_);
    return first + uint64_t(octet * kOctet + i) * pitch_;
  }

  char* first_;
  uint32_t pitch_, odd_flip_;
  bool inside_;
};

// The two common cases, unrolled.
template <typename T, bool kGatedSilu, int kOctets>
MOE_DEVICE void store_plain(const Gemm& gemm, const Tile& tile, int panel, const RowScales& scales,
                            Accumulators<kOctets>& sums) {
  const Destination<T> out(gemm, tile, first_row(panel) >> kGatedSilu, kGatedSilu);
  if (!out.inside()) return;
  for_each_token<kOctets>(tile.tokens, [&](int octet, int i) {
    float v[4];
#pragma unroll
    for (int row = 0; row < 4; ++row) v[row] = sums.at(octet, i, row) * scales.values[row];
    if constexpr (kGatedSilu)
      out.store(octet, i, {silu(v[0]) * v[1], silu(v[2]) * v[3]});
    else
      out.store(octet, i, v);
  });
}

// Rounds to NVFP4 for the next GEMM. A block of 16 columns lies across neighbouring quads.
template <int kColumns>
MOE_DEVICE void round_for_w4a4(float (&v)[kColumns], float inverse_scale) {
  uint32_t largest = 0;
#pragma unroll
  for (const float value : v) largest = greater(largest, magnitude_bits(value));
#pragma unroll
  for (int lanes = 4; lanes < 4 * kBlockSize / kColumns; lanes *= 2)
    largest = greater(largest, __shfl_xor_sync(kAllLanes, largest, lanes));
  const BlockRounding rounding(bit_cast<float>(largest), inverse_scale);
#pragma unroll
  for (float& value : v) value = rounding.value(value);
}

// Everything else, as a loop: unrolled for each width, it would be most of the kernel's code.
template <typename T, int kOctets>
MOE_DEVICE void store_general(const Gemm& gemm, const Tile& tile, int panel,
                              const RowScales& scales, Accumulators<kOctets>& sums) {
  const Destination<T> out(gemm, tile, first_row(panel) >> gemm.gated, gemm.activated);
  const int expert = tile.expert, tokens = uniform(tile.tokens);
  float biases[4];
#pragma unroll
  for (int row = 0; row < 4; ++row) {
    const void* const bias = gemm.biases[row % 2];
    const int column = (first_row(panel) + row) >> gemm.gated;
    biases[row] =
        bias && column < gemm.n ? load_float(bias, gemm.bias_dtype, expert * gemm.n + column) : 0;
  }
  const float inverse_scale = gemm.output_scales ? 1 / gemm.output_scales[expert] : 0;

#pragma unroll 1
  for (int turn = 0; turn < 2 * kOctets; ++turn) {
    const int token = turn / 2 * kOctet + turn % 2;
    const bool real = token + token_in_octet() < tokens;
    const float slot_scale =
        gemm.slot_scales && real
            ? __ldcg(gemm.slot_scales + tile.first_slot + token_in_octet() + token)
            : 1;
    float v[4];
    sums.pick(turn, v);
#pragma unroll
    for (int row = 0; row < 4; ++row)
      v[row] = v[row] * scales.values[row] * slot_scale + biases[row];
    // Without a gate this takes two rounds, so that the activations' code appears once.
    float pair[2];
#pragma unroll 1
    for (int round = !gemm.activated ? 0 : gemm.gated ? 1 : 2; round > 0; --round) {
      pair[0] = gemm.activation(v[0], gemm.gated ? v[1] : 1);
      pair[1] = gemm.activation(gemm.gated ? v[2] : v[1], gemm.gated ? v[3] : 1);
      v[0] = v[2], v[1] = v[3], v[2] = pair[0], v[3] = pair[1];
    }
    const auto finish = [&](auto& results) {
      if (gemm.output_scales) round_for_w4a4(results, inverse_scale);
      if (real && out.inside()) out.store(turn / 2, turn % 2, results);
    };
    gemm.gated ? finish(pair) : finish(v);
  }
}

template <typename T, int kOctets>
MOE_DEVICE void store_results(const Gemm& gemm, const Tile& tile, int panel, RowScales scales,
                              Accumulators<kOctets>& sums) {
  scales.combine();
  if (!gemm.plain)
    store_general<T>(gemm, tile, panel, scales, sums);
  else if (gemm.gated)
    store_plain<T, true>(gemm, tile, panel, scales, sums);
  else
    store_plain<T, false>(gemm, tile, panel, scales, sums);
}

}  // namespace moe::cuda::gemm
