// NVFP4 weights, which stay 4-bit until they are in registers. Dequantizing them is exact: a code
// times its block scale has six significant bits.
#pragma once

#include "cuda/gemm/accumulators.cuh"
#include "cuda/gemm/gemm.h"
#include "cuda/gemm/weight_formats.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"

namespace moe::cuda {

// Tiles are contiguous, so TMA needs no descriptor.
struct Nvfp4Format::Descriptors {
  static Descriptors of(const Weights&, int) { return {}; }
};

class Nvfp4Format::Loader {
 public:
  MOE_DEVICE Loader(const Gemm& gemm, const Descriptors&, const WorkTile& work)
      : pitch_(gemm.k_tiles),
        from_(gemm.weights.tiles + uniform(work.span.first_k_tile) +
              int64_t{uniform(work.tile.expert * gemm.n_tiles + work.span.first_n_tile)} * pitch_) {
  }

  MOE_DEVICE void skip_n_tiles(int count) { from_ += count * pitch_; }

  // By one thread.
  MOE_DEVICE void tma_load(Tile* to, int n_tile, int k_tile, int k_tiles, ptx::MBarrier& full,
                           uint64_t policy) const {
    ptx::tma_load_1d(to, from_ + k_tile + n_tile * pitch_, k_tiles * sizeof(Tile), full, policy);
  }

  // By one warp.
  MOE_DEVICE void cp_async(Tile& to, int n_tile, int k_tile) const {
    const char* const source =
        reinterpret_cast<const char*>(from_ + k_tile + n_tile * pitch_) + 16 * lane_id();
    const uint32_t target = ptx::shared_address(&to) + 16 * lane_id();
#pragma unroll
    for (int byte = 0; byte < sizeof(Tile); byte += 16 * kWarpSize)
      ptx::cp_async_16_if(true, target + byte, source + byte, false);
  }

 private:
  int pitch_;
  const Tile* from_;
};

// Fragments hold the weights divided by this, which lets both factors fit a 16-bit float: codes and
// scales are 2^-126 and 2^119 times their values in bfloat16, and 2^-14 and 2^7 times in float16.
constexpr float kDequantDivisor = 128;

template <typename In>
class Nvfp4Format::Reader {
 public:
  using Pair = uint32_t;
  struct Slice {
    uint4 codes;   // [k16 step][m64 half]
    uint2 scales;  // [k16 step]
  };

  MOE_DEVICE explicit Reader(const Weights&)
      : codes_(opaque(threadIdx.x % kWarpGroupSize * 16)),
        scales_(opaque(threadIdx.x % kWarpGroupSize / 4 * 16)) {}

  MOE_DEVICE Slice read(const Tile& tile, int slice) const {
    return {at<uint4>(tile.codes[slice], codes_), at<uint2>(&tile.scales[0][2 * slice], scales_)};
  }

  // Both slices, with one load fewer.
  MOE_DEVICE void read(const Tile& tile, Slice (&slices)[2]) const {
    const uint4 scales = at<uint4>(tile.scales, scales_);
    slices[0] = {at<uint4>(tile.codes[0], codes_), {scales.x, scales.y}};
    slices[1] = {at<uint4>(tile.codes[1], codes_), {scales.z, scales.w}};
  }

  MOE_DEVICE void convert(const Slice& slice, Fragments<Pair>& a) const {
    dequantize(slice.codes.x, scales_of(slice.scales.x, 0), a.of[0][0]);
    dequantize(slice.codes.y, scales_of(slice.scales.x, 1), a.of[0][1]);
    dequantize(slice.codes.z, scales_of(slice.scales.y, 0), a.of[1][0]);
    dequantize(slice.codes.w, scales_of(slice.scales.y, 1), a.of[1][1]);
  }

 private:
  template <typename Vector>
  static MOE_DEVICE Vector at(const void* base, int offset) {
    return *reinterpret_cast<const Vector*>(static_cast<const char*>(base) + offset);
  }

  // The block scales of rows g and g + 8 of one m64 half.
  static MOE_DEVICE uint32_t scales_of(uint32_t word, int half) {
    if constexpr (kIsBf16<In>)
      return ptx::and_or<0x0FF00FF0>(half ? packed::rotate_right(word, 8) : word, 0x70007000);
    return (half ? packed::rotate_right(word, 5) : word << 3) & 0x7F807F80;
  }

  // float16 has its magnitude three bits above bfloat16's, and its sign in the same place.
  static MOE_DEVICE uint32_t float16_pair_of(uint32_t codes, int i) {
    if (i == 3) return packed::pair_of(codes, i) * 9 & 0x8E008E00;
    const auto turned = [&](int i) {
      return i < 0 ? codes * 8 : i ? packed::rotate_right(codes, 3 * i) : codes;
    };
    return ptx::and_or<0x0E000E00>(turned(i - 1), turned(i) & 0x80008000);
  }

  static MOE_DEVICE void dequantize(uint32_t codes, uint32_t scales, Pair (&fragment)[4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      fragment[i] = ptx::scale_pair<In>(
          kIsBf16<In> ? packed::pair_of(codes, i) : float16_pair_of(codes, i), scales, i % 2);
  }

  int codes_, scales_;  // this thread's offsets in a tile
};

// Of row `i` of the quad that begins at `first_row`.
MOE_DEVICE float global_scale_of(const Weights& weights, int expert, int first_row, int i) {
  const GlobalScale& scale = weights.scales[i % 2];
  const uint32_t rows = scale.rows, row = min((first_row + i) >> weights.gated, weights.n - 1);
  return __ldg(scale.values + (rows ? expert * rows + row : expert));
}

// The global scales, times W4A4's input scale and kDequantDivisor.
class Nvfp4Format::RowScales {
 public:
  // Only starts the loads, so that a main loop between this and get() hides their latency.
  MOE_DEVICE RowScales(const Gemm& gemm, int expert, int n_tile) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      global_[i] = global_scale_of(gemm.weights, expert, first_row(n_tile), i);
    input_ = gemm.input_scales ? __ldg(gemm.input_scales + expert) : 1;
  }

  MOE_DEVICE void get(float (&scales)[4], float divisor = kDequantDivisor) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) scales[i] = global_[i] * (input_ * divisor);
  }

 private:
  float global_[4], input_;
};

}  // namespace moe::cuda
