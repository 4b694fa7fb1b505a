// Rounds 16-bit rows to E4M3, in the order of k that packed_fp8.h's weights have.
//
// An MMA's thread t has bytes 4t to 4t + 3 of every 16, and its weights are block t of every 64
// channels. So channel 16t + 4i + j goes to byte 16i + 4t + j: words are transposed, four by four.
#pragma once

#include "cuda/gemm/accumulators.cuh"
#include "cuda/gemm/gemm.h"
#include "cuda/gemm/pipeline.cuh"
#include "cuda/ptx/mma.cuh"
#include "formats/fp8.h"

namespace moe::cuda {

// The channels that become 32 consecutive bytes of a row: the same half of four blocks.
template <typename T>
class Fp8Piece {
 public:
  static constexpr int kBytes = 32;

  // Piece `index` of a row of `k`, and zeros past that. load(c) gives channels 8c to 8c + 7.
  template <typename Load>
  MOE_DEVICE void load(int index, int k, Load load) {
#pragma unroll
    for (int block = 0; block < 4; ++block) {
      const int chunk = index / 2 * 8 + 2 * block + index % 2;
      chunks_[block] = 8 * chunk < k ? load(chunk) : uint4{};
    }
  }

  // Its largest magnitude_bits.
  MOE_DEVICE uint32_t largest() const {
    uint32_t pair = 0;
#pragma unroll
    for (const uint4& chunk : chunks_)
      for (const uint32_t word : {chunk.x, chunk.y, chunk.z, chunk.w})
        pair = ptx::larger_magnitudes<T>(pair, word);
    const float2 both = ptx::widen_pair<T>(pair);
    return max(magnitude_bits(both.x), magnitude_bits(both.y));
  }

  // Its first or its second 16 bytes.
  MOE_DEVICE uint4 rounded(int i, const Fp8Rounding& rounding) const {
    const auto word = [&](const uint4& chunk) {
      const float2 low = ptx::widen_pair<T>(i ? chunk.z : chunk.x),
                   high = ptx::widen_pair<T>(i ? chunk.w : chunk.y);
      const float by = rounding.inverse();
      return ptx::round_to_e4m3({low.x * by, low.y * by, high.x * by, high.y * by});
    };
    return {word(chunks_[0]), word(chunks_[1]), word(chunks_[2]), word(chunks_[3])};
  }

 private:
  uint4 chunks_[4];
};

// A staged token tile of W4A8. The first GEMM stores it in 16 bits, as for W4A16, and so each
// k-tile as two halves. Rounding then puts the k-tile in the place of its first half.
class StagedFp8 {
 public:
  MOE_DEVICE StagedFp8(const Gemm& reader, const TokenTile& tile)
      : tokens_(uniform(tile.tokens)),
        rows_(ptx::row_at(static_cast<char*>(const_cast<void*>(reader.in)),
                          uniform(tile.first_slot), reader.in_pitch)),
        scales_(reader.fp8_scales + int64_t{uniform(tile.first_slot)} * reader.k_tiles) {}

  MOE_DEVICE char* rows(int k_tile) const { return rows_ + 2 * k_tile * tokens_ * kRowBytes; }
  MOE_DEVICE float* scales(int k_tile) const { return scales_ + k_tile * tokens_; }

  // By all of kWarps, once these k-tiles are stored. A warp's task is an n8 of one k-tile.
  template <typename T, int kWarps, int kInFlight>
  MOE_DEVICE void round(int first_k_tile, int end_k_tile, int k) const {
    static_assert(kFp8Channels == kRowBytes);
    const int index = threadIdx.x % 4, n8s = ceil_div(tokens_, kN8);
    const auto chunk_at = [&](int k_tile, int row, int chunk) {
      return reinterpret_cast<uint4*>(rows(k_tile) +
                                      (row * kRowBytes + (chunk ^ lane_id() / 4) * 16));
    };
    int k_tile = first_k_tile, n8 = uniform(threadIdx.x / kWarpSize) - kWarps;
#pragma unroll 1
    while (true) {
      int k_tiles[kInFlight], tokens[kInFlight];
      Fp8Piece<T> pieces[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
#pragma unroll 1
        for (n8 += kWarps; n8 >= n8s && k_tile < end_k_tile; n8 -= n8s) ++k_tile;
        k_tiles[i] = k_tile, tokens[i] = n8 * kN8 + lane_id() / 4;
        const bool real = k_tile < end_k_tile && tokens[i] < tokens_;
        pieces[i].load(index, real ? k - k_tile * kFp8Channels : 0, [&](int chunk) {
          return __ldcg(chunk_at(k_tile, index / 2 * tokens_ + tokens[i], chunk % 8));
        });
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (k_tiles[i] == end_k_tile) return;
        // The shuffles also keep a lane from overwriting what another has yet to load.
        uint32_t largest = pieces[i].largest();
        largest = max(largest, __shfl_xor_sync(kAllLanes, largest, 1));
        largest = max(largest, __shfl_xor_sync(kAllLanes, largest, 2));
        const Fp8Rounding rounding = Fp8Rounding::of_channels(largest);
        if (tokens[i] < tokens_) {
          __stcg(chunk_at(k_tiles[i], tokens[i], 2 * index), pieces[i].rounded(0, rounding));
          __stcg(chunk_at(k_tiles[i], tokens[i], 2 * index + 1), pieces[i].rounded(1, rounding));
          if (index == 0) __stcg(scales(k_tiles[i]) + tokens[i], rounding.scale());
        }
        __syncwarp();  // or ptxas would take the main loop to diverge
      }
    }
  }

 private:
  int tokens_;
  char* rows_;
  float* scales_;
};

// The end of the first GEMM's epilogue, by all consumers: two gated n-tiles share their scales.
template <typename Traits>
MOE_DEVICE void round_activations(const Gemm* gemms, const WorkTile& work) {
  constexpr int kInFlight = Traits::kTileTokens > 64 ? 5 : 2;
  const bool gated = gemms[0].weights.gated;
  ptx::named_barrier_sync<kGroupBarrier>(Traits::kConsumerThreads);
  StagedFp8(gemms[1], work.tile)
      .round<typename Traits::Out, Traits::kConsumers * kConsumerWarps, kInFlight>(
          uniform(work.span.first_n_tile) >> gated,
          (uniform(work.span.end_n_tile) + gated) >> gated, gemms[1].weights.k);
}

}  // namespace moe::cuda
