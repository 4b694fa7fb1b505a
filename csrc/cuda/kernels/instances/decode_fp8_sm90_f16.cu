#include "cuda/kernels/decode.cuh"

namespace moe::cuda {
template void launch_decode<DecodeFp8Sm90<f16>>(const Launcher&, const KernelParams&,
                                                const NotMega&);
}  // namespace moe::cuda
