#include "cuda/kernels/decode.cuh"

namespace moe::cuda {
template void launch_decode<DecodeFp8SmallSm90>(const Launcher&, const KernelParams&,
                                                const NotMega&);
}  // namespace moe::cuda
