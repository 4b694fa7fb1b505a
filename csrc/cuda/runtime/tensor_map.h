// TMA descriptors. Including this needs no CUDA header.
#pragma once

#include <cstdint>
#include <initializer_list>

namespace moe::cuda {

// A CUtensorMap.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

struct TensorAxis {
  int64_t size, stride_bytes;
  int box;  // how many elements one load takes
};

// Describes 16-bit elements, innermost axis first. That axis is dense, and its box is 128 bytes,
// which land with the 128-byte swizzle. What lies outside the tensor reads as zeros.
TensorMap make_tensor_map(const void* data, std::initializer_list<TensorAxis> axes);

}  // namespace moe::cuda
