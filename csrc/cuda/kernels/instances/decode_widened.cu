#include "cuda/kernels/decode.cuh"

namespace moe::cuda {
template void launch_decode<DecodeWidened<bf16>>(const Launcher&, const KernelParams&,
                                                 const NotMega&);
template void launch_decode<DecodeWidened<f16>>(const Launcher&, const KernelParams&,
                                                const NotMega&);
}  // namespace moe::cuda
