#include "cuda/kernels/decode.cuh"

namespace moe::cuda {
template void launch_decode<DecodeFloat16Sm90<bf16>>(const Launcher&, const KernelParams&);
template void launch_decode<DecodeFloat16Sm90<f16>>(const Launcher&, const KernelParams&);
}  // namespace moe::cuda
