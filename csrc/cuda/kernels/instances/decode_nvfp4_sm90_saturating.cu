#include "cuda/kernels/decode.cuh"

namespace moe::cuda {
template void launch_decode<DecodeNvfp4SaturatingSm90>(const Launcher&, const KernelParams&,
                                                       const NotMega&);
}  // namespace moe::cuda
