// Products with float weights, on mma.sync. unquantized.h has the addresses and the epilogue.
//
// A block multiplies one tile of an expert's rows by some rows of its weights. Fragments come
// straight from global memory, and warps that need the same ones share them through L1. A sum does
// not care in which order k comes, so a thread loads eight neighbours of either operand.
#include <type_traits>

#include "cuda/launch.cuh"
#include "cuda/ptx.cuh"

namespace moe::cuda {
namespace {

constexpr int kOctet = 8, kStepK = 4 * kOctet;  // along k: a thread's load, and a quad's
constexpr int kFewRows = 16, kManyRows = 128;   // the two heights of a tile
constexpr int kSortThreads = 1024;

// ---- Which rows make a tile ----

struct Tile {
  int expert, first, rows;  // `first` is an index into Tiling::order
};

struct Tiling {
  int height, count;  // `count` is a bound: the last tiles may have no rows
  // Both null for dense routes, whose rows are in order as they are.
  Tile* tiles = nullptr;
  int* order = nullptr;

  Tiling(int rows, const Routes& routes)
      : height(rows > 3 * kFewRows * routes.experts() ? kManyRows : kFewRows),
        count(lesser(rows, (rows - 1) / height + routes.experts())) {}

  __device__ Tile tile(int index, int rows) const {
    return tiles ? tiles[index] : Tile{0, index * height, lesser(height, rows - index * height)};
  }
  __device__ int row(const Tile& tile, int i) const {
    return order ? order[tile.first + i] : tile.first + i;
  }
};

// One block. The atomics decide which tile a row joins, and that changes none of its bits.
__global__ void __launch_bounds__(kSortThreads)
    sort_kernel(const FloatGemmParams p, const Tiling tiling) {
  static_assert(kMaxExperts <= kSortThreads, "a thread for each expert");
  __shared__ int cursors[kSortThreads], rows_taken, tiles_taken;
  const int thread = threadIdx.x;
  cursors[thread] = 0;
  if (thread == 0) rows_taken = tiles_taken = 0;
  __syncthreads();
  for (int row = thread; row < p.rows; row += kSortThreads)
    if (const int expert = p.expert_of(row); expert >= 0) atomicAdd(&cursors[expert], 1);
  __syncthreads();
  if (const int rows = cursors[thread]; rows > 0) {
    const int first = cursors[thread] = atomicAdd(&rows_taken, rows);
    Tile* tile = tiling.tiles + atomicAdd(&tiles_taken, ceil_div(rows, tiling.height));
    for (int done = 0; done < rows; done += tiling.height)
      *tile++ = {thread, first + done, lesser(tiling.height, rows - done)};
  }
  __syncthreads();
  for (int i = tiles_taken + thread; i < tiling.count; i += kSortThreads) tiling.tiles[i] = {};
  for (int row = thread; row < p.rows; row += kSortThreads)
    if (const int expert = p.expert_of(row); expert >= 0)
      tiling.order[atomicAdd(&cursors[expert], 1)] = row;
}

// ---- The product ----

template <typename T>
struct alignas(16) Octet {
  T values[kOctet];

  __device__ uint32_t pair(int i) const {
    return values[2 * i].bits | uint32_t{values[2 * i + 1].bits} << 16;
  }
  __device__ float wide(int i) const { return to_float(values[i]); }
};

// A thread of quad g brings rows g (`top`) and g + 8 (`bottom`) of x, and row g of the weights.
template <typename X, typename W>
__device__ __forceinline__ void accumulate(float (&sums)[4], const Octet<X>& top,
                                           const Octet<X>& bottom, const Octet<W>& w) {
  if constexpr (std::is_same_v<X, W>) {
#pragma unroll
    for (int i = 0, j = 1; i < kOctet / 2; i += 2, j += 2) {
      const uint32_t a[4] = {top.pair(i), bottom.pair(i), top.pair(j), bottom.pair(j)};
      ptx::mma_m16n8k16<X>(sums, a, {w.pair(i), w.pair(j)});
    }
  } else {
    // tf32 ignores the low 13 bits. A 16-bit type has none set; a float32's take a second product.
    constexpr uint32_t kTf32 = ~0u << 13;
#pragma unroll
    for (int i = 0, j = 1; i < kOctet; i += 2, j += 2) {
      const float a[4] = {top.wide(i), bottom.wide(i), top.wide(j), bottom.wide(j)};
      const auto head = [&](int at) {
        return sizeof(W) == 4 ? bit_cast<float>(bit_cast<uint32_t>(w.wide(at)) & kTf32)
                              : w.wide(at);
      };
      ptx::mma_m16n8k8_tf32(sums, a, {head(i), head(j)});
      if constexpr (sizeof(W) == 4)
        ptx::mma_m16n8k8_tf32(sums, a, {w.wide(i) - head(i), w.wide(j) - head(j)});
    }
  }
}

// A warp has kM by kN fragments of 16 by 8 sums, and keeps kSteps loads of each in flight. The
// block's warps form a square, kSide by kSide, or kSplit of those that take turns along k.
template <int M, int N, int Steps, int Side, int Split>
struct Layout {
  static constexpr int kM = M, kN = N, kSteps = Steps, kSide = Side, kSplit = Split;
  static constexpr int kRows = 16 * kM * kSide, kSums = 8 * kN * kSide;
  static constexpr int kThreads = kWarpSize * kSide * kSide * kSplit;
};

// Few rows wait for the weights, so many small blocks stream them. Many rows reuse them.
using FewRows = Layout<1, 2, 4, 1, 4>;
template <typename X, typename W>
using ManyRows = Layout<4, std::is_same_v<X, W> ? 8 : 4, 1, 2, 1>;

template <typename X, typename W, typename L>
__global__ void __launch_bounds__(L::kThreads)
    gemm_kernel(const __grid_constant__ FloatGemmParams p, const __grid_constant__ Tiling tiling) {
  const int blocks_per_tile = ceil_div(p.sums(), L::kSums);
  const Tile tile = tiling.tile(blockIdx.x / blocks_per_tile, p.rows);
  if (tile.rows == 0) return;
  const int first_sum = blockIdx.x % blocks_per_tile * L::kSums;
  const int warp = threadIdx.x / kWarpSize, g = threadIdx.x % kWarpSize / 4, c = threadIdx.x % 4;
  const int warp_n = warp % L::kSide, warp_m = warp / L::kSide % L::kSide;
  const int warp_k = warp / (L::kSide * L::kSide);

  // Past an edge, the last row is read again. Its sums are dropped.
  const X* x_rows[2 * L::kM];
  const W* w_rows[L::kN];
#pragma unroll
  for (int m = 0; m < 2 * L::kM; ++m) {
    const int i = 16 * L::kM * warp_m + 8 * m + g;
    x_rows[m] = p.input<X>(tiling.row(tile, lesser(i, tile.rows - 1)));
  }
#pragma unroll
  for (int n = 0; n < L::kN; ++n) {
    const int sum = first_sum + 8 * (L::kN * warp_n + n) + g;
    w_rows[n] = p.weights<W>(tile.expert, lesser(sum, p.sums() - 1));
  }

  constexpr int kTurn = L::kSteps * kStepK;
  float sums[L::kM][L::kN][4] = {};
  for (int first = warp_k * kTurn; first < p.k; first += L::kSplit * kTurn) {
    Octet<X> x[L::kSteps][2 * L::kM] = {};
    Octet<W> w[L::kSteps][L::kN] = {};
#pragma unroll
    for (int step = 0; step < L::kSteps; ++step) {
      if (const int k = first + step * kStepK + c * kOctet; k < p.k) {
#pragma unroll
        for (int m = 0; m < 2 * L::kM; ++m)
          x[step][m] = *reinterpret_cast<const Octet<X>*>(x_rows[m] + k);
#pragma unroll
        for (int n = 0; n < L::kN; ++n)
          w[step][n] = *reinterpret_cast<const Octet<W>*>(w_rows[n] + k);
      }
    }
#pragma unroll
    for (int step = 0; step < L::kSteps; ++step)
#pragma unroll
      for (int m = 0; m < L::kM; ++m)
#pragma unroll
        for (int n = 0; n < L::kN; ++n)
          accumulate(sums[m][n], x[step][2 * m], x[step][2 * m + 1], w[step][n]);
  }

  // Each warp's m-th 16 rows meet here, so that neighbouring threads finish neighbouring columns.
  __shared__ float staged[L::kSplit][16 * L::kSide][L::kSums + 1];
  const int parts = p.parts(), columns = L::kSums / parts;
#pragma unroll
  for (int m = 0; m < L::kM; ++m) {
#pragma unroll
    for (int n = 0; n < L::kN; ++n)
#pragma unroll
      for (int i = 0; i < 4; ++i)
        staged[warp_k][16 * warp_m + 8 * (i / 2) + g][8 * (L::kN * warp_n + n) + 2 * c + i % 2] =
            sums[m][n][i];
    __syncthreads();
#pragma unroll 1
    for (int at = threadIdx.x; at < 16 * L::kSide * columns; at += L::kThreads) {
      const int r = at / columns, j = at % columns;
      const int i = 16 * (L::kM * (r / 16) + m) + r % 16, column = first_sum / parts + j;
      if (i >= tile.rows || column >= p.n) continue;
      float first = 0, last = 0;
      for (const auto& split : staged)
        first += split[r][parts * j], last += split[r][parts * j + parts - 1];
      p.finish<X>(tiling.row(tile, i), tile.expert, column, first, last);
    }
    __syncthreads();
  }
}

template <typename X, typename W>
void multiply(const FloatGemmParams& p, const Tiling& tiling, Stream stream) {
  static_assert(FewRows::kRows == kFewRows && ManyRows<X, W>::kRows == kManyRows);
  const auto launch = [&](auto layout) {
    using L = decltype(layout);
    const int64_t blocks = int64_t{tiling.count} * ceil_div(p.sums(), L::kSums);
    Launcher(stream).launch(gemm_kernel<X, W, L>, blocks, L::kThreads, p, tiling);
  };
  tiling.height == kFewRows ? launch(FewRows{}) : launch(ManyRows<X, W>{});
}

void multiply(const FloatGemmParams& p, const Tiling& tiling, Stream stream) {
  with_type(p.weight_dtype, [&](auto weight) {
    using W = decltype(weight);
    p.dtype == DType::kBFloat16 ? multiply<bf16, W>(p, tiling, stream)
                                : multiply<f16, W>(p, tiling, stream);
  });
}

}  // namespace

void float_gemm(const FloatGemmParams& p, Stream stream) {
  multiply(p, Tiling(p.rows, p.routes), stream);
}

size_t float_moe_scratch_bytes(const FloatMoeParams& p) {
  if (p.is_dense()) return 0;
  return Tiling(p.rows(), p.routes).count * sizeof(Tile) + p.rows() * sizeof(int);
}

void float_moe(const FloatMoeParams& p, void* scratch, Stream stream) {
  Tiling tiling(p.rows(), p.routes);
  if (!p.is_dense()) {
    tiling.tiles = static_cast<Tile*>(scratch);
    tiling.order = reinterpret_cast<int*>(tiling.tiles + tiling.count);
    Launcher(stream).launch(sort_kernel, 1, kSortThreads, p.up_gemm(), tiling);
  }
  multiply(p.up_gemm(), tiling, stream);
  multiply(p.down_gemm(), tiling, stream);
  if (!p.is_dense()) sum_routes(p.sum(), stream);
}

}  // namespace moe::cuda
