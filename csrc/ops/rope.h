// Partial RoPE, out of place and in place.
#pragma once

#include "common/numbers.h"

namespace moe {

constexpr int kMaxRotary = 1024;              // channels of a head
constexpr int64_t kMaxRopeHeads = INT32_MAX;  // of all tokens together

// With h pairs, pair i is channels (2i, 2i + 1) where it is adjacent, and (i, h + i) in halves.
enum class RopeForm {
  // Paddle's operator: out of place, and a table entry for each channel.
  kForward,   // adjacent to halves
  kBackward,  // its transpose
  // For serving: in place, and a table entry for each pair.
  kNeox,         // halves
  kInterleaved,  // adjacent
  kInterleavedToHalves,
};

// The heads of one tensor. They need only be aligned to an element.
struct RopeHeads {
  const void* from;  // the first channel to copy or rotate, of the first token's first head
  void* to;          // the same in the result
  int64_t token_stride;
  int head_stride;
  int count;  // for each token; it may be 0
};

struct RopeParams {
  RopeForm form;
  DType dtype, table_dtype;  // the table is float32 or of `dtype`
  RopeHeads x, key;          // out of place, there is no key
  int tokens;
  int copied, rotary;     // each head's channels, in this order; in place, none is copied
  const void *cos, *sin;  // rows lie `rotary` entries apart
  int64_t table_rows;
  const void* positions;  // [tokens]; out of place, token t is at position t % table_rows
  bool int64_positions;   // int64, or else int32
};

namespace cpu {
MOE_EXPORT void partial_rope(const RopeParams& p);
}  // namespace cpu

namespace cuda {
MOE_EXPORT void partial_rope(const RopeParams& p, Stream stream);
}  // namespace cuda

}  // namespace moe
