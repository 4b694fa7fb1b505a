// The kernel for a token or two, whose time is latency: an MoE, or a whole block, in little code
// and with as few exchanges between blocks as there can be.
//
//   1. In a block: the router's logits, then the float shared experts' first GEMM, while a warp
//      for each token collects the logits and chooses its experts. See gemv_block.cuh.
//   2. The first GEMM of the routes that lead to an expert here. Each is a GEMV of its own.
//   3. Every block collects all the activations, with its first weights of step 4 already loaded.
//   4. The second GEMM. A block takes the same rows of all of a token's experts, so their sum is
//      the result, and there is no finalize.
#pragma once

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/gemv_ring.cuh"
#include "cuda/kernels/gemv_block.cuh"
#include "cuda/kernels/gemv_heuristics.h"
#include "cuda/ptx/pdl.cuh"

namespace moe::cuda {

// With kRouted, the most experts that its router chooses among, it runs a block. That has only the
// plain epilogue, since the launch brings no more than the start of a kernel's code into the
// caches.
template <typename T, int kRouted>
class GemvKernel {
 public:
  static constexpr bool kBlock = kRouted > 0;
  using BlockParts = GemvBlockParts<T, kRouted>;

  // A route that leads to an expert here, as one of the GEMMs sees it.
  struct alignas(16) Route {
    int expert;
    uint32_t operand;  // the address of its input
    float factor, weight;
  };

  // What each quad of threads has found, and its rows' factors.
  struct Partials {
    float4 sums[kGemvQuads], factors[kGemvQuads];
  };

  struct SharedStorage {
    Mailbox* mailbox;
    int adopted;
    int first_route[kMaxGemvTokens + 1];  // of each token, and then their number
    Route routes[kMaxGemms][kMaxGemvRoutes];
    QuadSplit up;
    Partials partials[2];  // of the even and the odd rounds
    typename BlockParts::SharedStorage block;
    union alignas(128) {
      GemvStage rings[kGemvThreads / kWarpSize][kGemvStages];
      typename BlockParts::Scratch scratch;
    };
    // The input follows, then the shared experts' activations, and then the routes'.
  };

  MOE_DEVICE GemvKernel(const GemvParams& p, SharedStorage& shared)
      : p_(p),
        config_(p.config),
        gemms_(p.problem.gemms),
        routing_(p.problem.routing),
        shared_(shared),
        input_(reinterpret_cast<char*>(&shared + 1)),
        activations_(input_ + config_.input_rows * gemms_[0].k_tiles * kOperandPitch),
        block_(p, shared.block, input_, activations_) {}

  MOE_DEVICE void run() {
    const int warp = uniform(threadIdx.x / kWarpSize);
    if (warp == 1) p_.state->prefetch();
    ptx::pdl_wait();
    if (warp == 0 && !kBlock) list_routes();
    if (warp == 1) open_mailbox();
    if (warp > 1) load_input();
    if (!kBlock) ptx::cp_async_wait_all(), __syncthreads();

    // Without adoptions, this goes round once.
    bool routed = !kBlock;
#pragma unroll 1
    for (int share = blockIdx.x; share >= 0;) {
      if constexpr (kBlock) {
        bool missing = false;
        if (!routed) block_.post_logits(shared_.mailbox, share);
        if (has_float_shared() && warp == BlockParts::kWarps - 2) block_.prefetch_shared_up();
        if (warp < routing_.tokens)
          missing = !routed && !block_.choose_experts(*shared_.mailbox, shared_.scratch);
        else if (has_float_shared())
          block_.multiply_shared_up(share);
        missing = __syncthreads_or(missing);
        if (has_float_shared() && warp < routing_.tokens)
          block_.post_shared_activations(*shared_.mailbox, share);
        if (missing) {
          if (const int adopted = adopt(Mailbox::kLogits); adopted >= 0) share = adopted;
          continue;
        }
        if (!routed) {
          if (warp == 0) list_routes();
          __syncthreads();
          routed = true, share = blockIdx.x;
        }
      }
      share = multiply_routes(share);
    }
  }

 private:
  // One round of a GEMM, as a quad of threads takes it.
  struct Round {
    int gemm, token, index;  // the last counts the rounds of a token in the second GEMM
    int route, quad;
    int quads, slices, steps;  // of the whole block
    bool inside;
    float global_scale, factor;  // the first is of row threadIdx.x % 4
    QuadOperand operand;
  };

  MOE_DEVICE bool has_float_shared() const { return kBlock && p_.block.has_float_shared; }

  // By all but the first two warps.
  MOE_DEVICE void load_input() const {
    const Gemm& gemm = gemms_[0];
    const uint32_t vectors = gemm.k_tiles * (kRowBytes / 16);
#pragma unroll 1
    for (uint32_t i = threadIdx.x - 2 * kWarpSize; i < config_.input_rows * vectors;
         i += kGemvThreads - 2 * kWarpSize) {
      const uint32_t row = config_.by_k_tiles.divide(i / (kRowBytes / 16)),
                     byte = 16 * (i - row * vectors);
      // Past k, zeros: the weights there are zero, but 0 * NaN is not.
      ptx::cp_async_16_if(true, ptx::shared_address(input_) + operand_offset(i),
                          static_cast<const char*>(gemm.in) + (row * gemm.in_pitch + byte),
                          byte >= gemm.in_pitch);
    }
  }

  MOE_DEVICE void open_mailbox() const {
    Mailbox& mailbox = p_.state->enter();
    if (lane_id() == 0) shared_.mailbox = &mailbox, mailbox.announce();
    mailbox.prefetch();
  }

  // By one warp, with a lane for each route.
  MOE_DEVICE void list_routes() const {
    const Routes& routes = routing_.routes;
    const int fan_out = routes.fan_out();
    const int token = min(small_div(lane_id(), fan_out), routing_.tokens - 1),
              choice = min(lane_id() - token * fan_out, fan_out - 1);
    const int64_t of_batch = routing_.first_token + token;
    const Choice route = kBlock ? block_.choice(token, choice)
                                : Choice{routes.expert(of_batch, choice),
                                         routes.weigh_inputs ? 1 : routes.weight(of_batch, choice)};
    // While the ids load, each lane works out the split for another number of routes.
    const QuadSplit up =
        QuadSplit::of((lane_id() + 1) * config_.route_quads, gridDim.x, config_.quad_step);
    const bool here = lane_id() < routing_.tokens * fan_out && route.expert >= 0;
    const uint32_t all = __ballot_sync(kAllLanes, here);
    const auto before = [&](int lane) { return __popc(all & __funnelshift_lc(~0u, 0, lane)); };
    if (lane_id() <= routing_.tokens) shared_.first_route[lane_id()] = before(lane_id() * fan_out);
    if (lane_id() == max(__popc(all) - 1, 0)) shared_.up = up;
    if (!here) return;

    const int index = before(lane_id());
    const char* const operands[] = {
        input_ + routing_.row(token, choice) * gemms_[0].k_tiles * kOperandPitch,
        activations_ + (shared_tiles() + index * gemms_[1].k_tiles) * kOperandPitch};
#pragma unroll
    for (int g = 0; g < kMaxGemms; ++g) {
      const float* const scales = gemms_[g].input_scales;
      const float factor = kDequantDivisor * (!kBlock && scales ? scales[route.expert] : 1);
      shared_.routes[g][index] = {route.expert, ptx::shared_address(operands[g]),
                                  g ? factor * route.weight : factor, route.weight};
    }
  }

  MOE_DEVICE int shared_tiles() const {
    return kBlock ? routing_.tokens * config_.shared_k_tiles : 0;
  }
  MOE_DEVICE int num_routes() const { return shared_.first_route[routing_.tokens]; }

  // Multiplies a share of the first GEMM, and then this block's of the second. If it adopts another
  // share between the two, it returns that one instead of going on.
  MOE_DEVICE int multiply_routes(int share) {
    constexpr int kAhead = kGemvStages - 1;
    const int up_rounds = uniform(shared_.up.rounds),
              rounds = up_rounds + routing_.tokens * config_.down.rounds;
    GemvRing<T> ring(shared_.rings[threadIdx.x / kWarpSize], gemms_[0].weights);
    Round round{};  // round -1 only fills the ring
    QuadWeights weights{};
#pragma unroll 1
    for (int index = -1;; ++index) {
      Round next{};
      QuadWeights next_weights{};
      if (index + 1 < rounds) find_round(index + 1, up_rounds, share, next, next_weights);
      if (has_float_shared() && index == up_rounds - 1 && threadIdx.x < kWarpSize)
        block_.prefetch_shared_down();
      if (index == up_rounds)
        if (const int adopted = collect_activations(); adopted >= 0)
          return ptx::cp_async_wait_all(), __syncthreads(), adopted;
      // The last steps load the next round's weights. A short round is padded to make room for
      // them.
      QuadSums sums;
      const int steps = uniform(round.steps), padded = max(steps, kAhead);
#pragma unroll 1
      for (int step = 0, end = padded - kAhead;; end = padded, weights = next_weights) {
#pragma unroll 1
        for (; step < end; ++step) {
          ring.advance(weights);
          if (step < steps) ring.multiply(round.operand, sums);
        }
        if (end == padded) break;
      }
      if (index >= 0) finish(round, sums, shared_.partials[index % 2]);
      if (index + 1 == rounds) return ptx::cp_async_wait_all(), -1;
      round = next;
    }
  }

  // In the second GEMM, a token's routes share out the slices.
  MOE_DEVICE void find_round(int index, int up_rounds, int share, Round& r,
                             QuadWeights& weights) const {
    r.gemm = index >= up_rounds;
    const Gemm& gemm = gemms_[r.gemm];
    const QuadSplit split = r.gemm ? config_.down : shared_.up;
    const int slice = small_div(threadIdx.x / 4, split.quads),
              quad = threadIdx.x / 4 - slice * split.quads;
    int first = slice, stride = split.slices;
    r.quads = split.quads, r.slices = split.slices;
    if (r.gemm) {
      r.token = small_div(index - up_rounds, split.rounds);
      r.index = index - up_rounds - r.token * split.rounds;
      r.quad = (r.index * gridDim.x + blockIdx.x) * split.quads + quad;
      r.route = shared_.first_route[r.token];
      const int routes = shared_.first_route[r.token + 1] - r.route;
      stride = small_div(split.slices, max(routes, 1));
      const int later = small_div(slice, stride);
      r.route += later, first -= later * stride, r.slices = routes * stride;
      r.inside = 4 * r.quad < gemm.weights.n;
    } else {
      r.quad = (index * gridDim.x + share) * split.quads + quad;
      r.route = config_.by_route_quads.divide(r.quad), r.quad -= r.route * config_.route_quads;
      r.inside = r.route < num_routes();
    }
    const bool active = r.inside && slice < r.slices;
    const Route route =
        active ? shared_.routes[r.gemm][r.route] : Route{0, ptx::shared_address(input_)};
    const uint32_t mine = active ? r.quad : 0, expert = route.expert;
    weights = QuadWeights::of(
        gemm.weights.tiles + ((expert * gemm.n_tiles + mine / kQuads) * gemm.k_tiles + first),
        mine % kQuads, stride, active ? gemm.k_tiles - first : 0);
    r.operand = QuadOperand(route.operand, first, stride, active ? gemm.k_tiles : 1);
    r.steps = small_ceil_div(gemm.k_tiles, stride);
    r.global_scale = global_scale_of(gemm.weights, expert, 4 * mine, threadIdx.x % 4),
    r.factor = route.factor;
  }

  // Adds up the slices. The threads of the first slice then finish their own quad.
  MOE_DEVICE void finish(const Round& r, const QuadSums& sums, Partials& partials) {
    const int quad = threadIdx.x / 4;
    if (QuadSums::in_this_lane()) partials.sums[quad] = sums.rows();
    reinterpret_cast<float*>(partials.factors)[threadIdx.x] = r.global_scale * r.factor;
    __syncthreads();
    if (uniform(quad >= r.quads)) return;

    const bool mine = quad < r.quads && r.inside;
    const bool stores = mine && threadIdx.x % 4 == 0;
    const float4 first = has_float_shared() && r.gemm && stores
                             ? block_.shared_result(r.token, r.index, quad)
                             : float4{};
    float v[4] = {first.x, first.y, first.z, first.w};
#pragma unroll 2
    for (int at = threadIdx.x % 4 * r.quads + quad; mine && at < r.slices * r.quads;
         at += 4 * r.quads) {
      const float4 sum = partials.sums[at], factor = partials.factors[at];
      v[0] += sum.x * factor.x, v[1] += sum.y * factor.y, v[2] += sum.z * factor.z,
          v[3] += sum.w * factor.w;
    }
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      v[row] += __shfl_xor_sync(kAllLanes, v[row], 1);
      v[row] += __shfl_xor_sync(kAllLanes, v[row], 2);
    }
    if (r.gemm == 0)
      post_activations(r, stores, v);
    else if (stores)
      store_result(r, v);
  }

  // By whole warps.
  MOE_DEVICE void post_activations(const Round& r, bool stores, float (&v)[4]) const {
    const Gemm& gemm = gemms_[0];
    const auto post = [&](auto& columns) {
      constexpr int kPairs = sizeof(columns) / sizeof(float2);
      const int first =
          shared_tiles() * (kTileK / 2) + (r.route * config_.route_quads + r.quad) * kPairs;
#pragma unroll
      for (int i = 0; i < kPairs; ++i)
        if (stores)
          shared_.mailbox->post_activations(first + i,
                                            ptx::round_pair<T>(columns[2 * i], columns[2 * i + 1]));
    };
    if (kBlock || gemm.plain) {
      const float columns[] = {silu(v[0]) * v[1], silu(v[2]) * v[3]};
      return post(columns);
    }
    const int expert = r.inside ? shared_.routes[0][r.route].expert : 0;
    float biases[4];
    load_biases(gemm, expert, 4 * r.quad, biases);
#pragma unroll
    for (int row = 0; row < 4; ++row) v[row] += biases[row];
    activate(gemm, v, [&](auto& columns) {
      if (gemm.output_scales) round_for_w4a4(columns, 1 / gemm.output_scales[expert]);
      post(columns);
    });
  }

  MOE_DEVICE void store_result(const Round& r, float (&v)[4]) const {
    const Gemm& gemm = gemms_[1];
    const int64_t token = routing_.first_token + r.token, at = token * gemm.weights.n + 4 * r.quad;
    const auto add = [&](float weight, float4 more) {
      v[0] += weight * more.x, v[1] += weight * more.y, v[2] += weight * more.z,
          v[3] += weight * more.w;
    };
    if (const float* const bias = static_cast<const float*>(gemm.biases[0]); !kBlock && bias)
#pragma unroll 1
      for (int i = shared_.first_route[r.token]; i < shared_.first_route[r.token + 1]; ++i) {
        const Route& route = shared_.routes[1][i];
        add(route.weight,
            reinterpret_cast<const float4*>(bias + route.expert * gemm.weights.n)[r.quad]);
      }
    if (!kBlock && routing_.shared_output) {
      const uint2 pairs =
          *reinterpret_cast<const uint2*>(static_cast<const T*>(routing_.shared_output) + at);
      const float2 low = ptx::widen_pair<T>(pairs.x), high = ptx::widen_pair<T>(pairs.y);
      add(routing_.routes.shared_weight(token), {low.x, low.y, high.x, high.y});
    }
    store_columns<T>(reinterpret_cast<char*>(static_cast<T*>(routing_.out) + at), v);
  }

  // Returns -1 once all have come, or else a share that the block has adopted. Those of the shared
  // experts come long before the others, and are multiplied while slower blocks finish.
  MOE_DEVICE int collect_activations() const {
    constexpr int kVectors = kRowBytes / sizeof(uint4);
    const int all = (shared_tiles() + num_routes() * gemms_[1].k_tiles) * kVectors;
    const auto keep = [&](int index, uint4 vector) {
      *reinterpret_cast<uint4*>(activations_ + operand_offset(index)) = vector;
    };
    bool shared = has_float_shared();
#pragma unroll 1
    for (;;) {
      const int middle = shared_tiles() * kVectors;
      if (__syncthreads_or(!shared_.mailbox->read_activations(shared ? 0 : middle,
                                                              shared ? middle : all, keep))) {
        if (const int share = adopt(Mailbox::kActivations); share >= 0) return share;
      } else if (shared) {
        block_.multiply_shared_down(), shared = false;
      } else {
        return -1;
      }
    }
  }

  MOE_DEVICE int adopt(Mailbox::Topic topic) const {
    if (threadIdx.x == 0) shared_.adopted = shared_.mailbox->adopt(topic);
    __syncthreads();
    return shared_.adopted;
  }

  const GemvParams& p_;
  const GemvConfig& config_;
  const Gemm* gemms_;
  const Routing& routing_;
  SharedStorage& shared_;
  char *input_, *activations_;
  BlockParts block_;
};

template <typename T, int kRouted>
__global__ void __launch_bounds__(kGemvThreads, 1)
    gemv_kernel(const __grid_constant__ GemvParams p) {
  extern __shared__ __align__(1024) char memory[];
  using Kernel = GemvKernel<T, kRouted>;
  Kernel(p, *reinterpret_cast<typename Kernel::SharedStorage*>(memory)).run();
}

template <typename T, int kRouted>
void launch_gemv(const Launcher& on, const GemvParams& p) {
  static_assert(sizeof(typename GemvKernel<T, kRouted>::SharedStorage) <=
                kGemvFixedBytes + kGemvRingBytes);
  constexpr auto kernel = gemv_kernel<T, kRouted>;
  on.allow_all_shared_memory<kernel>();
  on.launch_pdl(kernel, on.gpu().multiprocessors, kGemvThreads, p.config.shared_bytes, p);
}

}  // namespace moe::cuda
