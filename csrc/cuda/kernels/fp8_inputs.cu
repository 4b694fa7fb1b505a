// W4A8's pass over x: each row goes to E4M3, under a scale of its own.
#include <stdexcept>
#include <string>

#include "cuda/gemm/fp8_rows.cuh"
#include "cuda/kernels/launch.h"
#include "cuda/ptx/pdl.cuh"

namespace moe::cuda {
namespace {

constexpr int kMaxThreads = 512;

// By a block. A thread's first piece stays in registers, and only a very long row is read twice.
template <typename T>
MOE_DEVICE void round_row(const T* from, const Gemm& gemm, int64_t row, float weight) {
  __shared__ uint32_t of_warp[kMaxThreads / kWarpSize];
  const int pieces = gemm.in_pitch / Fp8Piece<T>::kBytes;
  const auto load = [&](int index) {
    Fp8Piece<T> piece;
    piece.load(index, gemm.weights.k,
               [&](int chunk) { return __ldcg(reinterpret_cast<const uint4*>(from) + chunk); });
    return piece;
  };
  Fp8Piece<T> piece = load(threadIdx.x);
  uint32_t largest = piece.largest();
#pragma unroll 1
  for (int index = threadIdx.x + blockDim.x; index < pieces; index += blockDim.x)
    largest = max(largest, load(index).largest());
  largest = __reduce_max_sync(kAllLanes, largest);
  if (lane_id() == 0) of_warp[threadIdx.x / kWarpSize] = largest;
  __syncthreads();
  largest =
      __reduce_max_sync(kAllLanes, lane_id() * kWarpSize < blockDim.x ? of_warp[lane_id()] : 0);
  __syncthreads();

  const Fp8Rounding rounding = Fp8Rounding::of_token(largest);
  if (threadIdx.x == 0) gemm.fp8_scales[row] = rounding.scale() * weight;
  uint4* const to = reinterpret_cast<uint4*>(static_cast<char*>(const_cast<void*>(gemm.in)) +
                                             row * gemm.in_pitch);
#pragma unroll 1
  for (int index = threadIdx.x; index < pieces; piece = load(index += blockDim.x))
    to[2 * index] = piece.rounded(0, rounding), to[2 * index + 1] = piece.rounded(1, rounding);
}

// A row of blocks (y) for each masked group.
template <typename T>
__global__ void __launch_bounds__(kMaxThreads)
    round_inputs_kernel(const __grid_constant__ Problem p, const void* x) {
  ptx::pdl_wait();
  ptx::pdl_launch_dependents();
  if (!x) return;
  const Routing& routing = p.routing;
  const int64_t first = blockIdx.y * p.groups.capacity,
                rows = routing.tokens                       ? routing.row(routing.tokens, 0)
                       : p.groups.layout == Groups::kMasked ? p.groups.count(blockIdx.y)
                                                            : p.groups.capacity;
#pragma unroll 1
  for (int64_t row = first + blockIdx.x; row < first + rows; row += gridDim.x) {
    int64_t token = routing.first_token + row;
    float weight = 1;
    if (routing.row_for_each_route) {
      const uint32_t route = row, fan_out = routing.routes.fan_out();
      token = routing.first_token + route / fan_out;
      weight = routing.routes.weight(token, route % fan_out);
    }
    if constexpr (ptx::kHasWgmma)
      round_row(static_cast<const T*>(x) + token * p.gemms[0].weights.k, p.gemms[0], row, weight);
  }
}

}  // namespace

void require_fp8_kernels(const Gpu& gpu, int k) {
  if (!gpu.hopper)
    throw std::runtime_error(
        "precision 'w4a8' needs a Hopper GPU, and kernels compiled for it (sm_90)");
  if (k > kMaxFp8K)
    throw std::runtime_error("precision 'w4a8' takes rows of at most " + std::to_string(kMaxFp8K) +
                             " weights on a GPU, but a row is " + std::to_string(k));
}

void round_inputs_to_fp8(const Launcher& on, const Problem& p, const void* x) {
  for (int g = 0; g < p.num_gemms; ++g) require_fp8_kernels(on.gpu(), p.gemms[g].weights.k);
  const int groups = p.groups.layout == Groups::kMasked ? p.groups.size : 1;
  const int64_t rows = p.routing.tokens ? p.routing.row(p.routing.tokens, 0) : p.groups.capacity;
  const int threads =
      min<int>(round_up(p.gemms[0].in_pitch / Fp8Piece<bf16>::kBytes, kWarpSize), kMaxThreads);
  const int blocks = min<int64_t>(x ? rows : 1, ceil_div(on.blocks_for(rows * groups, 1), groups));
  on.launch_pdl(p.dtype == DType::kBFloat16 ? round_inputs_kernel<bf16> : round_inputs_kernel<f16>,
                dim3(blocks, groups), threads, 0, p, x);
}

}  // namespace moe::cuda
