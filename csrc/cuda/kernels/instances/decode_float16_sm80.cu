#include "cuda/kernels/decode.cuh"

namespace moe::cuda {
template void launch_decode<DecodeFloat16Sm80<bf16>>(const Launcher&, const KernelParams&,
                                                     const NotMega&);
template void launch_decode<DecodeFloat16Sm80<f16>>(const Launcher&, const KernelParams&,
                                                    const NotMega&);
}  // namespace moe::cuda
