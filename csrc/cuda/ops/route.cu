// Top-k routing, a warp for each token.
#include "cuda/moe/top_k.cuh"
#include "cuda/ptx/pdl.cuh"
#include "cuda/runtime/launcher.cuh"
#include "formats/nvfp4.h"
#include "ops/route.h"

namespace moe::cuda {
namespace {

constexpr int kWarps = 2;

// Past L1, which may hold older lines: the gate is computed before this kernel has waited.
template <typename T>
MOE_DEVICE Block<T> load_block(const T* values, int index) {
  uint4 vectors[sizeof(Block<T>) / sizeof(uint4)];
  const uint4* from = reinterpret_cast<const uint4*>(values + index * kBlockSize);
#pragma unroll
  for (uint4& vector : vectors) vector = __ldcg(from++);
  return bit_cast<Block<T>>(vectors);
}

template <typename X, typename W>
MOE_DEVICE float lane_product(const X* x, const W* weight, int hidden) {
  float sum = 0;
#pragma unroll 4
  for (int i = lane_id(); i < hidden / kBlockSize; i += kWarpSize) {
    const Block<X> a = load_block(x, i);
    const Block<W> b = load_block(weight, i);
#pragma unroll
    for (int j = 0; j < kBlockSize; ++j) sum += to_float(a.values[j]) * to_float(b.values[j]);
  }
  return sum;
}

// By one warp.
__device__ __noinline__ void compute_gate(const GateParams p, int64_t token) {
  const auto with_x = [&](auto type) {
    const auto* const x = static_cast<const decltype(type)*>(p.x) + token * p.hidden;
    return p.weight_dtype == DType::kBFloat16
               ? lane_product(x, static_cast<const bf16*>(p.weight), p.hidden)
           : p.weight_dtype == DType::kFloat16
               ? lane_product(x, static_cast<const f16*>(p.weight), p.hidden)
               : lane_product(x, static_cast<const float*>(p.weight), p.hidden);
  };
  const float logit = warp_sum(p.x_dtype == DType::kBFloat16 ? with_x(bf16{}) : with_x(f16{}));
  if (lane_id() == 0) p.out[token] = sigmoid(logit);
}

template <typename T, int kPerLane>
__global__ void __launch_bounds__(kWarps* kWarpSize) route_kernel(const RouteParams p) {
  __shared__ TopKLists<kPerLane> lists[kWarps];
  const int warp = uniform(threadIdx.x / kWarpSize);
  const int64_t token = int64_t{blockIdx.x} * kWarps + warp;
  if (p.next == RouteParams::kIndependent) ptx::pdl_launch_dependents();
  // The logits' kernel let this one start only after it had waited for x itself.
  if constexpr (std::is_same_v<T, float>)
    if (p.gate.out && token < p.tokens) compute_gate(p.gate, token);
  ptx::pdl_wait();
  if (p.next == RouteParams::kOurs) ptx::pdl_launch_dependents();
  if (token >= p.tokens) return;

  const T* const logits = static_cast<const T*>(p.logits) + token * p.experts + lane_id();
  const Choice choice =
      TopK<kPerLane>(p).choose([&](int i) { return to_float(logits[i * kWarpSize]); }, lists[warp]);
  if (lane_id() < p.top_k) {
    p.ids[token * p.top_k + lane_id()] = choice.expert;
    p.weights[token * p.top_k + lane_id()] = choice.weight;
  }
}

template <typename T, int kPerLane = 2>
void launch(const Launcher& on, const RouteParams& p) {
  if constexpr (kPerLane * kWarpSize < kMaxExperts)
    if (p.experts > kPerLane * kWarpSize) return launch<T, 2 * kPerLane>(on, p);
  on.launch_pdl(route_kernel<T, kPerLane>, ceil_div(p.tokens, kWarps), kWarps * kWarpSize, 0, p);
}

}  // namespace

void route(const RouteParams& p, Stream stream) {
  const Launcher on(stream);
  with_type(p.dtype, [&](auto type) { launch<decltype(type)>(on, p); });
}

}  // namespace moe::cuda
