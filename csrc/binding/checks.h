// Checking arguments, and telling Python what was wrong with them.
#pragma once

#include <algorithm>
#include <sstream>
#include <string>
#include <vector>

#include "common/limits.h"
#include "formats/nvfp4.h"
#include "paddle/common/ddim.h"
#include "paddle/phi/api/all.h"

#if MOE_PADDLE_MAJOR >= 3
#include "paddle/common/enforce.h"
#endif

namespace moe::binding {

using paddle::DataType;
using paddle::Tensor;
using OptionalTensor = paddle::optional<Tensor>;
using Shape = std::vector<int64_t>;
using Attributes = std::vector<paddle::any>;

inline std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (size_t i = 0; i < shape.size(); ++i) out << (i ? ", " : "") << shape[i];
  return out << ']';
}

// `kind` names a Python exception. Paddle 2.6 has no way to raise TypeError from an op, and some
// standard exceptions abort the process, so the kind travels in the text and _native.py reads it.
template <typename... Parts>
[[noreturn]] void fail(const char* kind, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
#if MOE_PADDLE_MAJOR >= 3
  // The static executor aborts on PD_THROW's exception.
  PADDLE_THROW(common::errors::External("paddle_moe_ops %s: %s\n", kind, message.str()));
#else
  PD_THROW("paddle_moe_ops ", kind, ": ", message.str(), "\n");
#endif
}

template <typename... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail("ValueError", parts...);
}

inline void require_dtype(const Tensor& t, const std::string& name,
                          std::initializer_list<DataType> allowed) {
  for (const DataType dtype : allowed)
    if (t.dtype() == dtype) return;
  std::ostringstream list;
  for (const DataType& dtype : allowed) list << (&dtype == allowed.begin() ? "" : " or ") << dtype;
  fail("TypeError", name, " must be ", list.str(), ", but is ", t.dtype());
}

inline DType float_type(const Tensor& t, const std::string& name) {
  require_dtype(t, name, {DataType::BFLOAT16, DataType::FLOAT16, DataType::FLOAT32});
  return t.dtype() == DataType::FLOAT32    ? DType::kFloat32
         : t.dtype() == DataType::BFLOAT16 ? DType::kBFloat16
                                           : DType::kFloat16;
}

inline DataType float_type_named(const std::string& dtype) {
  if (dtype == "float32") return DataType::FLOAT32;
  if (dtype == "bfloat16") return DataType::BFLOAT16;
  if (dtype == "float16") return DataType::FLOAT16;
  fail("TypeError", "dtype must be float32, bfloat16 or float16, but is ", dtype);
}

inline void require_shape(const Tensor& t, const std::string& name, const Shape& expected) {
  // Tensor::shape() allocates, so only the message uses it.
  const auto& dims = t.dims();
  if (dims.size() != static_cast<int>(expected.size()) ||
      !std::equal(expected.begin(), expected.end(), dims.Get()))
    fail("ValueError", name, " must have shape ", expected, ", but has ", t.shape());
}

// Returns the shape, which must have at least `rank` axes. `form` describes them.
inline Shape shape_of(const Tensor& t, const std::string& name, size_t rank, const char* form) {
  Shape shape = t.shape();
  require(shape.size() >= rank, name, " must have shape ", form, ", but has ", shape);
  return shape;
}

inline void require_width(int64_t width, const std::string& name) {
  require(width > 0 && width % kBlockSize == 0, name, " must be a positive multiple of ",
          kBlockSize, ", but is ", width);
  require(width <= kMaxWidth, name, " is ", width, ", past the limit of ", kMaxWidth);
}

// `shape` with its last `axes` replaced by `tail`.
inline Shape ending_in(Shape shape, size_t axes, const Shape& tail = {}) {
  shape.resize(shape.size() - std::min(axes, shape.size()));
  shape.insert(shape.end(), tail.begin(), tail.end());
  return shape;
}

// An unknown size stays unknown.
inline int64_t scaled(int64_t size, int times, int over) {
  return size < 0 ? size : size * times / over;
}

// Checks codes and block scales against each other, and returns the shape [..., N, K] they encode.
inline Shape nvfp4_shape(const Tensor& codes, const Tensor& scales, const std::string& prefix) {
  require_dtype(codes, prefix + "codes", {DataType::UINT8});
  require_dtype(scales, prefix + "scales", {DataType::UINT8});
  const Shape shape = shape_of(codes, prefix + "codes", 2, "[..., N, K / 2]");
  const int64_t k = 2 * shape.back();
  require_width(k, "K, twice the last size of " + prefix + "codes,");
  require_shape(scales, prefix + "scales", ending_in(shape, 1, {k / kBlockSize}));
  return ending_in(shape, 1, {k});
}

inline int64_t count_of(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

}  // namespace moe::binding
