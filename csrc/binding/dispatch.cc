#include "binding/dispatch.h"

#include "binding/operands.h"
#include "ops/dispatch.h"

namespace moe::binding {
namespace {

using Shapes = std::vector<Shape>;
using DataTypes = std::vector<DataType>;

int values_in_chunk(DataType dtype) { return sizeof(Chunk) / phi::SizeOf(dtype); }

int require_count(int64_t count, const char* what, int64_t least, int64_t most) {
  require(count >= least && count <= most, "there must be ", least, " to ", most, " ", what,
          " (the limit), but there are ", count);
  return count;
}

int rows_of(const Shape& shape) {
  return require_count(count_of(ending_in(shape, 1)), "rows", 0, kMaxRows);
}

int top_k_of(const Tensor& t, const char* name) {
  const int64_t top_k = shape_of(t, name, 1, "[T, k]").back();
  require(top_k > 0 && top_k <= kMaxTopK, name, " must have 1 to ", kMaxTopK,
          " columns (the limit), but has ", top_k);
  return top_k;
}

const int32_t* ints_of(Call& call, const Tensor& t, const char* name, const Shape& shape) {
  require_dtype(t, name, {DataType::INT32});
  require_shape(t, name, shape);
  return call.input<int32_t>(t, name);
}

// All but the weights.
Choices choices_by_rank(Call& call, const Tensor& ids, int64_t experts, int64_t ranks) {
  require_dtype(ids, "topk_ids", {DataType::INT32, DataType::INT64});
  Choices choices{};
  choices.stride = choices.top_k = top_k_of(ids, "topk_ids");
  choices.ids = call.input(ids, "topk_ids"), choices.int64_ids = ids.dtype() == DataType::INT64;
  choices.bins = require_count(ranks, "ranks", 1, kMaxRanks);
  choices.experts = require_count(experts, "experts", ranks, ranks * kMaxExperts);
  return choices;
}

// Returns positions, of the given shape, and counts.
std::vector<Tensor> sort(Call& call, const Choices& choices, const Shape& shape) {
  const int rows = rows_of(shape);
  Tensor positions = call.empty(shape, DataType::INT32);
  Tensor counts = call.empty({choices.bins}, DataType::INT32);
  const SortTokensParams p{choices, rows, data_of<int32_t>(positions), data_of<int32_t>(counts)};
  call.run(p, cpu::sort_tokens, [&](auto stream) { cuda::sort_tokens(p, stream); });
  return {positions, counts};
}

std::vector<Tensor> unpack(const Tensor& messages, int64_t experts, int64_t top_k, bool to_slabs) {
  Call call(messages, "messages");
  call.activation_type(messages, "messages");
  const Shape shape = messages.shape();
  require(shape.size() == 2 && shape[0] > 0, "messages must be a matrix with rows, but has shape ",
          shape);
  UnpackTokensParams p{};
  p.top_k = require_count(top_k, "choices", 1, kMaxTopK), p.rows = rows_of(shape);
  const int bins = require_count(experts, "experts", 1, kMaxExperts);
  const int values = values_in_chunk(messages.dtype());
  const int64_t hidden = shape[1] - route_chunks(top_k) * values;
  require_width(hidden, "H");
  p.from = call.input<Chunk>(messages, "messages");
  p.from_stride = shape[1] / values, p.chunks = p.to_stride = hidden / values;
  const auto* ids = reinterpret_cast<const int32_t*>(p.from + p.chunks);
  p.choices = {ids,
               reinterpret_cast<const float*>(ids + top_k),
               p.from_stride * int64_t{sizeof(Chunk) / sizeof(*ids)},
               false,
               p.top_k,
               bins,
               bins};

  const Shape routes{p.rows, top_k};
  const Shape slots = to_slabs ? Shape{experts, p.rows, hidden} : Shape{p.rows, hidden};
  require_count(count_of(ending_in(slots, 1)), "rows in all the experts' slabs", 1, kMaxRows);
  std::vector<Tensor> outputs{call.empty(slots, messages.dtype()),
                              call.empty(routes, DataType::INT32),
                              call.empty(routes, DataType::FLOAT32)};
  p.to = data_of<Chunk>(outputs[0]);
  p.indices = data_of<int32_t>(outputs[1]), p.weights = data_of<float>(outputs[2]);
  std::vector<Tensor> sorted;
  if (to_slabs) {
    sorted = sort(call, p.choices, routes);
    p.positions = data_of<int32_t>(sorted[0]);
    outputs.push_back(sorted[1]);
  }
  call.run(p, cpu::unpack_tokens, [&](auto stream) { cuda::unpack_tokens(p, stream); });
  return outputs;
}

Shapes sort_shapes(const Shape& ids, const Shape&, int64_t, int64_t ranks) {
  return {ids, {ranks}};
}
// A message's width depends on the dtype, which shape inference is not told.
Shapes pack_shapes(const Shape&, const Shape& ids, const Shape&, const Shape&, const Shape&) {
  return {{-1, -1}, ids};
}
Shapes unpack_shapes(const Shape& messages, int64_t, int64_t top_k) {
  const int64_t rows = messages.at(0);
  return {{rows, -1}, {rows, top_k}, {rows, top_k}};
}
Shapes spread_shapes(const Shape& messages, int64_t experts, int64_t top_k) {
  const int64_t rows = messages.at(0);
  return {{experts, rows, -1}, {rows, top_k}, {rows, top_k}, {experts}};
}
Shapes sum_shapes(const Shape& parts, const Shape& slots, const paddle::optional<Shape>&,
                  const paddle::optional<Shape>&, bool) {
  return {ending_in(slots, 1, {parts.empty() ? -1 : parts.back()})};
}
Shapes empty_shapes(const Shape& like, int64_t rows) {
  require(!like.empty() && rows > 0, "like must have an axis and rows be positive, but they are ",
          like, " and ", rows);
  Shape shape = like;
  shape[0] = rows;
  return {shape};
}

DataTypes sort_dtypes(const DataType&, const DataType&) {
  return {DataType::INT32, DataType::INT32};
}

// The first output is like the first input.
template <DataType... kRest>
DataTypes dtypes(const DataTypes& inputs, const std::vector<DataTypes>&, const Attributes&) {
  return {inputs[0], kRest...};
}

}  // namespace

std::vector<Tensor> sort_tokens(const Tensor& ids, const Tensor& beside, int64_t experts,
                                int64_t ranks) {
  Call call(beside, "experts");
  return sort(call, choices_by_rank(call, ids, experts, ranks), ids.shape());
}

std::vector<Tensor> pack_tokens(const Tensor& x, const Tensor& ids, const Tensor& weights,
                                const Tensor& positions, const Tensor& counts, int64_t experts,
                                const Shape& sizes) {
  Call call(counts, "experts");
  call.activation_type(x, "x");
  const Shape shape = shape_of(x, "x", 1, "[T, H]");
  require_width(shape.back(), "H");
  const int ranks = sizes.size(), values = values_in_chunk(x.dtype());

  PackTokensParams p{};
  p.choices = choices_by_rank(call, ids, experts, ranks);
  p.top_k = p.choices.top_k, p.tokens = rows_of(shape), p.rows = p.tokens + ranks;
  const Shape routes = ending_in(shape, 1, {p.top_k});
  require_shape(ids, "topk_ids", routes);
  p.choices.weights_dtype = float_type(weights, "topk_weights");
  require_shape(weights, "topk_weights", routes);
  p.choices.weights = call.input(weights, "topk_weights");
  p.positions = ints_of(call, positions, "positions", routes);
  p.counts = ints_of(call, counts, "counts", {ranks});
  for (int rank = 0; rank < ranks; ++rank) {
    const int64_t size = require_count(sizes[rank], "messages for a rank", 1, kMaxRows);
    p.starts[rank + 1] = require_count(p.starts[rank] + size, "messages", 1, kMaxRows);
  }
  p.from = call.input<Chunk>(x, "x");
  p.chunks = p.from_stride = shape.back() / values;
  p.to_stride = p.chunks + route_chunks(p.top_k);

  Tensor messages = call.empty({p.starts[ranks], p.to_stride * values}, x.dtype());
  Tensor slots = call.empty(routes, DataType::INT32);
  p.to = data_of<Chunk>(messages), p.slots = data_of<int32_t>(slots);
  call.run(p, cpu::pack_tokens, [&](auto stream) { cuda::pack_tokens(p, stream); });
  return {messages, slots};
}

std::vector<Tensor> unpack_tokens(const Tensor& messages, int64_t experts, int64_t top_k) {
  return unpack(messages, experts, top_k, false);
}

std::vector<Tensor> spread_tokens(const Tensor& messages, int64_t experts, int64_t top_k) {
  return unpack(messages, experts, top_k, true);
}

std::vector<Tensor> sum_tokens(const Tensor& parts, const Tensor& slots,
                               const OptionalTensor& weights, const OptionalTensor& addend,
                               bool skip_padding) {
  Call call(parts, "parts");
  const int64_t hidden = shape_of(parts, "parts", 2, "[..., R, H]").back();
  require_width(hidden, "H");
  const Shape routes = slots.shape(), shape = ending_in(routes, 1, {hidden});

  SumTokensParams p{};
  p.dtype = float_type(parts, "parts"), p.parts = call.input<Chunk>(parts, "parts");
  p.capacity = rows_of(parts.shape()), p.chunks = hidden / values_in_chunk(parts.dtype());
  p.top_k = top_k_of(slots, "slots"), p.rows = rows_of(routes), p.skip_padding = skip_padding;
  p.slots = ints_of(call, slots, "slots", routes);
  p.weights = floats_of(call, weights, "weights", routes);
  if (addend) {
    require_dtype(*addend, "addend", {parts.dtype()});
    require_shape(*addend, "addend", shape);
    p.addend = call.input<Chunk>(*addend, "addend");
  }
  Tensor out = call.empty(shape, parts.dtype());
  p.out = data_of<Chunk>(out);
  if (p.rows > 0) call.run(p, cpu::sum_tokens, [&](auto stream) { cuda::sum_tokens(p, stream); });
  return {out};
}

std::vector<Tensor> empty_rows(const Tensor& like, int64_t rows) {
  return {Call(like, "like").empty(empty_shapes(like.shape(), rows)[0], like.dtype())};
}

bool is_capturing(const Tensor& beside) {
  bool capturing = false;
  Call(beside, "beside").run([] {}, [&](auto stream) { capturing = cuda::is_capturing(stream); });
  return capturing;
}

}  // namespace moe::binding

using moe::binding::dtypes;
using paddle::DataType;

PD_BUILD_OP(moe_ops_sort_tokens)
    .Inputs({"topk_ids", "beside"})
    .Attrs({"experts: int64_t", "ranks: int64_t"})
    .Outputs({"positions", "counts"})
    .SetKernelFn(PD_KERNEL(moe::binding::sort_tokens))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::sort_shapes))
    .SetInferDtypeFn(PD_INFER_DTYPE(moe::binding::sort_dtypes));

PD_BUILD_OP(moe_ops_pack_tokens)
    .Inputs({"x", "topk_ids", "topk_weights", "positions", "counts"})
    .Attrs({"experts: int64_t", "sizes: std::vector<int64_t>"})
    .Outputs({"messages", "slots"})
    .SetKernelFn(PD_KERNEL(moe::binding::pack_tokens))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::pack_shapes))
    .SetInferDtypeFn(dtypes<DataType::INT32>);

PD_BUILD_OP(moe_ops_unpack_tokens)
    .Inputs({"messages"})
    .Attrs({"experts: int64_t", "top_k: int64_t"})
    .Outputs({"x", "topk_ids", "topk_weights"})
    .SetKernelFn(PD_KERNEL(moe::binding::unpack_tokens))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::unpack_shapes))
    .SetInferDtypeFn(dtypes<DataType::INT32, DataType::FLOAT32>);

PD_BUILD_OP(moe_ops_spread_tokens)
    .Inputs({"messages"})
    .Attrs({"experts: int64_t", "top_k: int64_t"})
    .Outputs({"x", "slots", "weights", "masked_m"})
    .SetKernelFn(PD_KERNEL(moe::binding::spread_tokens))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::spread_shapes))
    .SetInferDtypeFn(dtypes<DataType::INT32, DataType::FLOAT32, DataType::INT32>);

PD_BUILD_OP(moe_ops_sum_tokens)
    .Inputs({"parts", "slots", paddle::Optional("weights"), paddle::Optional("addend")})
    .Attrs({"skip_padding: bool"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(moe::binding::sum_tokens))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::sum_shapes))
    .SetInferDtypeFn(dtypes<>);

PD_BUILD_OP(moe_ops_empty_rows)
    .Inputs({"like"})
    .Attrs({"rows: int64_t"})
    .Outputs({"out"})
    .SetKernelFn(PD_KERNEL(moe::binding::empty_rows))
    .SetInferShapeFn(PD_INFER_SHAPE(moe::binding::empty_shapes))
    .SetInferDtypeFn(dtypes<>);
