// A thread for each index of a step's parameters, whose compute() has the work.
#include "cuda/runtime/launcher.cuh"
#include "ops/elementwise.h"

namespace moe::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int64_t kMaxBlocks = 1 << 16;

template <typename T, typename Params>
__global__ void __launch_bounds__(kThreads) compute_kernel(const Params p) {
  const int64_t step = int64_t{gridDim.x} * kThreads;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < p.size(); i += step)
    p.template compute<T>(i);
}

template <typename Params>
void compute_all(const Params& p, Stream stream) {
  Launcher(stream).launch(
      p.dtype == DType::kBFloat16 ? compute_kernel<bf16, Params> : compute_kernel<f16, Params>,
      min(ceil_div(p.size(), kThreads), kMaxBlocks), kThreads, p);
}

}  // namespace

void add(const AddParams& p, Stream stream) { compute_all(p, stream); }
void round_activations(const RoundParams& p, Stream stream) { compute_all(p, stream); }

}  // namespace moe::cuda
