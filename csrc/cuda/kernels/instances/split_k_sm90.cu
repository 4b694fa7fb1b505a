#include "cuda/kernels/split_k.cuh"

namespace moe::cuda {

#define MOE_INSTANCE(...)                                                      \
  template void launch_split_k<__VA_ARGS__>(const Launcher&, const Gemm&, int, \
                                            const SplitKConfig&, Overlap)
#define MOE_INSTANCES(Traits)        \
  MOE_INSTANCE(Traits<bf16, bf16>);  \
  MOE_INSTANCE(Traits<bf16, float>); \
  MOE_INSTANCE(Traits<f16, f16>);    \
  MOE_INSTANCE(Traits<f16, float>)

MOE_INSTANCES(SplitKSmallSm90);
MOE_INSTANCES(SplitKMediumSm90);
MOE_INSTANCES(SplitKLargeSm90);

}  // namespace moe::cuda
