// The router's GEMM, with exact products and float32 results: x [T, H] times weight [E, H]^T.
//
// The GEMM core takes it where it can. The direct kernel here takes weights of another type, and
// small problems, for which a pipeline's start costs more than it saves. Its block owns one
// tile of the result and its warps take turns along k, loading fragments straight from global
// memory. A sum does not care in which order k comes, so each thread loads eight neighbours and
// both operands use them alike.
#include "cuda/kernels/launch.h"
#include "cuda/ptx/mma.cuh"
#include "cuda/ptx/pdl.cuh"
#include "ops/route.h"

namespace moe::cuda {
namespace {

constexpr int kRun = 8;           // elements that a thread loads at once
constexpr int kWarpK = 4 * kRun;  // a quad's worth

template <typename T>
struct alignas(16) Run {
  T values[kRun];

  MOE_DEVICE uint32_t pair(int i) const { return reinterpret_cast<const uint32_t*>(values)[i]; }
};

template <typename T>
MOE_DEVICE Run<T> load_run(const void* matrix, int64_t row, int64_t rows, int k, int columns) {
  if (row >= rows || k >= columns) return {};
  return *reinterpret_cast<const Run<T>*>(static_cast<const T*>(matrix) + row * columns + k);
}

// Adds tokens g and g + 8 times expert g.
template <typename X, typename W>
MOE_DEVICE void multiply(float (&sums)[4], const Run<X> (&x)[2], const Run<W>& w) {
  if constexpr (std::is_same_v<X, W>) {
#pragma unroll
    for (int i = 0; i < kRun / 2; i += 2)
      ptx::mma_m16n8k16<X>(sums, {x[0].pair(i), x[1].pair(i), x[0].pair(i + 1), x[1].pair(i + 1)},
                           {w.pair(i), w.pair(i + 1)});
  } else {
    const auto head = ptx::tf32_head;
#pragma unroll
    for (int i = 0; i < kRun; i += 2) {
      const float a[4] = {to_float(x[0].values[i]), to_float(x[1].values[i]),
                          to_float(x[0].values[i + 1]), to_float(x[1].values[i + 1])};
      const float b[2] = {to_float(w.values[i]), to_float(w.values[i + 1])};
      ptx::mma_m16n8k8_tf32(sums, a, {head(b[0]), head(b[1])});
      if constexpr (std::is_same_v<W, float>)
        ptx::mma_m16n8k8_tf32(sums, a, {b[0] - head(b[0]), b[1] - head(b[1])});
    }
  }
}

// The tile is 16 * kM tokens by 8 * kN experts.
template <typename X, typename W, int kM, int kN, int kWarps>
__global__ void __launch_bounds__(kWarps* kWarpSize) logits_kernel(const RouterLogitsParams p) {
  __shared__ float partial[kWarps][16 * kM][8 * kN + 1];
  const int warp = threadIdx.x / kWarpSize, g = lane_id() / 4, c = lane_id() % 4;
  const int expert_tiles = ceil_div(p.experts, 8 * kN);
  const int64_t first_token = int64_t{blockIdx.x / expert_tiles} * 16 * kM;
  const int first_expert = blockIdx.x % expert_tiles * 8 * kN;
  ptx::pdl_wait();
  if (p.route_follows) ptx::pdl_launch_dependents();

  constexpr int kInFlight = kM * kN == 1 ? 4 : 2;
  float sums[kM][kN][4] = {};
  for (int first = warp * kInFlight * kWarpK; first < p.hidden;
       first += kWarps * kInFlight * kWarpK) {
    Run<X> x[kInFlight][kM][2];
    Run<W> w[kInFlight][kN];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int k = first + i * kWarpK + c * kRun;
#pragma unroll
      for (int m = 0; m < 2 * kM; ++m)
        x[i][m / 2][m % 2] = load_run<X>(p.x, first_token + 8 * m + g, p.tokens, k, p.hidden);
#pragma unroll
      for (int n = 0; n < kN; ++n)
        w[i][n] = load_run<W>(p.weight, first_expert + 8 * n + g, p.experts, k, p.hidden);
    }
#pragma unroll
    for (int i = 0; i < kInFlight * kM * kN; ++i)
      multiply(sums[i / kN % kM][i % kN], x[i / (kM * kN)][i / kN % kM], w[i / (kM * kN)][i % kN]);
  }

#pragma unroll
  for (int i = 0; i < kM * kN * 4; ++i) {
    const int m = i / 4 / kN, n = i / 4 % kN;
    partial[warp][16 * m + 8 * (i / 2 % 2) + g][8 * n + 2 * c + i % 2] = sums[m][n][i % 4];
  }
  __syncthreads();
  for (int i = threadIdx.x; i < 16 * kM * 8 * kN; i += kWarps * kWarpSize) {
    const int row = i / (8 * kN), column = i % (8 * kN);
    float total = 0;
    for (const auto& of_warp : partial) total += of_warp[row][column];
    if (const int expert = first_expert + column;
        first_token + row < p.tokens && expert < p.experts)
      p.logits[(first_token + row) * p.experts + expert] = p.bias ? total + p.bias[expert] : total;
  }
}

template <typename X, typename W>
void launch_direct(const Launcher& on, const RouterLogitsParams& p) {
  const auto blocks = [&](int m, int n) { return ceil_div(p.tokens, m) * ceil_div(p.experts, n); };
  if (!p.batch_invariant && p.experts > 16 && 2 * blocks(32, 64) >= on.gpu().multiprocessors)
    on.launch_pdl(logits_kernel<X, W, 2, 8, 4>, blocks(32, 64), 4 * kWarpSize, 0, p);
  else
    on.launch_pdl(logits_kernel<X, W, 1, 1, 16>, blocks(16, 8), 16 * kWarpSize, 0, p);
}

bool prefers_direct(const RouterLogitsParams& p, const Gpu& gpu) {
  if (p.batch_invariant) return !gpu.hopper;
  const bool one_wave = ceil_div(p.tokens, 16) * ceil_div(p.experts, 8) <= gpu.multiprocessors;
  // Without clusters, the split-K kernel needs a long batch to fill the GPU.
  return gpu.hopper ? one_wave && p.hidden <= 2048
                    : ceil_div(p.tokens, 64) * n_tiles_of(p.experts) < gpu.multiprocessors / 2;
}

}  // namespace

void router_logits(const RouterLogitsParams& p, Stream stream) {
  const Launcher on(stream);
  if (p.weight_dtype == p.x_dtype && p.experts % 4 == 0 && p.tokens <= kMaxRows &&
      !prefers_direct(p, on.gpu())) {
    Gemm gemm = Gemm::of(Weights::floats(p.weight, p.weight_dtype, p.experts, p.hidden), p.x,
                         p.logits, p.x_dtype, DType::kFloat32);
    gemm.biases[0] = gemm.biases[1] = p.bias, gemm.bias_dtype = DType::kFloat32;
    return launch_to_float32(on, gemm, p.tokens, p.route_follows, p.batch_invariant);
  }
  with_type(p.weight_dtype, [&](auto weight) {
    using W = decltype(weight);
    p.x_dtype == DType::kBFloat16 ? launch_direct<bf16, W>(on, p) : launch_direct<f16, W>(on, p);
  });
}

}  // namespace moe::cuda
