#include "ops/hash_route.h"
#include "cpu/parallel.h"
#include "cpu/scores.h"

namespace moe::cpu {

void hash_route(const HashRouteParams& p) {
  const RouteParams& r = p.route;
  parallel_for(r.tokens, 256, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) {
      const std::vector<float> scores = scores_of(r, token);
      int32_t* const ids = r.ids + token * r.top_k;
      float sum = 0;
      for (int i = 0; i < r.top_k; ++i)
        if ((ids[i] = p.expert(token, i)) >= 0) sum += scores[ids[i]];
      for (int i = 0; i < r.top_k; ++i)
        r.weights[token * r.top_k + i] = ids[i] < 0 ? 0 : r.weight(scores[ids[i]], sum);
    }
  });
}

}  // namespace moe::cpu
