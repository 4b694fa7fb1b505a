// Hash routing: a table names each token's experts by the token's id, and the logits weigh them.
#pragma once

#include "ops/route.h"

namespace moe {

struct HashRouteParams {
  RouteParams route;      // with no bias, groups or gate
  const void* token_ids;  // [tokens]
  bool int64_ids;         // int64 rather than int32
  const int32_t* table;   // [vocabulary, top_k]
  int64_t vocabulary;

  // -1 if the token's id, or the table's entry, is out of range.
  MOE_INLINE int expert(int64_t token, int choice) const {
    const int64_t id = int64_ids ? static_cast<const int64_t*>(token_ids)[token]
                                 : static_cast<const int32_t*>(token_ids)[token];
    if (id < 0 || id >= vocabulary) return -1;
    const int32_t entry = table[id * route.top_k + choice];
    return entry >= 0 && entry < route.experts ? entry : -1;
  }
};

namespace cpu {
MOE_EXPORT void hash_route(const HashRouteParams& p);
}

namespace cuda {
MOE_EXPORT void hash_route(const HashRouteParams& p, Stream stream);
}

}  // namespace moe
