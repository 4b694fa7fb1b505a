// Quantizing activations, and swizzling block scales.
#include "ops/rows.h"
#include "binding/operands.h"
#include "binding/ops.h"

namespace moe::binding {
namespace {

// The shape in which scales [..., rows, columns] are stored. An unknown size stays unknown.
Shape stored_shape(const Shape& scales, bool swizzled) {
  require(scales.size() >= 2, "scales must have shape [..., N, K / 16], but has ", scales);
  const ScaleLayout layout{scales.end()[-2], static_cast<int>(scales.back()), swizzled};
  return ending_in(scales, 2,
                   {layout.rows < 0 ? -1 : layout.padded_rows(),
                    layout.columns < 0 ? -1 : layout.padded_columns()});
}

std::vector<Shape> quantized_shapes(const Shape& x, const Shape&, const paddle::optional<Shape>&,
                                    bool silu_and_mul, bool, bool swizzled) {
  require(x.size() >= 2, "x must have shape [..., M, K], but has ", x);
  const int64_t k = scaled(x.back(), 1, silu_and_mul ? 2 : 1);
  return {ending_in(x, 1, {scaled(k, 1, 2)}),
          stored_shape(ending_in(x, 1, {scaled(k, 1, kBlockSize)}), swizzled)};
}

std::vector<DataType> quantized_dtypes(const DataType&, const DataType&,
                                       const paddle::optional<DataType>&) {
  return {DataType::UINT8, DataType::UINT8};
}

// `plain` is the shape of the side that is not swizzled.
Tensor move_scales(const Tensor& from, const Shape& plain, bool to_swizzled) {
  Call call(from, "scales");
  if (phi::SizeOf(from.dtype()) != 1)
    fail("TypeError", "scales must be float8_e4m3fn or uint8, but is ", from.dtype());
  require(plain.back() <= kMaxWidth / kBlockSize, "scales has ", plain.back(),
          " columns, past the limit of ", kMaxWidth / kBlockSize);
  require_shape(from, "scales", stored_shape(plain, !to_swizzled));
  Tensor to = call.empty(stored_shape(plain, to_swizzled), DataType::UINT8);
  const int64_t rows = plain.end()[-2];
  const int columns = plain.back();
  const SwizzleParams p{call.input<uint8_t>(from, "scales"),
                        data_of<uint8_t>(to),
                        count_of(ending_in(plain, 2)),
                        {rows, columns, !to_swizzled},
                        {rows, columns, to_swizzled}};
  if (p.size() > 0) call.run(p, cpu::swizzle, [&](auto stream) { cuda::swizzle(p, stream); });
  return to;
}

std::vector<Shape> swizzle_shapes(const Shape& scales) { return {stored_shape(scales, true)}; }

std::vector<Shape> unswizzle_shapes(const Shape& scales, int64_t rows, int64_t columns) {
  return {ending_in(scales, 2, {rows, columns})};
}

std::vector<DataType> byte_dtypes(const DataType&) { return {DataType::UINT8}; }

std::vector<Tensor> swizzle(const Tensor& scales) {
  return {move_scales(scales, shape_of(scales, "scales", 2, "[..., N, K / 16]"), true)};
}

std::vector<Tensor> unswizzle(const Tensor& scales, int64_t rows, int64_t columns) {
  require(rows >= 0 && rows <= kMaxRows && columns >= 0, "rows must be 0 to ", kMaxRows,
          " (the limit) and columns not negative, but they are ", rows, " and ", columns);
  return {move_scales(scales, ending_in(scales.shape(), 2, {rows, columns}), false)};
}

}  // namespace

std::vector<Tensor> quantize_rows(const Tensor& x, const Tensor& global,
                                  const OptionalTensor& masked_m, bool silu_and_mul, bool inverted,
                                  bool swizzled) {
  Call call(x.numel() > 0 ? x : global, "x");
  const Shape shape = shape_of(x, "x", 2, "[..., M, K]"), rows = ending_in(shape, 1);
  require_width(shape.back(), "the last size of x");
  const int64_t k = silu_and_mul ? shape.back() / 2 : shape.back();
  require_width(k, "half the last size of x");

  QuantizeRowsParams p{};
  p.dtype = float_type(x, "x"), p.x = call.input(x, "x");
  p.layout = {rows.back(), static_cast<int>(k / kBlockSize), swizzled};
  p.global = call.global_scale(global, "global_scale", rows);
  p.silu_and_mul = silu_and_mul, p.inverted = inverted;
  require(!masked_m || shape.size() == 3, "with masked_m, x must have shape [E, M, K], but has ",
          shape);
  p.groups = masked_m ? groups_of(call, Groups::kMasked, *masked_m, shape[0], shape[1])
                      : dense_group(count_of(rows));
  const std::vector<Shape> shapes =
      quantized_shapes(shape, {}, {}, silu_and_mul, inverted, swizzled);
  Tensor codes = call.empty(shapes[0], DataType::UINT8);
  Tensor scales = call.empty(shapes[1], DataType::UINT8);
  p.codes = data_of<BlockCodes>(codes), p.scales = data_of<uint8_t>(scales);
  if (p.groups.total_rows() > 0)
    call.run(p, cpu::quantize_rows, [&](auto stream) { cuda::quantize_rows(p, stream); });
  return {codes, scales};
}

}  // namespace moe::binding

PD_BUILD_OP(moe_ops_quantize_rows)
    .Inputs({"x", "global_scale", paddle::Optional("masked_m")})
    .Attrs({"silu_and_mul: bool", "inverted: bool", "swizzled: bool"})
    .Outputs({"codes", "scales"})
    .SetKernelFn(PD_KERNEL(moe::binding::quantize_rows))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::quantized_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::quantized_dtypes));

PD_BUILD_OP(moe_ops_swizzle)
    .Inputs({"scales"})
    .Outputs({"swizzled"})
    .SetKernelFn(PD_KERNEL(moe::binding::swizzle))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::swizzle_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::byte_dtypes));

PD_BUILD_OP(moe_ops_unswizzle)
    .Inputs({"swizzled"})
    .Attrs({"rows: int64_t", "columns: int64_t"})
    .Outputs({"scales"})
    .SetKernelFn(PD_KERNEL(moe::binding::unswizzle))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::unswizzle_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::byte_dtypes));
