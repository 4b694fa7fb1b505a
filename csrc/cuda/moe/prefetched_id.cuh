#pragma once

#include "cuda/ptx/warp.cuh"
#include "ops/routes.h"

namespace moe::cuda {

// A route's id, whose load is under way. Routes::id would wait for it at once, to widen it.
class PrefetchedId {
 public:
  PrefetchedId() = default;

  // A shared expert's route has no id, and loads that of the last choice.
  MOE_DEVICE PrefetchedId(const Routes& routes, int64_t token, int choice) {
    const int64_t index = token * routes.top_k + min(choice, routes.top_k - 1);
    const int32_t* const at = static_cast<const int32_t*>(routes.ids) + (index << routes.int64_ids);
    low_ = __ldcg(at), high_ = __ldcg(at + routes.int64_ids);
  }

  MOE_DEVICE PrefetchedId in_lane(int lane) const {
    PrefetchedId other;
    other.low_ = __shfl_sync(kAllLanes, low_, lane);
    other.high_ = __shfl_sync(kAllLanes, high_, lane);
    return other;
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
