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
  struct Slice {
    uint4 codes[2];  // [k32 step][row]
    uint32_t scales;
  };

  // The shuffle keeps ptxas from working the index out again in every stage.
  MOE_DEVICE explicit Reader(const Weights&)
      : thread_(__shfl_xor_sync(kAllLanes, threadIdx.x % kWarpGroupSize, 0)) {}

  MOE_DEVICE uint32_t thread() const { return thread_; }  // of the warp group

  MOE_DEVICE Slice read(const Tile& tile, int slice) const {
    const auto& codes = tile.halves[slice].codes;
    return {{*reinterpret_cast<const uint4*>(codes[0][thread_]),
             *reinterpret_cast<const uint4*>(codes[1][thread_])},
            scales_of(tile, slice)};
  }

  MOE_DEVICE void read(const Tile& tile, Slice (&slices)[2]) const {
    slices[0] = read(tile, 0), slices[1] = read(tile, 1);
  }

  // Whether this thread has a faint block. convert() gives zeros for those.
  MOE_DEVICE bool has_faint(const Tile& tile) const {
    return (scales_of(tile, 0) | scales_of(tile, 1)) & kFaintBits;
  }

  // A slice of which convert() gives the faint blocks alone, kFaintGain times too large.
  MOE_DEVICE Slice read_faint(const Tile& tile, int slice) const {
    Slice faint = read(tile, slice);
    faint.scales ^= kFaintBits;
    return faint;
  }

  MOE_DEVICE void convert(const Slice& slice, Fragments<uint32_t>& a) const {
    // Doubling an E4M3 number adds 8 to its byte. Times 1.5 adds 4, and one more to the mantissas
    // from 1 to 5, which are those that carry out when 7 is added, but not when 2 is.
    const uint32_t halves = slice.scales & ~kFaintBits;
    const uint32_t rounded =
        halves + (((halves + 0x07070707) ^ (halves + 0x02020202)) & 0x08080808) / 8;
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      // Of the codes 0 to 1.5, and 2 to 6. A selector's top bit spreads its byte's sign.
      const uint32_t low = ptx::permute(halves, rounded, 0x4008 + 0x1111 * row) + 0x0C080000,
                     high = ptx::permute(halves, rounded, 0x4040 + 0x1111 * row) + 0x1C181410,
                     faint = ptx::permute(slice.scales, 0, 0x8888 + 0x1111 * row);
#pragma unroll
      for (int step = 0; step < 2; ++step) {
        const uint4& words = slice.codes[step];
        const uint32_t word = row == 0 ? words.x : row == 1 ? words.y : row == 2 ? words.z : words.w;
        const uint32_t selectors = ptx::and_not<packed_fp8::kMagnitudeBits>(word, faint);
        uint32_t* const to = a.of[step][row / 2] + row % 2;
        to[0] = ptx::and_or<packed_fp8::kByteSigns>(word, ptx::permute(low, high, selectors));
        to[2] =
            ptx::and_or<packed_fp8::kByteSigns>(word << 4, ptx::permute(low, high, high_half(selectors)));
      }
    }
  }

 private:
  static constexpr uint32_t kFaintBits = packed_fp8::kFaintBit * 0x01010101;

  // A shift, but off the ALUs, which are the limit. As float16, selectors are never NaN.
  static MOE_DEVICE uint32_t high_half(uint32_t selectors) {
    return ptx::scale_pair<f16>(0x3C003C00, selectors, 1);
  }

  MOE_DEVICE uint32_t scales_of(const Tile& tile, int slice) const {
    return (&tile.halves[slice].scales[0][0])[thread_];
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
