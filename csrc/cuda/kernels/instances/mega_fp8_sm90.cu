#include "cuda/kernels/decode.cuh"

namespace moe::cuda {
template void launch_decode<Mega<DecodeFp8Sm90<bf16>>>(const Launcher&, const KernelParams&,
                                                       const MegaParams&);
template void launch_decode<Mega<DecodeFp8Sm90<f16>>>(const Launcher&, const KernelParams&,
                                                      const MegaParams&);
}  // namespace moe::cuda
