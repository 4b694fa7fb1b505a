// The dense, contiguous and masked GEMMs: a chain of one.
#include "cuda/gemm/launch.h"
#include "cuda/gemm/scratch.h"

namespace moe::cuda {
namespace {

gemm::Params problem_of(const GroupedGemmParams& p, gemm::Scratch& scratch) {
  gemm::Params g{};
  g.groups = p.groups, g.chain = 1;
  gemm::take_bookkeeping(g, p.groups.total_rows(), scratch);
  gemm::Gemm& only = g.gemms[0];
  only.weights = p.weight, only.k = p.k, only.n = p.n;
  only.in = p.x, only.out = p.out, only.out_pitch = p.n * sizeof(uint16_t);
  only.scales[0] = only.scales[1] = p.scale;
  only.biases[0] = only.biases[1] = p.bias, only.bias_dtype = p.bias_dtype;
  only.slot_scales = p.x_scale;
  only.plain = !p.bias && !p.x_scale;
  return g;
}

}  // namespace

size_t grouped_gemm_scratch_bytes(const GroupedGemmParams& p) {
  gemm::Scratch scratch;
  problem_of(p, scratch);
  return scratch.bytes();
}

void grouped_gemm(const GroupedGemmParams& p, void* memory, Stream stream) {
  const Launcher on(stream);
  gemm::Scratch scratch(memory);
  const gemm::Params g = problem_of(p, scratch);
  p.dtype == DType::kBFloat16 ? gemm::launch<bf16>(on, g) : gemm::launch<f16>(on, g);
}

}  // namespace moe::cuda
