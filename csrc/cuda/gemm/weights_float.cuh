// Float weights, read row-major just as a checkpoint has them. The loaders put the rows in the
// order of formats/tiling.h, which costs nothing and lets all formats share one epilogue.
#pragma once

#include "cuda/gemm/gemm.h"
#include "cuda/gemm/weight_formats.h"
#include "cuda/gemm/work_tile.h"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"
#include "cuda/runtime/tensor_map.h"

namespace moe::cuda {

// Where the even (i = 0) or the odd (i = 1) rows lie: row 4q + 2 * half + i is (2q + half) * stride
// bytes after `first`.
struct AlternateRows {
  const char* first;
  int64_t stride, matrix_stride;

  MOE_INLINE AlternateRows(const Weights& weights, int i) {
    const int64_t pitch = weights.k * size_of(weights.dtype);
    first = static_cast<const char*>(weights.values[i]) + (weights.gated ? 0 : i * pitch);
    stride = weights.gated ? pitch : 2 * pitch, matrix_stride = weights.n * pitch;
  }
};

// One warp fills Float16Format::Tiles by cp.async, whatever the size of an element. Eight lanes
// copy each row of a quad.
class FloatRowCopier {
 public:
  MOE_DEVICE FloatRowCopier(const Weights& weights, const WorkTile& work)
      : rows_(weights, lane_id() / 8 % 2),
        pitch_(weights.k * size_of(weights.dtype)),
        quads_(weights.rows() / 4) {
    rows_.first += work.tile.expert * rows_.matrix_stride + lane_id() / 16 * rows_.stride;
  }

  // 128 bytes of each row, from byte `first` on. What lies outside the matrix becomes zeros.
  MOE_DEVICE void copy(Float16Format::Tile& to, int n_tile, int first) const {
    const int chunk = lane_id() % 8, byte = first + 16 * chunk;
    const int quads = byte < pitch_ ? quads_ - n_tile * kQuads : 0;
    const uint32_t target = ptx::shared_address(to.rows[lane_id() / 8 % 2][lane_id() / 16]);
    const char* from = rows_.first + byte + 2 * rows_.stride * kQuads * n_tile;
#pragma unroll 8
    for (int q = 0; q < kQuads; ++q, from += 2 * rows_.stride)
      ptx::cp_async_16_if(true, target + 128 * q + 16 * (chunk ^ q % 8), from, q >= quads);
  }

 private:
  AlternateRows rows_;
  int pitch_, quads_;
};

// ---- Weights of the activations' type ----

struct Float16Format::Descriptors {
  TensorMap rows[2];  // even and odd

  // The number of rows must be a multiple of 4.
  static Descriptors of(const Weights& weights, int matrices) {
    const auto map = [&](AlternateRows rows) {
      return make_tensor_map(rows.first, {{weights.k, 2, kTileK},
                                          {weights.rows() / 4, 2 * rows.stride, kQuads},
                                          {2, rows.stride, 2},
                                          {matrices, rows.matrix_stride, 1}});
    };
    return {{map({weights, 0}), map({weights, 1})}};
  }
};

class Float16Format::Loader {
 public:
  MOE_DEVICE Loader(const Gemm& gemm, const Descriptors& maps, const WorkTile& work)
      : maps_(maps),
        copier_(gemm.weights, work),
        expert_(uniform(work.tile.expert)),
        n_tile_(uniform(work.span.first_n_tile)),
        k_tile_(uniform(work.span.first_k_tile)) {}

  MOE_DEVICE void skip_n_tiles(int count) { n_tile_ += count; }

  // By one thread.
  MOE_DEVICE void tma_load(Tile* to, int n_tile, int k_tile, int k_tiles, ptx::MBarrier& full,
                           uint64_t policy) const {
    for (int t = 0; t < k_tiles; ++t) {
      const int4 at{(k_tile_ + k_tile + t) * kTileK, (n_tile_ + n_tile) * kQuads, 0, expert_};
#pragma unroll
      for (int i = 0; i < 2; ++i) ptx::tma_load_4d(to[t].rows[i], &maps_.rows[i], at, full, policy);
    }
  }

  // By one warp.
  MOE_DEVICE void cp_async(Tile& to, int n_tile, int k_tile) const {
    copier_.copy(to, n_tile_ + n_tile, 128 * (k_tile_ + k_tile));
  }

 private:
  const Descriptors& maps_;
  FloatRowCopier copier_;
  int expert_, n_tile_, k_tile_;
};

template <typename In>
class Float16Format::Reader {
 public:
  using Pair = uint32_t;
  // Only its address. There is nothing to dequantize, so convert() loads straight into fragments.
  using Slice = uint32_t;

  // Lanes 8j to 8j + 7 give ldmatrix the rows of the fragment's register j.
  MOE_DEVICE explicit Reader(const Weights&) {
    const int g = lane_id() % 8, j = lane_id() / 8,
              q = threadIdx.x % kWarpGroupSize / kWarpSize * 8 + g;
    offset_ = j % 2 * sizeof(Tile::rows[0]) + 128 * q + 16 * (j / 2 ^ g);
  }

  MOE_DEVICE Slice read(const Tile& tile, int slice) const {
    return ptx::shared_address(&tile) + (offset_ ^ 64 * slice);
  }

  MOE_DEVICE void read(const Tile& tile, Slice (&slices)[2]) const {
    slices[0] = read(tile, 0), slices[1] = read(tile, 1);
  }

  MOE_DEVICE void convert(Slice slice, Fragments<Pair>& a) const {
#pragma unroll
    for (int step = 0; step < 2; ++step)
#pragma unroll
      for (int half = 0; half < 2; ++half)
        ptx::ldmatrix_x4(a.of[step][half], (slice ^ 32 * step) + half * sizeof(Tile::rows[0][0]));
  }

 private:
  uint32_t offset_;
};

// Float weights have no global scales.
class Float16Format::RowScales {
 public:
  MOE_DEVICE RowScales(const Gemm&, int, int) {}

  MOE_DEVICE void get(float (&scales)[4]) const {
#pragma unroll
    for (float& scale : scales) scale = 1;
  }
};

// ---- Weights of another type, with cp.async and mma.sync on every GPU ----

struct WidenedFormat::Descriptors {
  static Descriptors of(const Weights&, int) { return {}; }
};

class WidenedFormat::Loader {
 public:
  MOE_DEVICE Loader(const Gemm& gemm, const Descriptors&, const WorkTile& work)
      : copier_(gemm.weights, work),
        parts_(size_of(gemm.weights.dtype) / 2),
        n_tile_(uniform(work.span.first_n_tile)),
        k_tile_(uniform(work.span.first_k_tile)) {}

  MOE_DEVICE void skip_n_tiles(int count) { n_tile_ += count; }

  MOE_DEVICE void cp_async(Tile& to, int n_tile, int k_tile) const {
#pragma unroll 1
    for (int part = 0; part < parts_; ++part)
      copier_.copy(to.parts[part], n_tile_ + n_tile, 128 * (parts_ * (k_tile_ + k_tile) + part));
  }

 private:
  FloatRowCopier copier_;
  int parts_, n_tile_, k_tile_;
};

template <typename In>
class WidenedFormat::Reader {
 public:
  using Pair = float2;
  struct Slice {
    const Tile* tile;
    int index;
  };

  MOE_DEVICE explicit Reader(const Weights& weights)
      : of_16_bits_(weights), is_float32_(weights.dtype == DType::kFloat32) {}

  MOE_DEVICE void read(const Tile& tile, Slice (&slices)[2]) const {
    slices[0] = {&tile, 0}, slices[1] = {&tile, 1};
  }

  MOE_DEVICE void convert(Slice slice, Fragments<Pair>& a) const {
    const int q = threadIdx.x % kWarpGroupSize / 4;
    if (is_float32_) {
      for_each_pair([&](int step, int half, int j) {
        const int byte = sizeof(float) * (16 * step + 8 * (j / 2) + 2 * (threadIdx.x % 4));
        const uint32_t row =
            ptx::shared_address(slice.tile->parts[slice.index].rows[j % 2][half][q]);
        a.of[step][half][j] = ptx::load_shared(row + (byte ^ q % 8 * 16));
      });
    } else {
      Fragments<uint32_t> pairs;
      of_16_bits_.convert(of_16_bits_.read(slice.tile->parts[0], slice.index), pairs);
      for_each_pair([&](int step, int half, int j) {
        a.of[step][half][j] = ptx::widen_pair<Other>(pairs.of[step][half][j]);
      });
    }
  }

 private:
  using Other = std::conditional_t<kIsBf16<In>, f16, bf16>;

  template <typename Body>
  static MOE_DEVICE void for_each_pair(Body body) {
#pragma unroll
    for (int i = 0; i < 16; ++i) body(i / 8, i / 4 % 2, i % 4);
  }

  Float16Format::Reader<Other> of_16_bits_;
  bool is_float32_;
};

}  // namespace moe::cuda
