// The MoE operators: the GEMM core, after a pass over x where that must be weighted or rounded.
#include "cuda/gemm/launch.h"
#include "cuda/moe/problems.h"
#include "cuda/ptx.cuh"

namespace moe::cuda {
namespace {

constexpr int kThreads = 128;

// `input_scale` is null for W4A16.
template <typename T>
MOE_DEVICE void prepare_block(const T* from, T* to, float weight, const float* input_scale) {
  struct alignas(16) Block {
    T values[kBlockSize];
  };
  const Block block = *reinterpret_cast<const Block*>(from);
  float x[kBlockSize];
#pragma unroll
  for (int i = 0; i < kBlockSize; ++i) x[i] = to_float(block.values[i]) * weight;
  if (input_scale) round_block(x, 1 / *input_scale);
  uint32_t pairs[kBlockSize / 2];
#pragma unroll
  for (int i = 0; i < kBlockSize / 2; ++i) pairs[i] = ptx::round_pair<T>(x[2 * i], x[2 * i + 1]);
  *reinterpret_cast<Block*>(to) = bit_cast<Block>(pairs);
}

// A block for each row (x) and range of columns (y).
template <typename T>
__global__ void __launch_bounds__(kThreads)
    prepare_routes_kernel(const MoeParams p, const gemm::Routing routing, T* rows) {
  const int column = (blockIdx.y * kThreads + threadIdx.x) * kBlockSize;
  const int token_rows = routing.row(1, 0), choice = blockIdx.x % token_rows;
  const int64_t token = routing.first_token + blockIdx.x / token_rows;
  const int expert = routing.row_for_each_route ? p.routes.expert(token, choice) : 0;
  if (expert < 0 || column >= p.hidden) return;
  prepare_block(static_cast<const T*>(p.x) + token * p.hidden + column,
                rows + int64_t{blockIdx.x} * p.hidden + column,
                p.routes.weigh_inputs ? p.routes.weight(token, choice) : 1,
                p.w4a4() ? p.up_input_scale + expert : nullptr);
}

// A row of blocks (y) for each group.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    prepare_groups_kernel(const MaskedMoeParams p, T* rows) {
  const int64_t first = blockIdx.y * p.groups.capacity * p.hidden;
  grid_stride(p.groups.count(blockIdx.y) * (p.hidden / kBlockSize), [&](int64_t block) {
    const int64_t at = first + block * kBlockSize;
    prepare_block(static_cast<const T*>(p.x) + at, rows + at, 1, p.up_input_scale + blockIdx.y);
  });
}

template <typename T>
T* prepared_rows(const gemm::Params& g) {
  return static_cast<T*>(const_cast<void*>(g.gemms[0].in));
}

template <typename T>
void run(const Launcher& on, const MoeParams& p, gemm::Scratch scratch) {
  const int chunk = chunk_tokens(p);
  gemm::Params g = problem_of(p, chunk, scratch);
  gemm::Routing& routing = g.routing;
  for (; routing.first_token < p.tokens; routing.first_token += chunk) {
    routing.tokens = lesser<int64_t>(chunk, p.tokens - routing.first_token);
    if (prepares_inputs(p))
      on.launch(prepare_routes_kernel<T>,
                dim3(routing.row(routing.tokens, 0), ceil_div(p.hidden, kThreads * kBlockSize)),
                kThreads, p, routing, prepared_rows<T>(g));
    else
      g.gemms[0].in = static_cast<const T*>(p.x) + routing.first_token * p.hidden;
    gemm::launch<T>(on, g);
  }
}

template <typename T>
void run(const Launcher& on, const MaskedMoeParams& p, gemm::Scratch scratch) {
  const gemm::Params g = problem_of(p, scratch);
  if (p.w4a4()) {
    const int blocks = on.blocks_for(p.groups.total_rows() * (p.hidden / kBlockSize), kThreads);
    on.launch(prepare_groups_kernel<T>, dim3(ceil_div(blocks, p.groups.size), p.groups.size),
              kThreads, p, prepared_rows<T>(g));
  }
  gemm::launch<T>(on, g);
}

template <typename Params>
void run(const Params& p, void* scratch, Stream stream) {
  const Launcher on(stream);
  p.dtype == DType::kBFloat16 ? run<bf16>(on, p, gemm::Scratch(scratch))
                              : run<f16>(on, p, gemm::Scratch(scratch));
}

}  // namespace

size_t fused_moe_scratch_bytes(const MoeParams& p) { return scratch_bytes(p, chunk_tokens(p)); }

void fused_moe(const MoeParams& p, void* scratch, Stream stream) { run(p, scratch, stream); }

size_t fused_moe_masked_scratch_bytes(const MaskedMoeParams& p) {
  gemm::Scratch scratch;
  problem_of(p, scratch);
  return scratch.bytes();
}

void fused_moe_masked(const MaskedMoeParams& p, void* scratch, Stream stream) {
  run(p, scratch, stream);
}

}  // namespace moe::cuda
