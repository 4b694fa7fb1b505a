// The weighted sum of a token's expert outputs, in float32 and in the order of its routes.
#pragma once

#include "cuda/ptx.cuh"
#include "params.h"

namespace moe::cuda {

constexpr int kSumThreads = 128;
constexpr int kSumVector = 8;  // columns a thread

struct SumParams {
  Routes routes;
  int64_t first_token;
  const int* slot_of_route;
  const void* products;  // [slots, hidden]
  void* out;             // [tokens, hidden]
  int hidden;
};

// One block for each token (y) and range of columns (x).
template <typename T>
__global__ void __launch_bounds__(kSumThreads) sum_kernel(const __grid_constant__ SumParams p) {
  constexpr int kInFlight = 8, kMaxFanOut = kMaxTopK + kMaxSharedExperts;
  static_assert(kMaxFanOut <= kSumThreads && kMaxFanOut % kInFlight == 0);
  struct alignas(16) Vector {
    T values[kSumVector];
  };
  __shared__ int slots[kMaxFanOut];
  __shared__ float weights[kMaxFanOut];
  const int fan_out = p.routes.fan_out(), choice = threadIdx.x;
  const int64_t token = p.first_token + blockIdx.y;
  // The GEMM kernel lets this one start only after the sort has ended, so these are ready early.
  if (choice < kMaxFanOut) {
    slots[choice] = choice < fan_out ? __ldcg(p.slot_of_route + blockIdx.y * fan_out + choice) : -1;
    weights[choice] = choice < fan_out ? p.routes.weight(token, choice) : 0;
  }
  __syncthreads();
  ptx::wait_for_previous_grid();

  const int column = (blockIdx.x * kSumThreads + threadIdx.x) * kSumVector;
  if (column >= p.hidden) return;
  const T* products = static_cast<const T*>(p.products) + column;
  float total[kSumVector] = {};
#pragma unroll 1
  for (int first = 0; first < fan_out; first += kInFlight) {
    uint4 loaded[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i)
      if (const int64_t slot = slots[first + i]; slot >= 0)
        loaded[i] = __ldcs(reinterpret_cast<const uint4*>(products + slot * p.hidden));
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (slots[first + i] < 0) continue;  // its weight may be anything, NaN too
      const Vector product = bit_cast<Vector>(loaded[i]);
#pragma unroll
      for (int j = 0; j < kSumVector; ++j)
        total[j] += weights[first + i] * to_float(product.values[j]);
    }
  }
  *reinterpret_cast<uint4*>(static_cast<T*>(p.out) + token * p.hidden + column) = {
      ptx::round_pair<T>(total[0], total[1]), ptx::round_pair<T>(total[2], total[3]),
      ptx::round_pair<T>(total[4], total[5]), ptx::round_pair<T>(total[6], total[7])};
}

}  // namespace moe::cuda
