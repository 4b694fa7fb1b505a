// Where the cases run: on the GPU if nvcc compiles them, and else on the CPU.
#pragma once

#include <cstdlib>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/base.h"

#ifdef __CUDACC__
#include <cuda_runtime.h>
#endif

namespace moe::test {

inline void require(bool holds, const std::string& otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

#ifdef __CUDACC__
constexpr bool kOnGpu = true;
constexpr cuda::Stream kDefaultStream{nullptr, 0};

inline void check(cudaError_t error) { require(error == cudaSuccess, cudaGetErrorString(error)); }

inline void* allocate(size_t bytes) {
  void* memory;
  check(cudaMalloc(&memory, bytes));
  check(cudaMemset(memory, 0xFF, bytes));
  return memory;
}
inline void release(void* memory) { cudaFree(memory); }
inline void transfer(void* to, const void* from, size_t bytes) {
  check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
}

#define RUN(op, ...) cuda::op(__VA_ARGS__, kDefaultStream)
#define RUN_WITH_WORKSPACE(op, p, memory) \
  RUN(op, p, memory.blank<char>(cuda::op##_workspace_bytes(p)))
#define PACK(p, memory) RUN(pack, p, memory.blank<ScaleId>(1))
#else
constexpr bool kOnGpu = false;

inline void* allocate(size_t bytes) {
  void* memory;
  require(posix_memalign(&memory, 16, bytes) == 0, "out of memory");
  return memset(memory, 0xFF, bytes);
}
inline void release(void* memory) { free(memory); }
inline void transfer(void* to, const void* from, size_t bytes) { memcpy(to, from, bytes); }

#define RUN(op, ...) cpu::op(__VA_ARGS__)
#define RUN_WITH_WORKSPACE(op, p, memory) cpu::op(p)
#define PACK(p, memory) cpu::pack(p)
#endif

// Gives each array an allocation of exactly its size. A pool would hide overruns.
class Memory {
 public:
  Memory() = default;
  Memory(const Memory&) = delete;
  ~Memory() {
    for (void* memory : held_) release(memory);
  }

  // NaN in every float type.
  template <typename T>
  T* blank(size_t count) {
    return count ? static_cast<T*>(held_.emplace_back(allocate(count * sizeof(T)))) : nullptr;
  }

  template <typename T>
  T* copy_of(const std::vector<T>& values) {
    T* const copy = blank<T>(values.size());
    transfer(copy, values.data(), values.size() * sizeof(T));
    return copy;
  }

 private:
  std::vector<void*> held_;
};

template <typename T>
std::vector<T> fetch(const T* from, size_t count) {
  std::vector<T> values(count);
  transfer(values.data(), from, count * sizeof(T));
  return values;
}

}  // namespace moe::test
