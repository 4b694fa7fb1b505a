// The kernel for up to four tokens, whose time is latency: an MoE, or a whole block, in little code
// and with as few exchanges between blocks as there can be.
//
//   1. In a block: the router's logits, then the float shared experts' first GEMM, while a warp
//      for each token collects the logits and chooses its experts. See block_parts.cuh.
//   2. The first GEMM of the routes that lead to an expert here. Each is a GEMV of its own.
//   3. Every block collects all the activations, with its first weights of step 4 already loaded.
//   4. The second GEMM. A block takes the same rows of all of a token's experts, so their sum is
//      the result, and there is no finalize.
#pragma once

#include "cuda/kernels/gemv/block_parts.cuh"
#include "cuda/kernels/gemv/epilogue.cuh"
#include "cuda/kernels/gemv/heuristics.h"
#include "cuda/ptx/pdl.cuh"

namespace moe::cuda {

// With kRouted, the most experts that its router chooses among, it runs a block. That has only the
// plain epilogue, to keep its code within what a launch prefetches.
template <typename T, int kRouted>
class GemvKernel {
 public:
  static constexpr bool kBlock = kRouted > 0;
  using BlockParts = GemvBlockParts<T, kRouted>;

  // The operands follow.
  struct SharedStorage {
    Mailbox* mailbox;
    int adopted;
    GemvSchedule schedule;
    SliceSums slices[2];  // of the even and the odd rounds
    typename BlockParts::SharedStorage block;
    union alignas(128) {
      GemvStage rings[kGemvThreads / kWarpSize][kGemvStages];
      typename BlockParts::Scratch scratch;
    };
  };

  MOE_DEVICE GemvKernel(const GemvParams& p, SharedStorage& shared)
      : p_(p),
        routing_(p.problem.routing),
        shared_(shared),
        schedule_(shared.schedule),
        operands_(p, &shared + 1),
        block_(p, shared.block, operands_),
        warp_(uniform(threadIdx.x / kWarpSize)) {}

  MOE_DEVICE void run() {
    if (warp_ == 1) p_.state->prefetch();
    ptx::pdl_wait();
    if (warp_ == 0 && !kBlock) list_given_routes();
    if (warp_ == 1) open_mailbox();
    if (warp_ > 1) operands_.load_input(2 * kWarpSize);
    if (!kBlock) ptx::cp_async_wait_all(), __syncthreads();

    // Unless the block adopts another's share, this goes round once.
    bool routed = !kBlock;
#pragma unroll 1
    for (int share = blockIdx.x; share >= 0;) {
      if (kBlock && !run_block_parts(share, routed)) {
        if (const int adopted = adopt(Mailbox::kLogits); adopted >= 0) share = adopted;
        continue;
      }
      if (!routed) list_chosen_routes(), routed = true, share = blockIdx.x;
      share = multiply_routes(share);
    }
  }

 private:
  MOE_DEVICE bool has_float_shared() const { return kBlock && p_.block.has_float_shared; }

  MOE_DEVICE void open_mailbox() const {
    Mailbox& mailbox = p_.state->enter();
    if (lane_id() == 0) shared_.mailbox = &mailbox, mailbox.announce();
    mailbox.prefetch();
  }

  MOE_DEVICE void list_given_routes() const {
    schedule_.list_routes(p_, operands_, [&](int token, int choice) {
      const Routes& routes = routing_.routes;
      const int64_t of_batch = routing_.first_token + token;
      return Choice{routes.expert(of_batch, choice),
                    routes.weigh_inputs ? 1 : routes.weight(of_batch, choice)};
    });
  }

  MOE_DEVICE void list_chosen_routes() const {
    if (warp_ == 0)
      schedule_.list_routes(p_, operands_,
                            [&](int token, int choice) { return block_.choice(token, choice); });
    __syncthreads();
  }

  // Step 1, for a share. Returns whether the experts are now chosen.
  MOE_DEVICE bool run_block_parts(int share, bool chosen) const {
    const bool chooses = warp_ < routing_.tokens;
    if (!chosen) block_.post_logits(shared_.mailbox, share);
    // Any sooner, and the router's weights would queue behind these.
    if (has_float_shared() && warp_ == BlockParts::kWarps - 2) block_.prefetch_shared_up();
    if (chooses && !chosen) chosen = block_.choose_experts(*shared_.mailbox, shared_.scratch);
    if (!chooses && has_float_shared()) block_.multiply_shared_up(share);
    chosen = __syncthreads_and(chosen || !chooses);
    if (chooses && has_float_shared()) block_.post_shared_activations(*shared_.mailbox, share);
    return chosen;
  }

  // Multiplies a share of the first GEMM, and then this block's of the second, and returns -1. If
  // it adopts another share between the two, it returns that one instead of going on.
  MOE_DEVICE int multiply_routes(int share) const {
    const int up_rounds = schedule_.up_rounds(),
              rounds = up_rounds + routing_.tokens * p_.config.down.rounds;
    GemvRing<T> ring(shared_.rings[warp_], p_.problem.gemms[0].weights);
    GemvRound round{};  // round -1 only fills the ring
    QuadWeights weights{};
#pragma unroll 1
    for (int index = -1; index < rounds; ++index) {
      QuadWeights next_weights{};
      const GemvRound next = index + 1 < rounds
                                 ? schedule_.round(p_, operands_, index + 1, share, next_weights)
                                 : GemvRound{};
      if (has_float_shared() && index == up_rounds - 1 && warp_ == 0) block_.prefetch_shared_down();
      if (index == up_rounds)
        if (const int adopted = collect_activations(); adopted >= 0)
          return ptx::cp_async_wait_all(), __syncthreads(), adopted;
      const QuadSums sums = ring.run(uniform(round.steps), round.operand, weights, next_weights);
      if (index >= 0) finish(round, sums, shared_.slices[index % 2]);
      round = next;
    }
    return ptx::cp_async_wait_all(), -1;
  }

  MOE_DEVICE void finish(const GemvRound& round, const QuadSums& sums, SliceSums& slices) const {
    slices.put(round, sums);
    __syncthreads();
    const int quad = threadIdx.x / 4;
    if (uniform(quad >= round.quads)) return;

    const bool mine = quad < round.quads && round.inside, stores = mine && threadIdx.x % 4 == 0;
    const float4 shared = has_float_shared() && round.gemm && stores
                              ? block_.shared_result(round.token, round.index, quad)
                              : float4{};
    float rows[4] = {shared.x, shared.y, shared.z, shared.w};
    slices.add_to(rows, round, mine);
    const GemvEpilogue<T, kBlock> epilogue{p_, schedule_, round};
    if (round.gemm == 0)
      epilogue.post_activations(*shared_.mailbox, operands_.of_route(0), stores, rows);
    else if (stores)
      epilogue.store_result(rows);
  }

  // Returns -1 once all have come, or else a share that the block has adopted. Those of the shared
  // experts come long before the others, and are multiplied while slower blocks finish.
  MOE_DEVICE int collect_activations() const {
    const int middle = operands_.of_route(0), end = operands_.of_route(schedule_.routes());
#pragma unroll 1
    for (bool shared = has_float_shared();;) {
      if (!operands_.collect(*shared_.mailbox, shared ? 0 : middle, shared ? middle : end)) {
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
  const Routing& routing_;
  SharedStorage& shared_;
  GemvSchedule& schedule_;
  const GemvOperands operands_;
  const BlockParts block_;
  const int warp_;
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
