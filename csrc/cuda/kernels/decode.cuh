// The kernel for few tokens an expert: sort, both GEMMs and finalize in one cooperative launch.
//
//   consumer warps   the histogram, then the main loop and the epilogue
//   producer 0       prepares the workspace; publishes what the first GEMM has staged
//   producer 1       turns the block's Stream-K range into work tiles, and loads their weights
//   producers 2-3    load the tokens
//   all warps        the finalize
//
// A block starts as soon as it has its own histogram. What the other blocks prepare meanwhile,
// zeroed counters and sentinels, is needed only later, and is awaited there, at `grid_ready`.
#pragma once

#include <cooperative_groups.h>

#include "cuda/gemm/consumer.cuh"
#include "cuda/gemm/row_sources.cuh"
#include "cuda/gemm/weight_producer.cuh"
#include "cuda/gemm/weights_float.cuh"
#include "cuda/gemm/weights_nvfp4.cuh"
#include "cuda/kernels/params.cuh"
#include "cuda/kernels/prefetch.cuh"
#include "cuda/moe/bitmap.cuh"
#include "cuda/moe/finalize.cuh"
#include "cuda/ptx/pdl.cuh"
#include "cuda/scheduler/fixup.cuh"
#include "cuda/scheduler/planner.cuh"

namespace moe::cuda {

// A barrier of the grid, met by one warp of each block. It shares grid.sync()'s word, the only one
// that is known to be zeroed, and so its rule: the arrivals add up to a flip of the top bit.
MOE_DEVICE void sync_grid_by_warp() {
  int* const word =
      reinterpret_cast<int*>(&cooperative_groups::details::get_grid_workspace()->barrier);
  const int before = ptx::warp_add(word, blockIdx.x ? 1 : 0x80000000 - (gridDim.x - 1));
  while (__any_sync(kAllLanes, (ptx::load_acquire(word) ^ before) >= 0)) continue;
}

// The grid fills an array, with one warp of each block.
template <typename Word>
MOE_DEVICE void fill(Word* words, int count, Word word) {
#pragma unroll 1
  for (int first = blockIdx.x * kWarpSize; first < count; first += gridDim.x * kWarpSize)
    if (first + lane_id() < count) __stcg(words + first + lane_id(), word);
}

template <typename Traits>
class DecodeBlock {
 public:
  using Descriptors = WeightDescriptors<Traits>;

  struct SharedStorage {
    Histogram histogram;
    bool prefill_chosen;
    int rows[kRowWarps][Traits::kTileTokens];  // of the input, for the tile being gathered
    ptx::MBarrier histogram_ready;
    ptx::MBarrier sentinels_written;  // into this block's fix-up buffers
    ptx::MBarrier grid_ready;         // every block has prepared its part of the workspace
    Pipeline<Traits> pipeline;        // the routing bitmap follows its last stage
  };

  MOE_DEVICE DecodeBlock(const KernelParams& p, const Descriptors& descriptors,
                         SharedStorage& shared)
      : problem_(p.problem),
        config_(p.config),
        workspace_(p.workspace),
        routing_(p.problem.routing),
        descriptors_(descriptors),
        shared_(shared),
        histogram_(shared.histogram),
        pipeline_(shared.pipeline),
        bitmap_(routing_, config_.routing, pipeline_.stages + config_.stages) {}

  MOE_DEVICE void run() {
    const int warp = uniform(threadIdx.x / kWarpSize);
    pipeline_.init(warp, [&] {
      shared_.histogram_ready.init(Traits::kConsumerThreads);
      shared_.sentinels_written.init(1), shared_.grid_ready.init(1);
    });

    Finalize finalize;
    if (warp < kFirstProducer) {
      compute_histogram();
      shared_.histogram_ready.arrive();
      if (!await_histogram()) return;
      if constexpr (kMovesRegisters) ptx::setmaxnreg_inc<112>();
      if (!routing_.tokens)
        zero_leftover_rows(Consumers(), histogram_, config_.groups, problem_.gemms[0]);
      consume(warp / kConsumerWarps);
      if (!routing_.tokens) return;
      if constexpr (kMovesRegisters) {
        Consumers().sync();  // setmaxnreg wants a barrier between two uses
        ptx::setmaxnreg_dec<96>();
        ptx::named_barrier_arrive<kBlockBarrier>(Traits::kThreads);
      }
      finalize = find_finalize(warp);
    } else {
      if constexpr (kMovesRegisters) ptx::setmaxnreg_dec<32>();
      produce(warp - kFirstProducer);
      if (!routing_.tokens) return ptx::cp_async_wait_all();
      finalize = find_finalize(warp);
      // Asking for registers that are not yet free would spin.
      if constexpr (kMovesRegisters)
        ptx::named_barrier_sync<kBlockBarrier>(Traits::kThreads), ptx::setmaxnreg_inc<96>();
    }

    config_.routing.polls_products ? shared_.grid_ready.wait(0)
                                   : cooperative_groups::this_grid().sync();
    finalize.run<typename Traits::Out, true>(routing_, config_.routing.finalize_warps,
                                             problem_.gemms[1]);
  }

 private:
  using Consumers = ThreadGroup<Traits::kConsumerThreads>;
  static constexpr int kFirstProducer = Traits::kWarps - kProducerWarps;
  // Twenty warps start with 96 registers each, too few for the consumers' wgmmas.
  static constexpr bool kMovesRegisters = Traits::kHopper && Traits::kConsumers == 4;
  static_assert(Traits::kTileTokens <= kMaxDecodeTileTokens &&
                Traits::kConsumers <= kMaxDecodeConsumers);

  MOE_DEVICE Fixup<Traits::kConsumers> fixup(int gemm) const {
    return {workspace_.partials[gemm], workspace_.partial_tokens};
  }

  // ---- Consumers ----

  // If the prefill kernel turns out to be the faster, this also plans its tiles.
  MOE_DEVICE void compute_histogram() {
    const Consumers threads;
    const Groups& groups = config_.groups;
    const auto work_of = [&](int tokens) {
      const int tiles = ceil_div(tokens, Traits::kTileTokens);
      return tiles * config_.costs.of_stage(tokens, tiles);
    };
    if (config_.routing.bitmap_words)
      bitmap_.build(threads, histogram_.counts);
    else if (groups.layout == Groups::kDense)
      return histogram_.fill_evenly(groups.size, groups.capacity, work_of(groups.capacity));
    else
      histogram_.count(threads, groups);
    histogram_.scan(threads, groups, work_of);
    if (!config_.device_chooses) return;
    ptx::pdl_launch_dependents();  // the prefill kernel
    threads.sync();
    const bool prefill = !uniform(config_.model.prefers_decode(histogram_.load(groups.size)));
    if (uniform(threadIdx.x) == 0) shared_.prefill_chosen = prefill;
    if (!prefill) return;
    threads.sync();
    plan_tiles(threads, histogram_, groups, config_.model.prefill, workspace_.plan,
               workspace_.token_tiles, workspace_.counters);
  }

  // Returns whether this kernel does the work.
  MOE_DEVICE bool await_histogram() {
    shared_.histogram_ready.wait(0);
    return !config_.device_chooses || !uniform(shared_.prefill_chosen);
  }

  MOE_DEVICE void consume(int index) {
    Consumer<Traits> consumer(pipeline_, config_.stages, index, problem_.gemms[0].weights);
    consumer.run(problem_.gemms, problem_.num_gemms,
                 [&](int gemm, const WorkTile& work, auto& sums) MOE_LAMBDA {
                   const auto partials = fixup(gemm);
                   if (uniform(work.span.first_k_tile) > 0) {
                     shared_.sentinels_written.wait(0);
                     partials.send(work.tile.tokens, sums);
                     return false;
                   }
                   if (const int peers = uniform(work.peers)) {
                     shared_.grid_ready.wait(0);
                     partials.receive(peers, uniform(work.tile.tokens), sums);
                   }
                   return true;
                 });
  }

  // ---- Producers ----

  // Each warp goes to its own code before it waits: fetching that takes as long as the histogram.
  MOE_DEVICE void produce(int role) {
    if (role == 0) {
      if constexpr (Traits::kHopper) prefetch_inputs(problem_);
      if (!await_histogram()) return;
      prepare_workspace();
      pipeline_.for_each_work_tile([&](const WorkTile& work, PipelineState place) {
        if (uniform(work.gemm) + 1 < problem_.num_gemms)
          publish_staged(pipeline_, place, workspace_.counters);
      });
    } else if (role == 1) {
      PrefetchedId id;  // of route l, in lane l
      if (config_.routing.single_token)
        id = PrefetchedId(routing_.routes, routing_.first_token, lane_id());
      if (await_histogram()) schedule_and_load_weights(id);
    } else {
      if constexpr (Traits::kHopper && std::is_same_v<typename Traits::Format, Nvfp4Format>)
        if (role == 2 && !config_.routing.single_token) prefetch_weights(problem_);
      if (await_histogram()) load_tokens(shared_.rows[role - 2]);
    }
  }

  // By one warp.
  MOE_DEVICE StreamKRange find_range(int gemm, WeightTiling tiling) const {
    const int experts = config_.groups.size;
    const int length =
        config_.partitions[gemm].range_length(histogram_.work_before[experts], tiling);
    const int begin = blockIdx.x * length, stages = tiling.passes * tiling.k_tiles;
    const int expert = histogram_.expert_at(begin, stages, experts);
    const TokenGroup group = histogram_.group(expert);
    return StreamKRange::at(length, expert, begin - histogram_.work_before[expert] * stages,
                            config_.costs.of_stage(group.tokens, group.tiles(Traits::kTileTokens)));
  }

  // Writes this block's part of what the others will poll, and then meets them.
  MOE_DEVICE void prepare_workspace() {
    const int experts = config_.groups.size;
#pragma unroll 1
    for (int g = 0; g < problem_.num_gemms; ++g) {
      const WeightTiling tiling = config_.tilings[g];
      StreamKRange range = find_range(g, tiling);
      // Only a range that begins inside a pass makes this block a peer.
      if (uniform(range.expert == experts || range.stage % tiling.k_tiles == 0)) continue;
      const WorkTile work =
          range.next<Traits>(histogram_.group(range.expert), config_.costs, tiling);
      fixup(g).write_sentinels(uniform(work.tile.tokens));
    }
    __syncwarp();
    if (lane_id() == 0) shared_.sentinels_written.arrive();
    // An empty plan tells the prefill kernel that the work is done.
    if (config_.device_chooses)
      fill(reinterpret_cast<int*>(workspace_.plan), sizeof(Plan) / sizeof(int), 0);
    fill(workspace_.counters, experts, 0);
    if (config_.routing.polls_products)
      fill(static_cast<uint4*>(problem_.gemms[1].out),
           uniform(histogram_.offsets[experts]) * (problem_.gemms[1].out_pitch / sizeof(uint4)),
           ptx::sentinels());
    sync_grid_by_warp();
    if (lane_id() == 0) shared_.grid_ready.arrive();
  }

  MOE_DEVICE void schedule_and_load_weights(PrefetchedId id) {
    const int experts = config_.groups.size;
    PipelineState work_at{kWorkTiles};
    WeightProducer<Traits> producer(pipeline_, config_.stages);
#pragma unroll 1
    for (int g = 0; g < problem_.num_gemms; ++g) {
      const WeightTiling tiling = config_.tilings[g];
      StreamKRange range = find_range(g, tiling);
#pragma unroll 1
      while (uniform(range.left > 0 && range.expert < experts)) {
        const TokenGroup group = histogram_.group(range.expert);
        const int tiles = group.tiles(Traits::kTileTokens);
        if (uniform(range.stage == tiles * tiling.passes * tiling.k_tiles)) {
          range.expert = histogram_.next_busy(uniform(range.expert) + 1, experts), range.stage = 0;
          continue;
        }
        WorkTile work = range.next<Traits>(group, config_.costs, tiling);
        work.gemm = g;
        work.quota = tiles * config_.tilings[0].n_tiles;
        if (config_.routing.single_token) {
          // The shuffle comes first, or the compiler would wait for the id before the loops.
          work.tile.expert = id.in_lane(range.expert).expert(routing_.routes, range.expert);
          if (uniform(work.tile.expert) < 0) continue;
        }
        pipeline_.push(work, work_at);
        producer.load(problem_.gemms[g], descriptors_.of[g], work, config_.stage_clocks,
                      [](int) {});
      }
    }
    pipeline_.push_end(work_at);
  }

  MOE_DEVICE void load_tokens(int* rows) {
    PipelineState at{config_.stages};
    pipeline_.for_each_work_tile([&](const WorkTile& work, PipelineState) {
      if (uniform(work.gemm) > 0) {
        shared_.grid_ready.sleep(0);
        return load_staged(pipeline_, at, problem_.gemms[1], work,
                           workspace_.counters + work.counter);
      }
      const TokenTile& tile = work.tile;
      if (config_.routing.bitmap_words)
        bitmap_.list(tile.expert, tile.first_slot - histogram_.offsets[tile.expert], tile.tokens,
                     rows);
      load_gathered(pipeline_, at, problem_.gemms[0], work, [&](int token) {
        if (config_.routing.bitmap_words) return rows[token];
        return config_.routing.single_token ? routing_.row(0, tile.first_slot)
                                            : tile.first_slot + token;
      });
    });
  }

  // ---- All warps ----

  // The producers end first, and so take the first tasks.
  MOE_DEVICE Finalize find_finalize(int warp) const {
    const int task = (Traits::kWarps - 1 - warp) * gridDim.x + blockIdx.x;
    return Finalize(routing_, config_.routing.finalize_warps, task, [&](int token, int choice) {
      const int expert = routing_.routes.expert(routing_.first_token + token, choice),
                here = max(expert, 0);
      const int slot =
          config_.routing.single_token
              ? choice
              : histogram_.offsets[here] + bitmap_.rank(here, routing_.row(token, choice));
      return expert < 0 ? -1 : slot;
    });
  }

  const Problem& problem_;
  const Config& config_;
  const Workspace& workspace_;
  const Routing& routing_;
  const Descriptors& descriptors_;
  SharedStorage& shared_;
  Histogram& histogram_;
  Pipeline<Traits>& pipeline_;
  const RoutingBitmap bitmap_;
};

template <typename Traits>
__global__ void __launch_bounds__(Traits::kThreads, 1)
    decode_kernel(const __grid_constant__ KernelParams p,
                  const __grid_constant__ WeightDescriptors<Traits> descriptors) {
  if constexpr (ptx::kHasWgmma || !Traits::kHopper) {
    extern __shared__ __align__(1024) char memory[];
    using Block = DecodeBlock<Traits>;
    Block(p, descriptors, *reinterpret_cast<typename Block::SharedStorage*>(memory)).run();
  }
}

template <typename Traits>
void launch_decode(const Launcher& on, const KernelParams& p) {
  using SharedStorage = typename DecodeBlock<Traits>::SharedStorage;
  static_assert(offsetof(SharedStorage, pipeline.stages) <= kDecodeFixedBytes);
  constexpr auto kernel = decode_kernel<Traits>;
  on.allow_all_shared_memory<kernel>();
  on.launch_cooperative(kernel, on.gpu().multiprocessors, Traits::kThreads, p.config.shared_bytes,
                        p, WeightDescriptors<Traits>(p.problem));
}

}  // namespace moe::cuda
