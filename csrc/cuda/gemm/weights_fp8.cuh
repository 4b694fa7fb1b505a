// NVFP4 weights as E4M3, for W4A8. Each block's scale becomes a table of its eight magnitudes, in
// two registers, and PRMT looks up four codes at a time.
#pragma once

#include "cuda/gemm/weights_nvfp4.cuh"
#include "formats/packed_fp8.h"

namespace moe::cuda {

struct Fp8Format::Descriptors {
  static Descriptors of(const Weights&, int) { return {}; }
};

class Fp8Format::Loader {
 public:
  MOE_DEVICE Loader(const Gemm& gemm, const Descriptors&, const WorkTile& work)
      : pitch_(gemm.weights.k_tiles()),
        first_(2 * uniform(work.span.first_k_tile)),
        from_(gemm.weights.tiles +
              int64_t{uniform(work.tile.expert * gemm.n_tiles + work.span.first_n_tile)} * pitch_) {
  }

  MOE_DEVICE void skip_n_tiles(int count) { from_ += count * pitch_; }

  // By one thread, for one k-tile. If its second half lies past k, the first comes twice: the
  // tokens there are zeros, but what the stage held before might decode to NaN.
  MOE_DEVICE void tma_load(Tile* to, int n_tile, int k_tile, int, ptx::MBarrier& full,
                           uint64_t policy) const {
    const int half = first_ + 2 * k_tile;
    const packed::Tile* const from = from_ + n_tile * pitch_ + half;
    if (half + 1 < pitch_) return ptx::tma_load_1d(to, from, sizeof(Tile), full, policy);
#pragma unroll
    for (packed::Tile& each : to->halves) ptx::tma_load_1d(&each, from, sizeof(each), full, policy);
  }

 private:
  int pitch_, first_;  // in halves
  const packed::Tile* from_;
};

// A slice is a half of the tile: two k32 steps, and one block for each of the thread's four rows.
template <typename In>
class Fp8Format::Reader {
 public:
  struct alignas(16) Words {
    uint32_t of[4];  // [row]
  };
  struct Slice {
    Words codes[2];  // [k32 step]
    uint32_t scales;
  };

  MOE_DEVICE explicit Reader(const Weights&) : thread_(opaque(threadIdx.x % kWarpGroupSize)) {}

  MOE_DEVICE uint32_t thread() const { return thread_; }  // of the warp group

  MOE_DEVICE Slice read(const Tile& tile, int slice) const {
    const auto& codes = tile.halves[slice].codes;
    return {{*reinterpret_cast<const Words*>(codes[0][thread_]),
             *reinterpret_cast<const Words*>(codes[1][thread_])},
            (&tile.halves[slice].scales[0][0])[thread_]};
  }

  MOE_DEVICE void read(const Tile& tile, Slice (&slices)[2]) const {
    slices[0] = read(tile, 0), slices[1] = read(tile, 1);
  }

  // All threads agree. The vote tells the compiler so.
  static MOE_DEVICE bool has_faint(const Slice (&slices)[2]) {
    return __any_sync(kAllLanes, (slices[0].scales | slices[1].scales) & packed_fp8::kFaintFlag);
  }

  static constexpr float kFaintGain = 256;

  // What convert() can take of a slice with faint blocks: those, kFaintGain times too large, or the
  // others.
  static MOE_DEVICE Slice select(const Slice& slice, bool faint) {
    Slice part{};
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const uint32_t scale = slice.scales >> 8 * row & 0x7F;
      // An E4M3 number's bits, put in a float, are 2^-120 times its value.
      const float raised = bit_cast<float>(scale << 20) * 0x1p120f * kFaintGain;
      const uint32_t wanted = (scale < packed_fp8::kLeastBrightScale) == faint ? ~0u : 0;
      part.scales |= ((faint ? (bit_cast<uint32_t>(raised) >> 20) - packed::E4M3::kRebias : scale) &
                      wanted & 0x7F)
                     << 8 * row;
#pragma unroll
      for (int step = 0; step < 2; ++step)
        part.codes[step].of[row] = slice.codes[step].of[row] & wanted;
    }
    return part;
  }

  MOE_DEVICE void convert(const Slice& slice, Fragments<uint32_t>& a) const {
    // Doubling an E4M3 number adds 8 to its byte. Times 1.5 adds 4, and one more to the mantissas
    // from 1 to 5, which are those that carry out when 7 is added, but not when 2 is.
    static_assert(packed_fp8::kDivisor == 8);
    const uint32_t scales = slice.scales,
                   rounded =
                       scales + (((scales + 0x07070707) ^ (scales + 0x02020202)) & 0x08080808) / 8;
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      // The table is {0, 0.5, 1.5, 1} and {2, 3, 4, 6}, times the scale over 8.
      const uint32_t bytes = ptx::permute(scales, rounded, 0x4040 + 0x1111 * row),
                     low = bytes * 256 - 0x18142000, high = bytes - 0x04080C10;
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const uint32_t word = slice.codes[step].of[row],
                       selectors = word & packed_fp8::kMagnitudeBits;
        uint32_t* const to = a.of[step][row / 2] + row % 2;
        to[0] = ptx::and_or<packed_fp8::kByteSigns>(word, ptx::permute(low, high, selectors));
        to[2] = ptx::and_or<packed_fp8::kByteSigns>(word << 4,
                                                    ptx::permute(low, high, high_half(selectors)));
      }
    }
  }

 private:
  // A shift, but off the ALUs, which are the limit. As float16, selectors are never NaN.
  static MOE_DEVICE uint32_t high_half(uint32_t selectors) {
    return ptx::scale_pair<f16>(0x3C003C00, selectors, 1);
  }

  int thread_;
};

class Fp8Format::RowScales : Nvfp4Format::RowScales {
 public:
  using Nvfp4Format::RowScales::RowScales;

  MOE_DEVICE void get(float (&scales)[4]) const {
    Nvfp4Format::RowScales::get(scales, packed_fp8::kDivisor);
  }
};

}  // namespace moe::cuda
