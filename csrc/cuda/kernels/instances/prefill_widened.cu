#include "cuda/kernels/prefill.cuh"

namespace moe::cuda {
template void launch_prefill<PrefillWidened<bf16>>(const Launcher&, const KernelParams&);
template void launch_prefill<PrefillWidened<f16>>(const Launcher&, const KernelParams&);
}  // namespace moe::cuda
