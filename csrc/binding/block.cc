// A whole MoE block in one call.
#include "ops/block.h"

#include <utility>

#include "binding/moe_operands.h"
#include "binding/route.h"

namespace moe::binding {
namespace {

struct Chosen {
  std::vector<int32_t> ids;
  std::vector<float> weights;
};

Chosen route_on_cpu(RouterLogitsParams router, RouteParams route) {
  std::vector<float> logits(router.tokens * router.experts);
  const size_t routes = route.tokens * route.top_k;
  Chosen chosen{std::vector<int32_t>(routes), std::vector<float>(routes)};
  route.logits = router.logits = logits.data(), route.dtype = DType::kFloat32;
  route.ids = chosen.ids.data(), route.weights = chosen.weights.data();
  cpu::router_logits(router);
  cpu::route(route);
  return chosen;
}

// The shared experts' gate is a router with one expert.
std::vector<float> gate_on_cpu(const BlockParams& p) {
  RouterLogitsParams router = p.router;
  router.weight = p.shared_gate, router.weight_dtype = p.shared_gate_dtype;
  router.bias = nullptr, router.experts = 1;
  RouteParams route{};
  route.tokens = router.tokens, route.scoring = Scoring::kSigmoid, route.scaling = 1;
  route.experts = route.top_k = route.groups = route.kept_groups = 1;
  return route_on_cpu(router, route).weights;
}

// The CPU has no launches to save, and runs the parts in turn.
void block_on_cpu(const BlockParams& p) {
  MoeParams moe = p.moe;
  Routes& routes = moe.routes;
  const Chosen chosen = route_on_cpu(p.router, p.route);
  routes.ids = chosen.ids.data(), routes.weights = chosen.weights.data();
  routes.weights_dtype = DType::kFloat32;
  std::vector<float> gate;
  if (p.shared_gate) gate = gate_on_cpu(p), routes.shared_weights = gate.data();
  std::vector<char> shared;
  if (p.has_float_shared) {
    shared.resize(moe.tokens * moe.hidden() * size_of(moe.dtype));
    // float16 might overflow before the gate has scaled it down.
    const float* const row_weights =
        moe.dtype == DType::kFloat16 ? std::exchange(routes.shared_weights, nullptr) : nullptr;
    cpu::grouped_moe(
        {p.float_shared, moe.x, shared.data(), moe.dtype, dense_group(moe.tokens), row_weights});
    moe.shared_output = shared.data();
  }
  cpu::fused_moe(moe);
}

}  // namespace

std::vector<Tensor> moe_block(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                              const OptionalTensor& correction_bias, int64_t top_k,
                              const std::string& scoring, int64_t groups, int64_t kept_groups,
                              bool renormalize, float scaling, const OptionalTensor& shared_gate,
                              const OptionalTensor& mlp_gate, const OptionalTensor& mlp_up,
                              const OptionalTensor& mlp_down, MOE_EXPERTS_PARAMETERS, bool w4a8,
                              bool weigh_inputs, bool batch_invariant) {
  Call call(weight, "weight");
  BlockParams p{};
  p.router = logits_params(call, x, weight, bias);
  p.router.batch_invariant = batch_invariant;
  const int64_t tokens = p.router.tokens;
  p.route = route_params(p.router.experts, correction_bias, top_k, scoring, groups, kept_groups,
                         renormalize, scaling);
  p.route.tokens = tokens;
  if (correction_bias) p.route.bias = call.input<float>(*correction_bias, "correction_bias");

  MoeParams& moe = p.moe;
  const int routed = describe_packed(moe, call, MOE_EXPERTS_ARGUMENTS, w4a8);
  require_shape(weight, "weight", {routed, hidden});
  moe.x = p.router.x, moe.dtype = p.router.x_dtype, moe.tokens = tokens;
  moe.batch_invariant = batch_invariant, moe.same_input &= !weigh_inputs;
  moe.routes.top_k = top_k, moe.routes.routed = routed, moe.routes.shared = shared;
  moe.routes.weigh_inputs = weigh_inputs;

  if (mlp_up) {
    require(mlp_down.is_initialized(), "float shared experts need a down projection");
    describe_floats(p.float_shared, call, mlp_gate, *mlp_up, *mlp_down, activation, limit);
    require_shape(*mlp_up, "up", {1, p.float_shared.intermediate(), hidden});
    require_rows(dense_group(tokens));
    p.has_float_shared = true, p.float_shared.batch_invariant = batch_invariant;
  }
  if (shared_gate) {
    require(shared > 0 || mlp_up, "shared_gate needs shared experts, but there are none");
    require_shape(*shared_gate, "shared_gate", {1, hidden});
    p.shared_gate_dtype = float_type(*shared_gate, "shared_gate");
    p.shared_gate = call.input(*shared_gate, "shared_gate");
  }

  Tensor out = call.output(x.shape(), x.dtype());
  moe.out = data_of(out);
  if (moe.out)
    call.run(p, block_on_cpu, [&](auto stream) {
      cuda::block(p, call.workspace(cuda::block_workspace_bytes(p)), stream);
    });
  return {out};
}

}  // namespace moe::binding
