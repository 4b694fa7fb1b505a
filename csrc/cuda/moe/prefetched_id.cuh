#pragma once

#include "cuda/ptx/copy.cuh"
#include "ops/routes.h"

namespace moe::cuda {

// A route's id, whose load is under way. Routes::id would wait for it at once, to widen it.
class PrefetchedId {
 public:
  PrefetchedId() = default;

  // A shared expert's route has no id. Nor does one that is not `wanted` load any: all blocks would
  // queue for the same word.
  MOE_DEVICE PrefetchedId(bool wanted, const Routes& routes, int64_t token, int choice) {
    const int64_t index = token * routes.top_k + choice;
    const int32_t* const at = static_cast<const int32_t*>(routes.ids) + (index << routes.int64_ids);
    wanted &= choice < routes.top_k;
    low_ = ptx::load_if(wanted, at), high_ = ptx::load_if(wanted && routes.int64_ids, at + 1);
  }

  // What Routes::expert gives.
  MOE_DEVICE int expert(const Routes& routes, int choice) const {
    const int64_t id = routes.int64_ids ? bit_cast<int64_t>(int2{low_, high_}) : low_;
    return choice < routes.top_k ? routes.local(id) : routes.routed + choice - routes.top_k;
  }

 private:
  int32_t low_ = 0, high_ = 0;
};

}  // namespace moe::cuda
