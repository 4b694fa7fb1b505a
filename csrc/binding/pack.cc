#include "ops/pack.h"
#include "binding/operands.h"

namespace moe::binding {
namespace {

Shape index_in(const Shape& shape, int64_t flat) {
  Shape index(shape.size());
  for (int axis = shape.size() - 1; axis >= 0; flat /= shape[axis--])
    index[axis] = flat % shape[axis];
  return index;
}

std::vector<Shape> pack_shapes(const Shape& codes, const Shape&, const paddle::optional<Shape>& odd,
                               const paddle::optional<Shape>&) {
  return {packed_shape(ending_in(codes, 2), (odd ? 2 : 1) * codes.end()[-2], 2 * codes.back())};
}

std::vector<DataType> pack_dtypes(const DataType&, const DataType&,
                                  const paddle::optional<DataType>&,
                                  const paddle::optional<DataType>&) {
  return {DataType::UINT8};
}

// A second matrix, if given, supplies the odd rows. `names` are for messages.
std::vector<Tensor> pack(const Tensor& codes, const Tensor& scales, const OptionalTensor& odd_codes,
                         const OptionalTensor& odd_scales, const std::vector<std::string>& names,
                         bool w4a8) {
  const int parts = odd_codes && odd_scales ? 2 : 1;
  Call call(codes, names.at(0));
  const Shape shape = nvfp4_shape(codes, scales, names[0] + ".");
  require_width(shape.end()[-2], "the number of rows of " + names[0]);
  require(count_of(shape) > 0, names[0], " must not be empty, but has shape ", shape);

  RepackParams p{};
  for (int part = 0; part < parts; ++part) {
    const Tensor &c = part ? *odd_codes : codes, &s = part ? *odd_scales : scales;
    const Shape own = nvfp4_shape(c, s, names.at(part) + ".");
    require(own == shape, names[part], " must have the shape of ", names[0], ", ", shape,
            ", but has ", own);
    p.codes[part] = call.input<BlockCodes>(c, names[part] + ".codes");
    p.scales[part] = call.input<uint8_t>(s, names[part] + ".scales");
  }
  p.matrices = count_of(ending_in(shape, 2));
  p.parts = parts, p.rows = shape.end()[-2], p.k = shape.back(), p.w4a8 = w4a8;
  Tensor tiles =
      call.empty(packed_shape(ending_in(shape, 2), parts * p.rows, p.k), DataType::UINT8);
  p.tiles = data_of<packed::Tile>(tiles);
  pack_or_refuse(call, p, names, scales.shape());
  return {tiles};
}

std::vector<Shape> unpack_shapes(const Shape& tiles, int64_t rows, int64_t k, int64_t, int64_t,
                                 bool) {
  return {ending_in(tiles, 3, {rows, k / 2}), ending_in(tiles, 3, {rows, k / kBlockSize})};
}

std::vector<DataType> unpack_dtypes(const DataType&) { return {DataType::UINT8, DataType::UINT8}; }

// Gives back one of the `parts` matrices whose rows alternate in `tiles`.
std::vector<Tensor> unpack(const Tensor& tiles, int64_t rows, int64_t k, int64_t parts,
                           int64_t part, bool w4a8) {
  Call call(tiles, "the packed weight");
  require_width(rows, "N");
  require_width(k, "K");
  require(part >= 0 && part < parts && parts <= 2, "there is no part ", part, " of ", parts);
  const Shape matrices = ending_in(tiles.shape(), 3);
  RepackParams p{};
  p.tiles = tiles_of(call, tiles, "the packed weight", matrices, parts * rows, k);

  const std::vector<Shape> shapes = unpack_shapes(tiles.shape(), rows, k, parts, part, w4a8);
  Tensor codes = call.empty(shapes[0], DataType::UINT8);
  Tensor scales = call.empty(shapes[1], DataType::UINT8);
  p.codes[part] = data_of<BlockCodes>(codes);
  p.scales[part] = data_of<uint8_t>(scales);
  p.matrices = count_of(matrices);
  p.parts = parts, p.rows = rows, p.k = k, p.w4a8 = w4a8;
  if (p.matrices > 0) call.run(p, cpu::unpack, [&](auto stream) { cuda::unpack(p, stream); });
  return {codes, scales};
}

std::vector<Tensor> pack_v1(const Tensor& codes, const Tensor& scales,
                            const OptionalTensor& odd_codes, const OptionalTensor& odd_scales,
                            const std::vector<std::string>& names) {
  return pack(codes, scales, odd_codes, odd_scales, names, false);
}

std::vector<Tensor> unpack_v1(const Tensor& tiles, int64_t rows, int64_t k, int64_t parts,
                              int64_t part) {
  return unpack(tiles, rows, k, parts, part, false);
}

std::vector<Shape> unpack_v1_shapes(const Shape& tiles, int64_t rows, int64_t k, int64_t parts,
                                    int64_t part) {
  return unpack_shapes(tiles, rows, k, parts, part, false);
}

}  // namespace

void pack_or_refuse(Call& call, const RepackParams& p, const std::vector<std::string>& names,
                    const Shape& blocks) {
  ScaleId invalid;
  call.run([&] { invalid = cpu::pack(p); },
           [&](auto stream) {
             invalid =
                 cuda::pack(p, static_cast<ScaleId*>(call.workspace(sizeof(ScaleId))), stream);
           });
  if (invalid != kNoScale)
    fail("ValueError", names[invalid % 2], " has a NaN or negative block scale, at ",
         index_in(blocks, invalid / 2));
}

}  // namespace moe::binding

PD_BUILD_OP(moe_ops_pack_v2)
    .Inputs({"codes", "scales", paddle::Optional("odd_codes"), paddle::Optional("odd_scales")})
    .Attrs({"names: std::vector<std::string>", "w4a8: bool"})
    .Outputs({"tiles"})
    .SetKernelFn(PD_KERNEL(moe::binding::pack))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::pack_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::pack_dtypes));

PD_BUILD_OP(moe_ops_unpack_v2)
    .Inputs({"tiles"})
    .Attrs({"rows: int64_t", "k: int64_t", "parts: int64_t", "part: int64_t", "w4a8: bool"})
    .Outputs({"codes", "scales"})
    .SetKernelFn(PD_KERNEL(moe::binding::unpack))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::unpack_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::unpack_dtypes));

// Programs that were exported by release 1 hold these signatures.

PD_BUILD_OP(moe_ops_pack)
    .Inputs({"codes", "scales", paddle::Optional("odd_codes"), paddle::Optional("odd_scales")})
    .Attrs({"names: std::vector<std::string>"})
    .Outputs({"units"})
    .SetKernelFn(PD_KERNEL(moe::binding::pack_v1))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::pack_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::pack_dtypes));

PD_BUILD_OP(moe_ops_unpack)
    .Inputs({"units"})
    .Attrs({"rows: int64_t", "k: int64_t", "parts: int64_t", "part: int64_t"})
    .Outputs({"codes", "scales"})
    .SetKernelFn(PD_KERNEL(moe::binding::unpack_v1))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::unpack_v1_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::unpack_dtypes));
