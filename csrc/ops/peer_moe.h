// Expert parallelism over peer memory: dispatch, the experts and combine, with no collective.
#pragma once

#include <functional>

#include "ops/fused_moe.h"

namespace moe {

constexpr int kMaxPeers = 8;

// The tokens and the experts are this rank's own, and the ids count among all ranks' experts. Each
// rank holds a run of those, and the first ranks may hold one more. There is no expert offset, map
// or shared output.
struct PeerMoeParams : MoeParams {
  // These are the same on every rank.
  int all_experts;
  int64_t capacity;  // the most tokens that any rank brings
  bool decode;       // ranks may bring far fewer, so latency counts for more than throughput
  uint32_t layer;    // tells this layer from others of the same sizes
};

namespace cuda {
class PeerMemory;

// All ranks call it together. It calls `allocate` at most once, for its workspace.
MOE_EXPORT void peer_moe(const PeerMoeParams& p, PeerMemory& memory,
                         const std::function<void*(size_t)>& allocate, Stream stream);
}  // namespace cuda

}  // namespace moe
