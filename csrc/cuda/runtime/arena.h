// Cuts a call's one allocation into aligned arrays.
#pragma once

#include "common/base.h"

namespace moe::cuda {

// With no memory, it only adds up the sizes.
class Arena {
 public:
  explicit Arena(void* memory = nullptr)
      : base_(round_up(reinterpret_cast<uintptr_t>(memory), kAlignment)) {}

  template <typename T>
  T* take(size_t count) {
    const size_t offset = taken_;
    taken_ += round_up(count * sizeof(T), kAlignment);
    return reinterpret_cast<T*>(base_ + offset);
  }

  size_t bytes() const { return taken_ + kAlignment; }

 private:
  static constexpr size_t kAlignment = 256;

  uintptr_t base_;
  size_t taken_ = 0;
};

}  // namespace moe::cuda
