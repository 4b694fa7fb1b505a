#include "ops/hash_route.h"

#include "binding/ops.h"
#include "binding/route.h"

namespace moe::binding {
namespace {

std::vector<Shape> shapes(const Shape& logits, const Shape&, const Shape& table, const std::string&,
                          bool, float) {
  const Shape routes = ending_in(logits, 1, {table.back()});
  return {routes, routes};
}

std::vector<DataType> dtypes(const DataType&, const DataType&, const DataType&) {
  return {DataType::INT32, DataType::FLOAT32};
}

}  // namespace

std::vector<Tensor> hash_route(const Tensor& logits, const Tensor& token_ids, const Tensor& table,
                               const std::string& scoring, bool renormalize, float scaling) {
  Call call(logits, "logits");
  const Shape tokens = ending_in(logits.shape(), 1), size = table.shape();
  require_dtype(token_ids, "token_ids", {DataType::INT32, DataType::INT64});
  require_shape(token_ids, "token_ids", tokens);
  require_dtype(table, "table", {DataType::INT32});
  require(size.size() == 2 && size[0] > 0,
          "table must have shape [V, top_k], with a row for each token id, but has ", size);

  HashRouteParams p{};
  RouteParams& r = p.route;
  r = route_params(experts_in(logits), paddle::none, size[1], scoring, 1, 1, renormalize, scaling);
  r.dtype = float_type(logits, "logits"), r.logits = call.input(logits, "logits");
  r.tokens = count_of(tokens);
  p.token_ids = call.input(token_ids, "token_ids");
  p.int64_ids = token_ids.dtype() == DataType::INT64;
  if (r.tokens > 0) p.table = call.input<int32_t>(table, "table");
  p.vocabulary = size[0];
  Tensor ids = call.empty(ending_in(logits.shape(), 1, {r.top_k}), DataType::INT32);
  Tensor weights = call.empty(ids.shape(), DataType::FLOAT32);
  r.ids = data_of<int32_t>(ids), r.weights = data_of<float>(weights);
  if (r.tokens > 0) call.run(p, cpu::hash_route, [&](auto stream) { cuda::hash_route(p, stream); });
  return {ids, weights};
}

}  // namespace moe::binding

PD_BUILD_OP(moe_ops_hash_route)
    .Inputs({"logits", "token_ids", "table"})
    .Attrs({"scoring: std::string", "renormalize: bool", "routed_scaling_factor: float"})
    .Outputs({"topk_ids", "topk_weights"})
    .SetKernelFn(PD_KERNEL(moe::binding::hash_route))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::dtypes));
