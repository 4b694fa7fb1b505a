#include "cuda/kernels/decode.cuh"

namespace moe::cuda {
template void launch_decode<Mega<DecodeNvfp4Sm80<bf16>>>(const Launcher&, const KernelParams&,
                                                         const MegaParams&);
}  // namespace moe::cuda
