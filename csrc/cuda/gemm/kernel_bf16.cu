#include "cuda/gemm/kernel.cuh"

template void moe::cuda::gemm::launch<moe::bf16>(const Launcher&, const Params&, int);
