// The kernel for a dense GEMM that is too small to fill the GPU with whole passes: a router or a
// shared expert, on a short batch. It needs no planner and no counters.
//
// A block takes one work tile. The blocks of a cluster split k among them, and then share the
// reduction and the epilogue. The reduction's buffer is the memory of the stages.
//
//   consumer warps   the main loop, the reduction and the epilogue
//   producer 1       loads the weights
//   producers 2-3    load the tokens
#pragma once

#include "cuda/gemm/consumer.cuh"
#include "cuda/gemm/row_sources.cuh"
#include "cuda/gemm/weight_producer.cuh"
#include "cuda/gemm/weights_float.cuh"
#include "cuda/kernels/params.cuh"
#include "cuda/ptx/pdl.cuh"
#include "cuda/scheduler/cluster_reduce.cuh"

namespace moe::cuda {

struct SplitKParams {
  Float16Format::Descriptors weights;
  TensorMap tokens;
  Gemm gemm;
  SplitKConfig config;
  int rows;
  Overlap overlap;
};

template <typename Traits>
class SplitKBlock {
 public:
  struct SharedStorage {
    ptx::MBarrier partials_arrived;
    Pipeline<Traits> pipeline;
  };

  MOE_DEVICE SplitKBlock(const SplitKParams& p, SharedStorage& shared)
      : p_(p),
        gemm_(p.gemm),
        partials_arrived_(shared.partials_arrived),
        pipeline_(shared.pipeline),
        splits_(p.config.splits),
        split_(blockIdx.x % splits_) {
    const SplitKConfig& c = p.config;
    const uint32_t cluster = blockIdx.x / splits_, passes = c.passes;
    const int first_token = cluster / passes * c.tile_tokens,
              n_tile = cluster % passes * Traits::kConsumers;
    const int k_tile = split_ * gemm_.k_tiles / splits_,
              k_end = (split_ + 1) * gemm_.k_tiles / splits_;
    work_.tile = {0, first_token, min(c.tile_tokens, p.rows - first_token), c.token_tiles};
    work_.span = {n_tile, min(n_tile + Traits::kConsumers, gemm_.n_tiles), k_tile, k_end - k_tile};
  }

  MOE_DEVICE void run() {
    const int warp = uniform(threadIdx.x / kWarpSize),
              role = warp - (Traits::kWarps - kProducerWarps);
    if constexpr (Traits::kHopper)
      if (role >= 0 && role < 3 && lane_id() == 0)
        ptx::prefetch_tensor_map(role < 2 ? &p_.weights.rows[role] : &p_.tokens);
    pipeline_.init(warp, [&] {
      partials_arrived_.init(Traits::kConsumerThreads);
      if constexpr (Traits::kHopper) ptx::fence_mbarrier_init();
    });
    if (!p_.overlap.independent) ptx::pdl_wait();
    if (p_.overlap.next_is_ours) ptx::pdl_launch_dependents();

    if (role < 0) {
      if constexpr (kMovesRegisters) ptx::setmaxnreg_inc<224>();
      consume(warp / kConsumerWarps);
    } else {
      if constexpr (kMovesRegisters) ptx::setmaxnreg_dec<56>();
      produce(role);
      // Even an independent kernel must not end first: the next one waits for it alone.
      ptx::pdl_wait();
    }
  }

 private:
  static constexpr bool kMovesRegisters = Traits::kHopper && Traits::kConsumers == 2;

  MOE_DEVICE bool is_split() const { return Traits::kHopper && splits_ > 1; }

  MOE_DEVICE void produce(int role) {
    if (role == 1) {
      WeightProducer<Traits>(pipeline_, p_.config.stages)
          .load(gemm_, p_.weights, work_, 0, [](int) {});
    } else if (role > 1) {
      PipelineState at{p_.config.stages};
      load_contiguous(pipeline_, at, gemm_, work_, p_.tokens);
    }
    ptx::cp_async_wait_all();
    __syncwarp();
    if constexpr (Traits::kHopper)
      if (is_split()) ptx::cluster_sync_relaxed();  // that barrier counts every thread
  }

  // Waits until all consumers of the cluster have read their last stage.
  MOE_DEVICE void await_free_stages() const {
    if (!is_split()) return ptx::named_barrier_sync<kGroupBarrier>(Traits::kConsumerThreads);
    if constexpr (Traits::kHopper) ptx::cluster_sync_relaxed();
  }

  MOE_DEVICE void consume(int index) {
    Consumer<Traits> consumer(pipeline_, p_.config.stages, index, gemm_.weights);
    const int n_tile = uniform(work_.span.first_n_tile + index),
              k_tiles = uniform(work_.span.k_tiles);
    const bool idle = n_tile >= gemm_.n_tiles;
    const ClusterReduce<Traits> reduce(pipeline_.stages, partials_arrived_, splits_, split_,
                                       idle ? 0 : work_.tile.tokens);
    if (idle) return consumer.skip(k_tiles), await_free_stages();

    float biases[4];
    load_biases(gemm_, 0, first_row(n_tile), biases);
    with_width<Traits>(work_.tile.tokens, [&](auto width) MOE_LAMBDA {
      Accumulators<decltype(width)> sums;
      consumer.multiply(gemm_, k_tiles, sums);
      await_free_stages();
      reduce.send(sums);
    });
    store(reduce, first_row(n_tile), biases);
  }

  // Each kind of epilogue has a loop of its own, so that the common ones do not branch.
  MOE_DEVICE void store(const ClusterReduce<Traits>& reduce, int row,
                        const float (&biases)[4]) const {
    using Out = typename Traits::Out;
    const int first_slot = work_.tile.first_slot;
    const int tokens = row < gemm_.weights.rows() ? work_.tile.tokens : 0;
    const uint32_t pitch = gemm_.out_pitch;
    char* const out = ptx::row_at(static_cast<char*>(gemm_.out), first_slot, pitch) +
                      (row >> gemm_.weights.gated) * sizeof(Out);
    const auto put = [&](int token, const auto& columns) {
      if (token < tokens) store_columns<Out>(ptx::row_at(out, token, pitch), columns);
    };
    if (std::is_same_v<Out, float> || (!gemm_.activated && !gemm_.slot_scales)) {
      reduce.receive([&](int token, float4 v) {
        const float columns[] = {v.x + biases[0], v.y + biases[1], v.z + biases[2],
                                 v.w + biases[3]};
        put(token, columns);
      });
    } else if constexpr (!std::is_same_v<Out, float>) {
      if (gemm_.plain)
        return reduce.receive([&](int token, float4 v) {
          const float columns[] = {silu(v.x) * v.y, silu(v.z) * v.w};
          put(token, columns);
        });
      reduce.receive([&](int token, float4 sums) {
        const float scale = gemm_.slot_scales && token < tokens
                                ? __ldcg(gemm_.slot_scales + first_slot + token)
                                : 1;
        float v[] = {sums.x * scale + biases[0], sums.y * scale + biases[1],
                     sums.z * scale + biases[2], sums.w * scale + biases[3]};
        activate(gemm_, v, [&](const auto& columns) { put(token, columns); });
      });
    }
  }

  const SplitKParams& p_;
  const Gemm& gemm_;
  ptx::MBarrier& partials_arrived_;
  Pipeline<Traits>& pipeline_;
  const uint32_t splits_, split_;
  WorkTile work_{};
};

template <typename Traits>
__global__ void __launch_bounds__(Traits::kThreads, split_k_blocks<Traits>())
    split_k_kernel(const __grid_constant__ SplitKParams p) {
  if constexpr (ptx::kHasWgmma || !Traits::kHopper) {
    extern __shared__ __align__(1024) char memory[];
    using Block = SplitKBlock<Traits>;
    Block(p, *reinterpret_cast<typename Block::SharedStorage*>(memory)).run();
  }
}

template <typename Traits>
void launch_split_k(const Launcher& on, const Gemm& gemm, int rows, const SplitKConfig& config,
                    Overlap overlap) {
  using SharedStorage = typename SplitKBlock<Traits>::SharedStorage;
  static_assert(offsetof(SharedStorage, pipeline.stages) <= kSplitKFixedBytes);
  constexpr auto kernel = split_k_kernel<Traits>;
  on.allow_all_shared_memory<kernel>();
  SplitKParams p{{}, {}, gemm, config, rows, overlap};
  if (Traits::kHopper)
    p.weights = Float16Format::Descriptors::of(gemm.weights, 1), p.tokens = map_rows(gemm, rows);
  on.launch_clusters(kernel, config.blocks(), config.splits, Traits::kThreads, config.shared_bytes,
                     p);
}

}  // namespace moe::cuda
