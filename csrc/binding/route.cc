#include "binding/route.h"

#include "binding/operands.h"
#include "binding/ops.h"

namespace moe::binding {
namespace {

void require_experts(int64_t experts, const char* name) {
  require(experts > 0 && experts <= kMaxExperts, name, " must have 1 to ", kMaxExperts,
          " experts (the limit), but has ", experts);
}

int64_t experts_of(const Tensor& weight) {
  const Shape size = weight.shape();
  require(size.size() == 2, "weight must have shape [E, H], but has ", size);
  require_experts(size[0], "weight");
  return size[0];
}

Scoring scoring_named(const std::string& name) {
  if (name == "softmax") return Scoring::kSoftmax;
  if (name == "sigmoid") return Scoring::kSigmoid;
  if (name == "sqrtsoftplus") return Scoring::kSqrtSoftplus;
  fail("ValueError", "scoring must be 'softmax', 'sigmoid' or 'sqrtsoftplus', but is '", name, "'");
}

std::vector<Shape> logits_shapes(const Shape& x, const Shape& weight,
                                 const paddle::optional<Shape>&) {
  return {ending_in(x, 1, {weight[0]})};
}

std::vector<DataType> logits_dtypes(const DataType&, const DataType&,
                                    const paddle::optional<DataType>&) {
  return {DataType::FLOAT32};
}

std::vector<Shape> route_shapes(const Shape& logits, const paddle::optional<Shape>&, int64_t top_k,
                                const std::string&, int64_t, int64_t, bool, float) {
  return {ending_in(logits, 1, {top_k}), ending_in(logits, 1, {top_k})};
}

std::vector<DataType> route_dtypes(const DataType&, const paddle::optional<DataType>&) {
  return {DataType::INT32, DataType::FLOAT32};
}

std::vector<Shape> router_shapes(const Shape& x, const Shape&, const paddle::optional<Shape>&,
                                 const paddle::optional<Shape>&, int64_t top_k, const std::string&,
                                 int64_t, int64_t, bool, float, bool) {
  return {ending_in(x, 1, {top_k}), ending_in(x, 1, {top_k})};
}

std::vector<DataType> router_dtypes(const DataType&, const DataType&,
                                    const paddle::optional<DataType>&,
                                    const paddle::optional<DataType>&) {
  return {DataType::INT32, DataType::FLOAT32};
}

Tensor logits_of(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                 bool batch_invariant, bool route_follows) {
  Call call(weight, "weight");
  RouterLogitsParams p = logits_params(call, x, weight, bias);
  p.batch_invariant = batch_invariant, p.route_follows = route_follows;
  Tensor logits = call.empty(ending_in(x.shape(), 1, {p.experts}), DataType::FLOAT32);
  p.logits = data_of<float>(logits);
  if (p.tokens > 0)
    call.run(p, cpu::router_logits, [&](auto stream) { cuda::router_logits(p, stream); });
  return logits;
}

std::vector<Tensor> run_route(RouteParams p, const Tensor& logits, const OptionalTensor& bias) {
  Call call(logits, "logits");
  p.dtype = float_type(logits, "logits"), p.logits = call.input(logits, "logits");
  p.tokens = count_of(ending_in(logits.shape(), 1));
  if (bias && p.tokens > 0) p.bias = call.input<float>(*bias, "correction_bias");
  Tensor ids = call.empty(ending_in(logits.shape(), 1, {p.top_k}), DataType::INT32);
  Tensor weights = call.empty(ids.shape(), DataType::FLOAT32);
  p.ids = data_of<int32_t>(ids), p.weights = data_of<float>(weights);
  if (p.tokens > 0) call.run(p, cpu::route, [&](auto stream) { cuda::route(p, stream); });
  return {ids, weights};
}

}  // namespace

RouterLogitsParams logits_params(Call& call, const Tensor& x, const Tensor& weight,
                                 const OptionalTensor& bias) {
  const Shape size = weight.shape(), x_shape = shape_of(x, "x", 1, "[..., H]");
  const int64_t experts = experts_of(weight);
  require_width(size[1], "H");
  require_shape(x, "x", ending_in(x_shape, 1, {size[1]}));

  RouterLogitsParams p{};
  p.x_dtype = call.activation_type(x, "x"), p.weight_dtype = float_type(weight, "weight");
  p.x = call.input(x, "x"), p.weight = call.input(weight, "weight");
  p.bias = floats_of(call, bias, "bias", {experts});
  p.tokens = count_of(ending_in(x_shape, 1)), p.experts = experts, p.hidden = size[1];
  return p;
}

int64_t experts_in(const Tensor& logits) {
  const int64_t experts = shape_of(logits, "logits", 1, "[..., E]").back();
  require_experts(experts, "logits");
  return experts;
}

RouteParams route_params(int64_t experts, const OptionalTensor& bias, int64_t top_k,
                         const std::string& scoring, int64_t groups, int64_t kept_groups,
                         bool renormalize, float scaling) {
  require(groups > 0 && groups <= kMaxExpertGroups && experts % groups == 0,
          "n_group must divide the ", experts, " experts and be at most ", kMaxExpertGroups,
          " (the limit), but is ", groups);
  require(kept_groups > 0 && kept_groups <= groups, "topk_group must be 1 to n_group = ", groups,
          ", but is ", kept_groups);
  require(top_k <= kMaxTopK, "top_k is ", top_k, ", past the limit of ", kMaxTopK);
  const int64_t candidates = experts / groups * kept_groups;
  require(top_k > 0 && top_k <= candidates, "top_k must be 1 to ", candidates,
          ", the number of experts to choose from, but is ", top_k);
  if (bias) {
    require_dtype(*bias, "correction_bias", {DataType::FLOAT32});
    if (bias->shape() != Shape{1, experts}) require_shape(*bias, "correction_bias", {experts});
  }
  RouteParams p{};
  p.experts = experts, p.top_k = top_k, p.groups = groups, p.kept_groups = kept_groups;
  p.scoring = scoring_named(scoring), p.renormalize = renormalize, p.scaling = scaling;
  return p;
}

std::vector<Tensor> router_logits(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                                  bool batch_invariant) {
  return {logits_of(x, weight, bias, batch_invariant, false)};
}

std::vector<Tensor> route(const Tensor& logits, const OptionalTensor& bias, int64_t top_k,
                          const std::string& scoring, int64_t groups, int64_t kept_groups,
                          bool renormalize, float scaling) {
  const int64_t experts = experts_in(logits);
  return run_route(
      route_params(experts, bias, top_k, scoring, groups, kept_groups, renormalize, scaling),
      logits, bias);
}

std::vector<Tensor> router(const Tensor& x, const Tensor& weight, const OptionalTensor& bias,
                           const OptionalTensor& correction_bias, int64_t top_k,
                           const std::string& scoring, int64_t groups, int64_t kept_groups,
                           bool renormalize, float scaling, bool batch_invariant) {
  // Checked first: the logits' kernel triggers PDL, so a refusal must not leave it the last one.
  const RouteParams p = route_params(experts_of(weight), correction_bias, top_k, scoring, groups,
                                     kept_groups, renormalize, scaling);
  return run_route(p, logits_of(x, weight, bias, batch_invariant, true), correction_bias);
}

static std::vector<Tensor> router_logits_v1(const Tensor& x, const Tensor& weight,
                                            const OptionalTensor& bias) {
  return router_logits(x, weight, bias, false);
}

}  // namespace moe::binding

PD_BUILD_OP(moe_ops_router_logits_v2)
    .Inputs({"x", "weight", paddle::Optional("bias")})
    .Attrs({"batch_invariant: bool"})
    .Outputs({"logits"})
    .SetKernelFn(PD_KERNEL(moe::binding::router_logits))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::logits_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::logits_dtypes));

// Programs that were exported by release 1 hold this signature.
PD_BUILD_OP(moe_ops_router_logits)
    .Inputs({"x", "weight", paddle::Optional("bias")})
    .Outputs({"logits"})
    .SetKernelFn(PD_KERNEL(moe::binding::router_logits_v1))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::logits_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::logits_dtypes));

PD_BUILD_OP(moe_ops_route)
    .Inputs({"logits", paddle::Optional("correction_bias")})
    .Attrs({"top_k: int64_t", "scoring: std::string", "n_group: int64_t", "topk_group: int64_t",
            "renormalize: bool", "routed_scaling_factor: float"})
    .Outputs({"topk_ids", "topk_weights"})
    .SetKernelFn(PD_KERNEL(moe::binding::route))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::route_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::route_dtypes));

PD_BUILD_OP(moe_ops_router)
    .Inputs({"x", "weight", paddle::Optional("bias"), paddle::Optional("correction_bias")})
    .Attrs({"top_k: int64_t", "scoring: std::string", "n_group: int64_t", "topk_group: int64_t",
            "renormalize: bool", "routed_scaling_factor: float", "batch_invariant: bool"})
    .Outputs({"topk_ids", "topk_weights"})
    .SetKernelFn(PD_KERNEL(moe::binding::router))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::router_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::router_dtypes));
