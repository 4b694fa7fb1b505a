// The kernel for many tokens an expert. It is persistent, and follows a planner.
//
//   consumer warps   the main loop and the epilogue
//   producer 0       the dynamic tile scheduler; publishes what the first GEMM has staged
//   producer 1       loads the weights
//   producers 2-3    load the tokens
#pragma once

#include "cuda/gemm/consumer.cuh"
#include "cuda/gemm/row_sources.cuh"
#include "cuda/gemm/weight_producer.cuh"
#include "cuda/gemm/weights_float.cuh"
#include "cuda/gemm/weights_nvfp4.cuh"
#include "cuda/kernels/params.cuh"
#include "cuda/ptx/pdl.cuh"

namespace moe::cuda {

template <typename Traits>
class PrefillBlock {
 public:
  using Descriptors = WeightDescriptors<Traits>;

  struct SharedStorage {
    ptx::MBarrier wants_work;  // the weights of the last work tile are nearly all requested
    Pipeline<Traits> pipeline;
  };

  MOE_DEVICE PrefillBlock(const KernelParams& p, const Descriptors& descriptors,
                          const TensorMap& rows, SharedStorage& shared)
      : p_(p),
        problem_(p.problem),
        config_(p.config),
        workspace_(p.workspace),
        descriptors_(descriptors),
        rows_(rows),
        wants_work_(shared.wants_work),
        pipeline_(shared.pipeline) {}

  MOE_DEVICE void run() {
    const int warp = uniform(threadIdx.x / kWarpSize),
              role = warp - (Traits::kWarps - kProducerWarps);
    pipeline_.init(warp, [&] { wants_work_.init(1); });
    ptx::pdl_wait();
    if (problem_.routing.tokens) ptx::pdl_launch_dependents();  // the finalize
    if (p_.is_done_by_decode()) return;

    if (role < 0) {
      if constexpr (Traits::kHopper) ptx::setmaxnreg_inc<kConsumerRegisters>();
      Consumer<Traits> consumer(pipeline_, config_.stages, warp / kConsumerWarps,
                                problem_.gemms[0].weights);
      consumer.run(problem_.gemms, problem_.num_gemms,
                   [](int, const WorkTile&, auto&) { return true; });
    } else {
      if constexpr (Traits::kHopper) ptx::setmaxnreg_dec<kProducerRegisters>();
      role == 0 ? schedule() : role == 1 ? load_weights() : load_tokens();
      ptx::cp_async_wait_all();
    }
  }

 private:
  // The main loop is written for two slices of fragments, but ptxas moves conversions up across the
  // wait that frees one. With 224 registers, CUDA 12.6's then runs out beside the widest tile, and
  // serializes every wgmma of the kernel. 232 leave room for a third slice.
  static constexpr int kConsumerRegisters = 232, kProducerRegisters = 40;

  // This warp alone pays for the chain of dependent loads from the counter to a work tile.
  MOE_DEVICE void schedule() {
    const auto claim = [&] {
      return uniform(lane_id() == 0 ? atomicAdd(&workspace_.plan->next_work_tile, 1) : 0);
    };
    const int token_tiles = __ldcg(&workspace_.plan->token_tiles);
    int number = claim(), first = 0;
    uint32_t phase = 0;
    // A work tile is stored only after the next has been asked for, so it is published one turn
    // late.
    PipelineState at{kWorkTiles}, last{kWorkTiles};
    bool unpublished = false;
#pragma unroll 1
    for (int g = 0; g < problem_.num_gemms; ++g) {
      const TileScheduler scheduler(config_.tilings[g], Traits::kConsumers, token_tiles, gridDim.x);
#pragma unroll 1
      for (; number < first + scheduler.count(); number = claim(), phase ^= 1) {
        WorkTile work{};
        work.gemm = g;
        work.counter = scheduler.locate(number - first, work.span);
        work.quota = config_.tilings[0].n_tiles;
        work.tile = workspace_.token_tiles[work.counter];
        pipeline_.push(work, at);
        if (unpublished) publish_staged(pipeline_, last, workspace_.counters), last.advance();
        unpublished = g + 1 < problem_.num_gemms;
        // A work tile that is claimed early is one that an idle block cannot take.
        wants_work_.sleep(phase);
      }
      first += scheduler.count();
    }
    pipeline_.push_end(at);
    if (unpublished) publish_staged(pipeline_, last, workspace_.counters);
  }

  MOE_DEVICE void load_weights() {
    constexpr int kLeadStages = 3;  // about as long as a claim takes
    WeightProducer<Traits> producer(pipeline_, config_.stages);
    pipeline_.for_each_work_tile([&](const WorkTile& work, PipelineState) {
      const int g = uniform(work.gemm);
      bool asked = false;
      producer.load(problem_.gemms[g], descriptors_.of[g], work, config_.stage_clocks,
                    [&](int stages_left) {
                      if (asked || stages_left > kLeadStages) return;
                      if (lane_id() == 0) wants_work_.arrive();
                      asked = true;
                    });
    });
  }

  MOE_DEVICE void load_tokens() {
    PipelineState at{config_.stages};
    pipeline_.for_each_work_tile([&](const WorkTile& work, PipelineState) {
      if (uniform(work.gemm) > 0)
        return load_staged(pipeline_, at, problem_.gemms[1], work,
                           workspace_.counters + work.counter);
      if constexpr (Traits::kHopper && !Traits::kFp8)
        if (!problem_.gemms[0].gathered)
          return load_contiguous(pipeline_, at, problem_.gemms[0], work, rows_);
      load_gathered(pipeline_, at, problem_.gemms[0], work, [&](int token) {
        const int slot = work.tile.first_slot + token;
        return problem_.routing.tokens ? __ldcg(workspace_.row_of_slot + slot) : slot;
      });
    });
  }

  const KernelParams& p_;
  const Problem& problem_;
  const Config& config_;
  const Workspace& workspace_;
  const Descriptors& descriptors_;
  const TensorMap& rows_;
  ptx::MBarrier& wants_work_;
  Pipeline<Traits>& pipeline_;
};

template <typename Traits>
__global__ void __launch_bounds__(Traits::kThreads, 1)
    prefill_kernel(const __grid_constant__ KernelParams p,
                   const __grid_constant__ WeightDescriptors<Traits> descriptors,
                   const __grid_constant__ TensorMap rows) {
  if constexpr (ptx::kHasWgmma || !Traits::kHopper) {
    extern __shared__ __align__(1024) char memory[];
    using Block = PrefillBlock<Traits>;
    Block(p, descriptors, rows, *reinterpret_cast<typename Block::SharedStorage*>(memory)).run();
  }
}

template <typename Traits>
void launch_prefill(const Launcher& on, const KernelParams& p) {
  using SharedStorage = typename PrefillBlock<Traits>::SharedStorage;
  static_assert(offsetof(SharedStorage, pipeline.stages) <=
                kPrefillFixedBytes + KernelShape::of<Traits>().table_bytes);
  constexpr auto kernel = prefill_kernel<Traits>;
  on.allow_all_shared_memory<kernel>();
  const Problem& problem = p.problem;
  const bool contiguous = Traits::kHopper && !problem.gemms[0].gathered;
  on.launch_pdl(kernel, on.gpu().multiprocessors, Traits::kThreads, p.config.shared_bytes, p,
                WeightDescriptors<Traits>(problem),
                contiguous ? map_rows(problem.gemms[0], problem.groups.total_rows()) : TensorMap{});
}

}  // namespace moe::cuda
