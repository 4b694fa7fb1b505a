#include "cuda/gemm/narrow.cuh"

namespace moe::cuda::gemm {
template void launch_narrow<bf16, NarrowSm90>(const Launcher&, const Params&);
}
