#pragma once

#include "common/base.h"

namespace moe {

// Divides numbers below 2^31 by one that the host knows: two instructions rather than twenty.
class FastDivisor {
 public:
  FastDivisor() = default;
  explicit FastDivisor(uint32_t by) {
    while (uint64_t{1} << bits_ < by) ++bits_;
    factor_ = ceil_div(uint64_t{1} << (31 + bits_), by);
  }
  MOE_INLINE uint32_t divide(uint32_t x) const { return uint64_t{2 * x} * factor_ >> 32 >> bits_; }

 private:
  uint32_t factor_ = 0, bits_ = 0;
};

}  // namespace moe
