#include "ops/elementwise.h"
#include "binding/operands.h"
#include "binding/ops.h"

namespace moe::binding {
namespace {

std::vector<Shape> first_shape(const Shape& x, const Shape&) { return {x}; }
std::vector<DataType> first_dtype(const DataType& x, const DataType&) { return {x}; }

// Sets what both operators' parameters have, and returns the output.
template <typename Params>
Tensor describe(Params& p, Call& call, const Tensor& x) {
  require_width(shape_of(x, "x", 1, "[..., K]").back(), "the last size of x");
  p.dtype = call.activation_type(x, "x"), p.x = call.input(x, "x");
  p.blocks = x.numel() / kBlockSize;
  Tensor out = call.empty(x.shape(), x.dtype());
  p.out = data_of(out);
  return out;
}

}  // namespace

std::vector<Tensor> add(const Tensor& x, const Tensor& y) {
  Call call(x, "x");
  require_dtype(y, "y", {x.dtype()});
  require_shape(y, "y", x.shape());
  AddParams p{};
  const Tensor out = describe(p, call, x);
  p.y = call.input(y, "y");
  if (p.blocks > 0) call.run(p, cpu::add, [&](auto stream) { cuda::add(p, stream); });
  return {out};
}

std::vector<Tensor> round_activations(const Tensor& x, const Tensor& input_scale) {
  Call call(input_scale, "input_scale");
  RoundParams p{};
  p.input_scale = floats_of(call, input_scale, "input_scale", {});
  const Tensor out = describe(p, call, x);
  if (p.blocks > 0)
    call.run(p, cpu::round_activations, [&](auto stream) { cuda::round_activations(p, stream); });
  return {out};
}

}  // namespace moe::binding

PD_BUILD_OP(moe_ops_add)
    .Inputs({"x", "y"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(moe::binding::add))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::first_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::first_dtype));

PD_BUILD_OP(moe_ops_round_activations)
    .Inputs({"x", "input_scale"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(moe::binding::round_activations))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::first_shape))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::first_dtype));
