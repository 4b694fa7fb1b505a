#include "cuda/kernels/prefill.cuh"

namespace moe::cuda {
template void launch_prefill<PrefillFloat16Sm90<bf16>>(const Launcher&, const KernelParams&);
template void launch_prefill<PrefillFloat16Sm90<f16>>(const Launcher&, const KernelParams&);
}  // namespace moe::cuda
