#include "cuda/kernels/prefill.cuh"

namespace moe::cuda {
template void launch_prefill<PrefillNvfp4Sm80<bf16>>(const Launcher&, const KernelParams&);
}  // namespace moe::cuda
