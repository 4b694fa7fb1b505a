#include "cuda/kernels/gemv/kernel.cuh"

namespace moe::cuda {
template void launch_gemv<f16, 0>(const Launcher&, const GemvParams&);
template void launch_gemv<f16, 128>(const Launcher&, const GemvParams&);
template void launch_gemv<f16, 256>(const Launcher&, const GemvParams&);
template void launch_gemv<f16, kMaxGemvExperts>(const Launcher&, const GemvParams&);
}  // namespace moe::cuda
