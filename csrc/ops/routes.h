// Which experts each token visits, and with what weights.
#pragma once

#include "common/limits.h"
#include "common/numbers.h"

namespace moe {

// A token has `fan_out` routes: its top-k choices, then every shared expert.
struct Routes {
  const void* ids;      // [tokens, top_k]
  const void* weights;  // the same
  DType weights_dtype;
  bool int64_ids;  // int64 rather than int32
  int top_k;
  int routed, shared;  // how many experts of each kind; the shared ones come last in the pack
  int64_t expert_offset;
  const int32_t* expert_map;  // [mapped_ids], or null. In place of the offset: each id's index here
  int mapped_ids;
  const float* shared_weights;  // [tokens], or null for 1
  // weight() multiplies the expert's input and not its output: so before the biases are added, and
  // in float32 before W4A4 rounds that input.
  bool weigh_inputs;

  MOE_INLINE int fan_out() const { return top_k + shared; }
  MOE_INLINE int experts() const { return routed + shared; }

  MOE_INLINE int64_t id(int64_t at) const {
    return int64_ids ? static_cast<const int64_t*>(ids)[at] : static_cast<const int32_t*>(ids)[at];
  }

  // The index in the pack, or -1 if the expert is not here.
  MOE_INLINE int local(int64_t id) const {
    uint64_t index = static_cast<uint64_t>(id) - expert_offset;
    if (expert_map) index = index < static_cast<uint64_t>(mapped_ids) ? expert_map[index] : -1;
    return index < static_cast<uint64_t>(routed) ? static_cast<int>(index) : -1;
  }

  MOE_INLINE int expert(int64_t token, int choice) const {
    return choice < top_k ? local(id(token * top_k + choice)) : routed + choice - top_k;
  }

  MOE_INLINE float shared_weight(int64_t token) const {
    return shared_weights ? shared_weights[token] : 1;
  }

  MOE_INLINE float weight(int64_t token, int choice) const {
    if (choice < top_k) return load_float(weights, weights_dtype, token * top_k + choice);
    return shared_weight(token);
  }
};

}  // namespace moe
