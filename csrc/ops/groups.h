// Where each expert's rows lie in a buffer of activations.
#pragma once

#include "common/numbers.h"

namespace moe {

struct Groups {
  enum Layout {
    kDense,       // one group of all the rows, and no counts
    kContiguous,  // end to end, unpadded; rows may be left over
    kMasked,      // each at the start of a slab of its own
  };
  struct Span {
    int64_t first, rows;
  };

  Layout layout;
  const void* counts;  // [size]. The host never sees them, so they may hold anything
  bool int64_counts;   // int64 rather than int32
  int size;            // how many groups
  int64_t capacity;    // the rows of a slab if masked, else of the buffer

  MOE_INLINE int64_t total_rows() const { return layout == kMasked ? size * capacity : capacity; }

  MOE_INLINE int64_t count(int group) const {
    if (layout == kDense) return capacity;
    const int64_t given = int64_counts ? static_cast<const int64_t*>(counts)[group]
                                       : static_cast<const int32_t*>(counts)[group];
    return clamp<int64_t>(given, 0, capacity);
  }

  // `before` is the sum of count() over the earlier groups. The buffer's end cuts a contiguous
  // group short, and leaves the later ones empty.
  MOE_INLINE Span span(int group, int64_t before) const {
    if (layout == kMasked) return {group * capacity, count(group)};
    const int64_t first = min(before, capacity);
    return {first, min(count(group), capacity - first)};
  }
};

}  // namespace moe
