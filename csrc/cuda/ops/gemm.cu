// The dense, contiguous and masked GEMMs.
#include "cuda/kernels/launch.h"
#include "ops/gemm.h"

namespace moe::cuda {
namespace {

Problem problem_of(const GemmParams& p, Arena& arena) {
  Gemm gemm = Gemm::of(p.weights, p.x, p.out, p.dtype, p.dtype);
  gemm.biases[0] = gemm.biases[1] = p.bias, gemm.bias_dtype = p.bias_dtype;
  gemm.slot_scales = p.x_scale;
  gemm.plain = !p.bias && !p.x_scale;
  if (p.weights.w4a8) gemm.take_fp8_inputs(p.groups.total_rows(), arena);
  return {{}, p.groups, p.dtype, 1, {gemm}, p.batch_invariant};
}

}  // namespace

size_t gemm_workspace_bytes(const GemmParams& p) {
  Arena arena;
  Workspace::of(problem_of(p, arena), arena);
  return arena.bytes();
}

void gemm(const GemmParams& p, void* memory, Stream stream) {
  const Launcher on(stream);
  Arena arena(memory);
  const Problem problem = problem_of(p, arena);
  if (p.weights.w4a8) round_inputs_to_fp8(on, problem, p.x);
  launch(on, problem, Workspace::of(problem, arena));
}

}  // namespace moe::cuda
