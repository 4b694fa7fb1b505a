// What the GEMV kernel does for a whole block besides its routed experts: the router, the shared
// experts' gate, and shared experts of 16-bit weights. None of their weights depend on the routing,
// so they stream while the experts are being chosen.
#pragma once

#include "cuda/kernels/gemv/float_rows.cuh"
#include "cuda/kernels/gemv/operands.cuh"
#include "cuda/moe/top_k.cuh"

namespace moe::cuda {

// kRouted is the most experts that it chooses among.
template <typename T, int kRouted>
class GemvBlockParts {
 public:
  static constexpr int kWarps = kGemvThreads / kWarpSize, kPerLane = max(kRouted / kWarpSize, 1);

  struct SharedStorage {
    float2 logits[2][kWarps];  // each warp's part of two of them, in even and odd turns
    Choice choices[kMaxGemvTokens][kMaxTopK];
    float shared_weights[kMaxGemvTokens];
    float shared_activations[kMaxGemvTokens][kMaxGemvSharedColumns];
    float4 shared_results[kMaxGemvTokens][kMaxGemvSharedQuads];  // round after round
  };

  // Needed only until the experts are chosen.
  using Scratch = TopKLists<kPerLane>[kMaxGemvTokens];

  MOE_DEVICE GemvBlockParts(const GemvParams& p, SharedStorage& shared,
                            const GemvOperands& operands)
      : p_(p),
        block_(p.block),
        tokens_(p.problem.routing.tokens),
        hidden_(p.problem.gemms[1].weights.n),
        warp_(uniform(threadIdx.x / kWarpSize)),
        shared_(shared),
        operands_(operands) {}

  // By all threads, which it syncs at least once. Only after that does it read `mailbox`.
  MOE_DEVICE void post_logits(Mailbox* const& mailbox, int share) const {
    const uint4* const x = static_cast<const uint4*>(p_.problem.gemms[0].in);
    const int vectors = hidden_ / kVector;
#pragma unroll 1
    for (int turn = 0, token = 0, first = 2 * share; token < tokens_; turn ^= 1) {
      const float2 part =
          multiply_rows<T, 2>(router_row(first), router_row(first + 1),
                              first < logits() ? vectors : 0, warp_ * kWarpSize, kGemvThreads,
                              [&](int at) { return __ldcg(x + token * vectors + at); });
      const int row = first + lane_id() / kWarps;
      const float bias =
          block_.router_bias && row < block_.route.experts ? block_.router_bias[row] : 0;
      if (lane_id() == 0) shared_.logits[turn][warp_] = part;
      ptx::cp_async_wait_all();
      __syncthreads();
      if (warp_ == kWarps - 1) {
        const float2 parts = shared_.logits[turn][lane_id() % kWarps];
        float logit = lane_id() < kWarps ? parts.x : parts.y;
#pragma unroll
        for (int distance = 1; distance < kWarps; distance *= 2)
          logit += __shfl_xor_sync(kAllLanes, logit, distance);
        if (lane_id() % kWarps == 0 && row < logits())
          mailbox->post_logit(token, row, logit + bias);
      }
      if ((first += 2 * gridDim.x) >= logits()) first = 2 * share, ++token;
    }
  }

  // By the warp of each token. Returns whether all its logits had come.
  MOE_DEVICE bool choose_experts(Mailbox& mailbox, Scratch& scratch) const {
    const TopK<kPerLane> top_k(block_.route);
    float row[kPerLane + 1];  // the last is the gate's
    if (!mailbox.read_logits(warp_, logits(), row)) return false;
    shared_.choices[warp_][lane_id()] = top_k.choose([&](int i) { return row[i]; }, scratch[warp_]);
    if (lane_id() == 0)
      shared_.shared_weights[warp_] = block_.shared_gate ? sigmoid(row[kPerLane]) : 1;
    return true;
  }

  MOE_DEVICE Choice choice(int token, int choice) const {
    const Routes& routes = p_.problem.routing.routes;
    if (choice < routes.top_k) return shared_.choices[token][choice];
    return {routes.routed + choice - routes.top_k, shared_.shared_weights[token]};
  }

  // By the other warps, a column each.
  MOE_DEVICE void multiply_shared_up(int share) const {
    const Weights& weights = block_.shared_up;
    const int columns = p_.config.shared_columns;
#pragma unroll 1
    for (int i = warp_ - tokens_; i < columns; i += kWarps - tokens_) {
      const int row = share * columns + i;
#pragma unroll 1
      for (int token = 0; token < tokens_; ++token) {
        const float2 sums = multiply_by<8>(row_of(weights.values[0], row, hidden_),
                                           row_of(weights.values[1], row, hidden_),
                                           row < weights.n ? hidden_ : 0, operands_.input(token));
        if (lane_id() == 0) shared_.shared_activations[token][i] = silu(sums.x) * sums.y;
      }
    }
  }

  // By the warp of each token, after a sync.
  MOE_DEVICE void post_shared_activations(Mailbox& mailbox, int share) const {
    const int width = p_.config.shared_k_tiles * kTileK, i = 2 * lane_id(),
              column = share * p_.config.shared_columns + i;
    const float* const pair = shared_.shared_activations[warp_] + i;
    if (i < p_.config.shared_columns && column < width)
      mailbox.post_activations((warp_ * width + column) / 2, ptx::round_pair<T>(pair[0], pair[1]));
  }

  // By all warps, for all the block's rows. They must sync before shared_result().
  MOE_DEVICE void multiply_shared_down() const {
    const QuadSplit split = p_.config.down;
    const int width = block_.shared_up.n, pairs = 2 * split.quads;
#pragma unroll 1
    for (int i = warp_; i < split.rounds * pairs; i += kWarps) {
      const int round = small_div(i, pairs),
                first = 2 * (i + (round * (gridDim.x - 1) + blockIdx.x) * pairs);
      const uint4* const row = row_of(block_.shared_down, first, width);
#pragma unroll 1
      for (int token = 0; token < tokens_ && first < hidden_; ++token) {
        const float2 sums = multiply_by<4>(row, row + width / kVector, width,
                                           operands_.activations(operands_.of_shared(token)));
        const float weight = shared_.shared_weights[token];
        if (lane_id() == 0)
          reinterpret_cast<float2*>(shared_.shared_results[token])[i] = {weight * sums.x,
                                                                         weight * sums.y};
      }
    }
  }

  MOE_DEVICE float4 shared_result(int token, int round, int quad) const {
    return shared_.shared_results[token][round * p_.config.down.quads + quad];
  }

  // These two bring the block's rows into L2, by one warp.
  MOE_DEVICE void prefetch_shared_up() const {
    const Weights& weights = block_.shared_up;
    prefetch_rows(weights.values[0], p_.config.shared_columns, weights.n, hidden_);
    prefetch_rows(weights.values[1], p_.config.shared_columns, weights.n, hidden_);
  }
  MOE_DEVICE void prefetch_shared_down() const {
    prefetch_rows(block_.shared_down, 4 * p_.config.down.quads, hidden_, block_.shared_up.n);
  }

 private:
  static constexpr int kVector = sizeof(uint4) / sizeof(T);

  static MOE_DEVICE const uint4* row_of(const void* matrix, int row, int k) {
    return ptx::row_at(static_cast<const uint4*>(matrix), row, k * sizeof(T));
  }

  static MOE_DEVICE void prefetch_rows(const void* matrix, int each, int rows, int k) {
    constexpr int kMostBytes = 96 << 10;  // more would leave L2 again before its turn
    if constexpr (ptx::kFromSm90) {
      const int row = blockIdx.x * each + lane_id(), pitch = k * sizeof(T);
      if (lane_id() < each && row < rows && lane_id() * pitch < kMostBytes)
        ptx::tma_prefetch(row_of(matrix, row, k), pitch);
    }
  }

  template <int kInFlight>
  static MOE_DEVICE float2 multiply_by(const uint4* a, const uint4* b, int k, const char* token) {
    return multiply_rows<T, kInFlight>(a, b, k / kVector, 0, kWarpSize, [&](int at) {
      return *reinterpret_cast<const uint4*>(token + operand_offset(at));
    });
  }

  // The shared experts' gate counts as the router's last row.
  MOE_DEVICE int logits() const { return block_.route.experts + (block_.shared_gate != nullptr); }

  MOE_DEVICE const uint4* router_row(int row) const {
    const int experts = block_.route.experts;
    return row == experts && block_.shared_gate
               ? static_cast<const uint4*>(block_.shared_gate)
               : row_of(block_.router, min(row, experts - 1), hidden_);
  }

  const GemvParams& p_;
  const GemvBlock& block_;
  int tokens_, hidden_, warp_;
  SharedStorage& shared_;
  const GemvOperands operands_;
};

}  // namespace moe::cuda
