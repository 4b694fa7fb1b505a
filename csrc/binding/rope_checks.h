// The limits that both forms of RoPE share.
#pragma once

#include "binding/checks.h"
#include "ops/rope.h"

namespace moe::binding {

inline void require_rotary(int64_t rotary, const char* table) {
  require(rotary % 2 == 0 && rotary <= kMaxRotary, "P, the last size of ", table,
          ", must be even and at most ", kMaxRotary, " (the limit), but is ", rotary);
}

inline void require_head_count(int64_t heads) {
  require(heads <= kMaxRopeHeads, "the tokens have ", heads, " heads in all, past the limit of ",
          kMaxRopeHeads);
}

}  // namespace moe::binding
