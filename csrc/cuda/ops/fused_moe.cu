// The MoE operators: the GEMM core, after a pass over x where that must be weighted or rounded.
#include "cuda/kernels/launch.h"
#include "cuda/ops/fused_moe.h"
#include "cuda/ptx/mma.cuh"

namespace moe::cuda {
namespace {

constexpr int kThreads = 128;

// `input_scale` is null for W4A16.
template <typename T>
MOE_DEVICE void prepare_block(const T* from, T* to, float weight, const float* input_scale) {
  const Block<T> block = *reinterpret_cast<const Block<T>*>(from);
  float x[kBlockSize];
#pragma unroll
  for (int i = 0; i < kBlockSize; ++i) x[i] = to_float(block.values[i]) * weight;
  if (input_scale) round_block(x, 1 / *input_scale);
  uint32_t pairs[kBlockSize / 2];
#pragma unroll
  for (int i = 0; i < kBlockSize / 2; ++i) pairs[i] = ptx::round_pair<T>(x[2 * i], x[2 * i + 1]);
  *reinterpret_cast<Block<T>*>(to) = bit_cast<Block<T>>(pairs);
}

// A block for each row (x) and range of columns (y).
template <typename T>
__global__ void __launch_bounds__(kThreads)
    prepare_routes_kernel(const MoeParams p, const Routing routing, void* rows) {
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kBlockSize;
  const int token_rows = routing.row(1, 0), choice = blockIdx.x % token_rows;
  const int64_t token = routing.first_token + blockIdx.x / token_rows;
  const int expert = routing.row_for_each_route ? p.routes.expert(token, choice) : 0;
  if (expert < 0 || column >= p.hidden()) return;
  prepare_block(static_cast<const T*>(p.x) + token * p.hidden() + column,
                static_cast<T*>(rows) + int64_t{blockIdx.x} * p.hidden() + column,
                p.routes.weigh_inputs ? p.routes.weight(token, choice) : 1,
                p.w4a4() ? p.up_input_scale + expert : nullptr);
}

// A row of blocks (y) for each group.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    prepare_groups_kernel(const GroupedMoeParams p, void* rows) {
  const int64_t first = blockIdx.y * p.groups.capacity * p.hidden();
  grid_stride(p.groups.count(blockIdx.y) * (p.hidden() / kBlockSize), [&](int64_t block) {
    const int64_t at = first + block * kBlockSize;
    prepare_block(static_cast<const T*>(p.x) + at, static_cast<T*>(rows) + at, 1,
                  p.up_input_scale + blockIdx.y);
  });
}

void* prepared_rows(const Problem& problem) { return const_cast<void*>(problem.gemms[0].in); }

}  // namespace

size_t fused_moe_workspace_bytes(const MoeParams& p) { return workspace_bytes(p, chunk_tokens(p)); }

void fused_moe(const MoeParams& p, void* memory, Stream stream) {
  const Launcher on(stream);
  const int chunk = chunk_tokens(p);
  Arena arena(memory);
  Problem problem = problem_of(p, chunk, arena);
  const Workspace workspace = Workspace::of(problem, arena);
  Routing& routing = problem.routing;
  Gemm& up = problem.gemms[0];
  for (; routing.first_token < p.tokens; routing.first_token += chunk) {
    routing.tokens = min<int64_t>(chunk, p.tokens - routing.first_token);
    if (p.x_scales || !prepares_inputs(p))
      up.in = static_cast<const char*>(p.x) + routing.first_token * up.in_pitch;
    if (p.x_scales) up.fp8_scales = const_cast<float*>(p.x_scales) + routing.first_token;
    if (p.down.w4a8)
      round_inputs_to_fp8(on, problem, p.x_scales ? nullptr : p.x);
    else if (prepares_inputs(p))
      on.launch(
          p.dtype == DType::kBFloat16 ? prepare_routes_kernel<bf16> : prepare_routes_kernel<f16>,
          dim3(routing.row(routing.tokens, 0), ceil_div(p.hidden(), kThreads * kBlockSize)),
          kThreads, p, routing, prepared_rows(problem));
    launch(on, problem, workspace);
  }
}

size_t grouped_moe_workspace_bytes(const GroupedMoeParams& p) { return workspace_bytes(p); }

void grouped_moe(const GroupedMoeParams& p, void* memory, Stream stream) {
  const Launcher on(stream);
  Arena arena(memory);
  const Problem problem = problem_of(p, arena);
  if (p.down.w4a8) round_inputs_to_fp8(on, problem, p.x);
  if (p.w4a4()) {
    const int blocks = on.blocks_for(p.groups.total_rows() * (p.hidden() / kBlockSize), kThreads);
    on.launch(
        p.dtype == DType::kBFloat16 ? prepare_groups_kernel<bf16> : prepare_groups_kernel<f16>,
        dim3(ceil_div(blocks, p.groups.size), p.groups.size), kThreads, p, prepared_rows(problem));
  }
  launch(on, problem, Workspace::of(problem, arena));
}

}  // namespace moe::cuda
