#include "cuda/kernels/split_k.cuh"

namespace moe::cuda {
template void launch_split_k<SplitKSm80<bf16, float>>(const Launcher&, const Gemm&, int,
                                                      const SplitKConfig&, Overlap);
template void launch_split_k<SplitKSm80<f16, float>>(const Launcher&, const Gemm&, int,
                                                     const SplitKConfig&, Overlap);
}  // namespace moe::cuda
