#include "cuda/gemm/wide.cuh"

namespace moe::cuda::gemm {
template void launch_wide<bf16, WideSm90>(const Launcher&, const Params&);
}
