#include "cuda/gemm/narrow.cuh"

namespace moe::cuda::gemm {
template void launch_narrow<f16, NarrowSm80>(const Launcher&, const Params&);
}
