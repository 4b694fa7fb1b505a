// What every file may use, on host and device.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define MOE_INLINE __host__ __device__ __forceinline__
#else
#define MOE_INLINE inline
#endif

#define MOE_EXPORT __attribute__((visibility("default")))

namespace moe {

template <typename To, typename From>
MOE_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

template <typename T, typename U>
MOE_INLINE constexpr T ceil_div(T a, U b) {
  return (a + b - 1) / b;
}

template <typename T, typename U>
MOE_INLINE constexpr T round_up(T a, U b) {
  return ceil_div(a, b) * b;
}

// std::min and std::max are not device functions.
template <typename T>
MOE_INLINE constexpr T min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
MOE_INLINE constexpr T max(T a, T b) {
  return a < b ? b : a;
}

// Like the two above, it keeps a NaN that comes first.
template <typename T>
MOE_INLINE constexpr T clamp(T x, T low, T high) {
  return min(max(x, low), high);
}

namespace cuda {

// Where a CUDA operator runs. It queues its work there and returns, or throws std::runtime_error.
struct Stream {
  void* handle;  // a cudaStream_t
  int device;
};

}  // namespace cuda
}  // namespace moe
