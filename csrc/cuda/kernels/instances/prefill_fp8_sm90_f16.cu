#include "cuda/kernels/prefill.cuh"

namespace moe::cuda {
template void launch_prefill<PrefillFp8Sm90<f16>>(const Launcher&, const KernelParams&);
}  // namespace moe::cuda
