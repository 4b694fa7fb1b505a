// Arrays of float32, and from and to those of any float type.
#pragma once

#include <algorithm>
#include <vector>

#include "common/numbers.h"

namespace moe::cpu {

inline std::vector<float> widen(const void* values, DType dtype, int64_t first, int64_t count) {
  std::vector<float> wide(count);
  with_type(dtype, [&](auto type) {
    const auto* from = static_cast<const decltype(type)*>(values) + first;
    std::transform(from, from + count, wide.begin(), [](auto value) { return to_float(value); });
  });
  return wide;
}

inline void narrow(const float* wide, int64_t count, void* values, DType dtype, int64_t first) {
  with_type(dtype, [&](auto type) {
    using T = decltype(type);
    std::transform(wide, wide + count, static_cast<T*>(values) + first, from_float<T>);
  });
}

// `count` is a multiple of 16.
float dot(const float* a, const float* b, int count);

}  // namespace moe::cpu
