// Changing weights where they lie, so that captured graphs keep reading them. These have only
// direct entries: the op registry would copy a strided target, and the write would be lost.
#include "binding/call.h"
#include "binding/ops.h"

namespace moe::binding {
namespace {

struct Copy {
  char* to;
  const char* from;
  size_t bytes;
};

// Checks one write, and appends its copies: one for each run of consecutive rows.
void plan_write(Call& call, const Tensor& target, const Tensor& source, const Shape& rows,
                std::vector<Copy>& copies) {
  Shape shape = target.shape();
  if (!rows.empty()) {
    require(!shape.empty(), "a scalar has no rows to write");
    for (const int64_t row : rows)
      require(row >= 0 && row < shape[0], "there is no row ", row, " of ", shape[0]);
    shape[0] = rows.size();
  }
  require_dtype(source, "the new value", {target.dtype()});
  require_shape(source, "the new value", shape);
  const size_t bytes = source.numel() * phi::SizeOf(source.dtype());
  if (bytes == 0) return;

  // Not through Call::input, which would copy an unaligned target.
  char* const to = static_cast<char*>(const_cast<void*>(target.data()));
  const char* const from = call.input<char>(source, "the new value");
  if (rows.empty()) return copies.push_back({to, from, bytes});
  const size_t row_bytes = bytes / rows.size();
  for (size_t i = 0; i < rows.size(); ++i) {
    if (i > 0 && rows[i] == rows[i - 1] + 1)
      copies.back().bytes += row_bytes;
    else
      copies.push_back({to + rows[i] * row_bytes, from + i * row_bytes, row_bytes});
  }
}

}  // namespace

std::vector<Tensor> overwrite(const std::vector<Tensor>& targets,
                              const std::vector<Tensor>& sources, const std::vector<Shape>& rows) {
  require(sources.size() == targets.size() && rows.size() == targets.size(),
          "each target needs a source and a list of rows");
  if (targets.empty()) return {};
  Call call(targets[0], "the weights");
  std::vector<Copy> copies;
  for (size_t i = 0; i < targets.size(); ++i) {
    require(targets[i].initialized(), "the weights hold no data");
    require(targets[i].place() == targets[0].place(), "the weights must be on one device");
    plan_write(call, targets[i], sources[i], rows[i], copies);
  }
  for (const Copy& copy : copies) call.copy(copy.to, copy.from, copy.bytes);
  return {};
}

std::vector<Tensor> empty_like(const Tensor& like, const Shape& shape) {
  return {Call(like, "like").empty(shape, like.dtype())};
}

}  // namespace moe::binding
