// A whole block: one launch for up to four tokens, and otherwise a chain of launches that overlap.
//
//   logits -> top-k and the shared gate -> the float shared MLP -> the routed experts
//
// The shared MLP's first GEMM needs nothing of the two before it, and runs beside them.
#include <utility>

#include "cuda/kernels/gemv/quad_split.h"
#include "cuda/kernels/launch.h"
#include "cuda/ops/fused_moe.h"
#include "ops/block.h"

namespace moe::cuda {
namespace {

// The parts, joined through the workspace.
struct Chain {
  BlockParams p;
  Problem shared;
  Workspace shared_workspace;
  void* moe_workspace;

  Chain(const BlockParams& block, Arena& arena) : p(block) {
    MoeParams& moe = p.moe;
    Routes& routes = moe.routes;
    p.route.logits = p.router.logits = arena.take<float>(moe.tokens * p.route.experts);
    routes.ids = p.route.ids = arena.take<int32_t>(moe.tokens * routes.top_k);
    routes.weights = p.route.weights = arena.take<float>(moe.tokens * routes.top_k);
    p.route.dtype = routes.weights_dtype = DType::kFloat32;
    p.router.route_follows = true;
    p.route.next = p.has_float_shared ? RouteParams::kIndependent : RouteParams::kOurs;
    if (p.shared_gate) {
      float* const weights = arena.take<float>(moe.tokens);
      p.route.gate = {moe.x, p.shared_gate, moe.dtype, p.shared_gate_dtype, moe.hidden(), weights};
      routes.shared_weights = weights;
    }
    if (p.has_float_shared) {
      void* const out = arena.take<char>(moe.tokens * moe.hidden() * size_of(moe.dtype));
      GroupedMoeParams mlp{
          p.float_shared, moe.x, out, moe.dtype, {Groups::kDense, nullptr, false, 1, moe.tokens}};
      // float16 might overflow before the finalize has scaled it down.
      if (moe.dtype == DType::kFloat16)
        mlp.row_weights = std::exchange(routes.shared_weights, nullptr);
      shared = problem_of(mlp, arena), shared.overlap = {true, true};
      shared_workspace = Workspace::of(shared, arena);
      moe.shared_output = out;
    }
    moe_workspace = arena.take<char>(fused_moe_workspace_bytes(moe));
  }
};

}  // namespace

size_t block_workspace_bytes(const BlockParams& p) {
  Arena arena;
  const Chain chain(p, arena);
  return arena.bytes();
}

void block(const BlockParams& p, void* memory, Stream stream) {
  const Launcher on(stream);
  if (Arena unused; p.moe.tokens <= kMaxGemvTokens && !prepares_inputs(p.moe) &&
                    try_launch_block(on, problem_of(p.moe, p.moe.tokens, unused), p, memory))
    return;
  Arena arena(memory);
  const Chain chain(p, arena);
  router_logits(chain.p.router, stream);
  route(chain.p.route, stream);
  if (p.has_float_shared) launch(on, chain.shared, chain.shared_workspace);
  fused_moe(chain.p.moe, chain.moe_workspace, stream);
}

}  // namespace moe::cuda
