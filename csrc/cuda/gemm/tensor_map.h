#pragma once

#include <cstdint>

namespace moe::cuda::gemm {

constexpr int kBoxTokens = 32;

// A CUtensorMap, without the driver's header.
struct alignas(64) TensorMap {
  uint64_t opaque[16];
};

// Describes 16-bit [rows, k] to the copy engine, in swizzled boxes of kBoxTokens by one unit of k.
// What lies outside reads as zeros.
TensorMap map_rows(const void* data, int64_t rows, int k);

}  // namespace moe::cuda::gemm
