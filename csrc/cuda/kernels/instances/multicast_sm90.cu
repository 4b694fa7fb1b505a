#include "cuda/kernels/multicast.cuh"

namespace moe::cuda {
template void launch_multicast<bf16>(const Launcher&, const Gemm&, int, const MulticastConfig&,
                                     bool);
template void launch_multicast<f16>(const Launcher&, const Gemm&, int, const MulticastConfig&,
                                    bool);
}  // namespace moe::cuda
