// Paddle's fused_partial_rope, and its gradient.
#include "binding/call.h"
#include "binding/ops.h"
#include "binding/rope_checks.h"

namespace moe::binding {
namespace {

Tensor rotate(RopeForm form, const Tensor& x, const Tensor& cos, const Tensor& sin) {
  Call call(x, "x");
  RopeParams p{};
  p.form = form, p.dtype = p.table_dtype = float_type(x, "x");
  require_dtype(cos, "cos", {x.dtype()});
  require_dtype(sin, "sin", {x.dtype()});
  const Shape shape = x.shape();
  require(shape.size() == 4, "x must have shape [B, S, H, D], but has ", shape);
  const int64_t tokens = shape[0] * shape[1], heads = shape[2], head_dim = shape[3];
  const int64_t rotary = shape_of(cos, "cos", 4, "[1, S, 1, P]").back();
  require_shape(cos, "cos", {1, shape[1], 1, rotary});
  require_shape(sin, "sin", cos.shape());
  require_rotary(rotary, "cos");
  require(rotary <= head_dim, "P, the last size of cos, must be at most D = ", head_dim,
          ", but is ", rotary);
  require(head_dim <= kMaxWidth, "D is ", head_dim, ", past the limit of ", kMaxWidth);
  require_head_count(tokens * heads);

  Tensor out = call.empty(shape, x.dtype());
  if (x.numel() == 0) return out;
  p.x = {call.input(x, "x"), out.data(), heads * head_dim, static_cast<int>(head_dim),
         static_cast<int>(heads)};
  p.tokens = tokens, p.copied = head_dim - rotary, p.rotary = rotary;
  p.cos = call.input(cos, "cos"), p.sin = call.input(sin, "sin"), p.table_rows = shape[1];
  call.run(p, cpu::partial_rope, [&](auto stream) { cuda::partial_rope(p, stream); });
  return out;
}

std::vector<Tensor> partial_rope(const Tensor& x, const Tensor& cos, const Tensor& sin) {
  return {rotate(RopeForm::kForward, x, cos, sin)};
}

std::vector<Shape> rope_shapes(const Shape& x, const Shape&, const Shape&) { return {x}; }

std::vector<DataType> rope_dtypes(const DataType& x, const DataType&, const DataType&) {
  return {x};
}

}  // namespace

std::vector<Tensor> partial_rope_grad(const Tensor& out_grad, const Tensor& cos,
                                      const Tensor& sin) {
  return {rotate(RopeForm::kBackward, out_grad, cos, sin)};
}

}  // namespace moe::binding

PD_BUILD_OP(moe_ops_partial_rope)
    .Inputs({"x", "cos", "sin"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(moe::binding::partial_rope))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::rope_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::rope_dtypes));

// x is no input here, so autograd does not keep it alive.
PD_BUILD_GRAD_OP(moe_ops_partial_rope)
    .Inputs({paddle::Grad("out"), "cos", "sin"})
    .Outputs({paddle::Grad("x")})
    .SetKernelFn(PD_KERNEL(moe::binding::partial_rope_grad))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::rope_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::rope_dtypes));
