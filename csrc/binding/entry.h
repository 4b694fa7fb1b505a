// Makes an operator callable from Python.
#pragma once

#include <optional>

#include "binding/checks.h"
#include "paddle/utils/pybind.h"

namespace moe::binding {

// Paddle 2.6's caster for paddle::optional does not compile, so those arrive as std::optional.
template <typename T>
using FromPython =
    std::conditional_t<std::is_same_v<T, const OptionalTensor&>, const std::optional<Tensor>&, T>;

template <typename T>
const T& to_paddle(const T& value) {
  return value;
}

inline OptionalTensor to_paddle(const std::optional<Tensor>& tensor) {
  return tensor ? OptionalTensor(*tensor) : paddle::none;
}

template <typename... Args>
auto entry(std::vector<Tensor> (*op)(Args...)) {
  return [op](FromPython<Args>... args) { return op(to_paddle(args)...); };
}

}  // namespace moe::binding
