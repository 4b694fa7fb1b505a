#include "binding/call.h"
#include "binding/ops.h"

namespace moe::binding {
namespace {

using OptionalShape = paddle::optional<Shape>;

std::vector<Shape> fused_moe_shapes(const Shape& x, const Shape&, const Shape&, const Shape&,
                                    const Shape&, const OptionalShape&, const Shape&,
                                    const Shape&) {
  return {x};
}

std::vector<DataType> fused_moe_dtypes(const DataType& x, const DataType&, const DataType&,
                                       const DataType&, const DataType&,
                                       const paddle::optional<DataType>&, const DataType&,
                                       const DataType&) {
  return {x};
}

Routes routes_of(Call& call, const Shape& x, const Tensor& ids, const Tensor& weights) {
  require_dtype(ids, "topk_ids", {DataType::INT32, DataType::INT64});
  require_dtype(weights, "topk_weights", {DataType::FLOAT32});
  const int64_t top_k = shape_of(ids, "topk_ids", 1, "[T, k]").back();
  require(top_k > 0 && top_k <= kMaxTopK, "topk_ids must have 1 to ", kMaxTopK,
          " columns (the limit), but has ", top_k);
  const Shape shape = ending_in(x, 1, {top_k});
  require_shape(ids, "topk_ids", shape);
  require_shape(weights, "topk_weights", shape);
  Routes routes{};
  routes.ids = call.input(ids, "topk_ids");
  routes.weights = call.input<float>(weights, "topk_weights");
  routes.wide_ids = ids.dtype() == DataType::INT64;
  routes.top_k = top_k;
  return routes;
}

const packed::Unit* units_of(Call& call, const Tensor& units, int64_t experts, int rows, int k) {
  require_dtype(units, "experts", {DataType::UINT8});
  require_shape(units, "experts", packed_shape({experts}, rows, k));
  return call.input<packed::Unit>(units, "experts");
}

}  // namespace

std::vector<Tensor> fused_moe(const Tensor& x, const Tensor& ids, const Tensor& weights,
                              const Tensor& gate_up, const Tensor& down,
                              const OptionalTensor& gate_scale, const Tensor& up_scale,
                              const Tensor& down_scale, int64_t hidden, int64_t intermediate,
                              int64_t shared, int64_t layout, int64_t expert_offset) {
  require(layout == packed::kVersion, "experts were packed in layout ", layout,
          ", but this release reads layout ", packed::kVersion, ": pack or export them again");
  Call call(gate_up, "experts");
  require_width(hidden, "H");
  require_width(intermediate, "I");
  const int64_t experts = shape_of(gate_up, "experts", 4, "[E, ...]")[0], routed = experts - shared;
  require(routed > 0 && routed <= kMaxExperts, "experts must hold 1 to ", kMaxExperts,
          " routed experts (the limit), but holds ", routed);
  require(shared >= 0 && shared <= kMaxSharedExperts, "experts may hold ", kMaxSharedExperts,
          " shared experts (the limit), but holds ", shared);
  require(expert_offset >= 0, "expert_offset must not be negative, but is ", expert_offset);
  const Shape shape = shape_of(x, "x", 1, "[T, H]");
  require_shape(x, "x", ending_in(shape, 1, {hidden}));

  MoeParams p{};
  p.dtype = call.activation_type(x, "x"), p.x = call.input(x, "x");
  p.tokens = x.numel() / hidden, p.hidden = hidden, p.intermediate = intermediate;
  p.routes = routes_of(call, shape, ids, weights);
  p.routes.routed = routed, p.routes.shared = shared, p.routes.expert_offset = expert_offset;
  p.gated = gate_scale.is_initialized();
  p.gate_up = units_of(call, gate_up, experts, p.gate_up_rows(), hidden);
  p.down = units_of(call, down, experts, hidden, intermediate);
  if (p.gated) p.gate_scale = call.global_scale(*gate_scale, "gate scale", {experts, intermediate});
  p.up_scale = call.global_scale(up_scale, "up scale", {experts, intermediate});
  p.down_scale = call.global_scale(down_scale, "down scale", {experts, hidden});
  Tensor out = call.empty(shape, x.dtype());
  p.out = data_of(out);
  if (p.tokens > 0)
    call.run(p, cpu::fused_moe, [&](auto stream) {
      cuda::fused_moe(p, call.scratch(cuda::fused_moe_scratch_bytes(p)), stream);
    });
  return {out};
}

}  // namespace moe::binding

PD_BUILD_OP(moe_ops_fused_moe)
    .Inputs({"x", "topk_ids", "topk_weights", "gate_up", "down", paddle::Optional("gate_scale"),
             "up_scale", "down_scale"})
    .Attrs({"hidden: int64_t", "intermediate: int64_t", "shared: int64_t", "layout: int64_t",
            "expert_offset: int64_t"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(moe::binding::fused_moe))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::fused_moe_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::fused_moe_dtypes));
