#include "cuda/gemm/wide.cuh"

namespace moe::cuda::gemm {
template void launch_wide<bf16, WideSm80>(const Launcher&, const Params&);
}
