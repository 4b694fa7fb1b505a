// The kernel for few tokens an expert: sort, both GEMMs and finalize in one launch.
//
//   consumer warps   the histogram, then the main loop and the epilogue
//   producer 0       the roll call; publishes what the first GEMM has staged
//   producer 1       turns the block's Stream-K ranges into work tiles, and loads their weights
//   producers 2-3    load the tokens
//   all warps        the finalize
//
// A block starts as soon as it has its range and its own histogram. What the other blocks prepare
// meanwhile, zeroed counters and sentinels, is needed only later, and is awaited there, at
// `grid_ready`. Nobody waits for the finalize, so each block does its own part, however late.
//
// With kMega it is the Mega MoE kernel, whose tokens are all ranks': see comm/exchange.cuh.
#pragma once

#include "cuda/comm/exchange.cuh"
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
#include "cuda/scheduler/roll_call.cuh"

namespace moe::cuda {

// One warp fills a range's share of an array.
template <typename Word>
MOE_DEVICE void fill_share(int range, Word* words, int count, Word word) {
#pragma unroll 1
  for (int first = range * kWarpSize; first < count; first += gridDim.x * kWarpSize)
    if (first + lane_id() < count) __stcg(words + first + lane_id(), word);
}

struct NoExchange {
  using SharedStorage = char;
  MOE_DEVICE NoExchange(const Routes&, SharedStorage&, const NotMega&) {}
};

template <typename Traits>
class DecodeBlock {
 public:
  using MaybeExchange = std::conditional_t<Traits::kMega, Exchange<Traits>, NoExchange>;
  using Descriptors = WeightDescriptors<Traits>;

  struct SharedStorage {
    Histogram histogram;
    bool prefill_chosen;
    RollCall* roll_call;
    int range, orphans;                        // see RollCall
    int last_pieces;                           // how many of the last GEMM this block has taken
    int rows[kRowWarps][Traits::kTileTokens];  // of the input, for the tile being gathered
    ptx::MBarrier histogram_ready;             // and the range is claimed
    ptx::MBarrier sentinels_written;           // into that range's fix-up buffers
    ptx::MBarrier grid_ready;  // all of the workspace is prepared, and the orphans are known
    typename MaybeExchange::SharedStorage exchange;
    Pipeline<Traits> pipeline;  // the routing bitmap follows its last stage
  };

  MOE_DEVICE DecodeBlock(const KernelParams& p, const Descriptors& descriptors,
                         SharedStorage& shared, const MegaParamsOf<Traits>& mega)
      : problem_(p.problem),
        config_(p.config),
        workspace_(p.workspace),
        routing_(p.problem.routing),
        descriptors_(descriptors),
        shared_(shared),
        histogram_(shared.histogram),
        pipeline_(shared.pipeline),
        bitmap_(routing_, config_.routing, pipeline_.stages + config_.stages),
        exchange_(routing_.routes, shared.exchange, mega) {}

  MOE_DEVICE void run(LaunchState<RollCall>& state) {
    const int warp = uniform(threadIdx.x / kWarpSize);
    if (warp == kFirstProducer) state.prefetch();
    pipeline_.init(warp, [&] {
      shared_.histogram_ready.init(Traits::kConsumerThreads + 1);
      shared_.sentinels_written.init(1), shared_.grid_ready.init(1);
      if constexpr (Traits::kMega) shared_.exchange.enrolled.init(1);
    });
    // Local W4A8 follows round_inputs_to_fp8, which has waited, and writes only the rows.
    if (!Traits::kFp8 || Traits::kMega || warp >= Traits::kWarps - kRowWarps) ptx::pdl_wait();

    Finalize finalize;
    if (warp < kFirstProducer) {
      compute_histogram();
      shared_.histogram_ready.arrive();
      if (!await_histogram()) return;
      if constexpr (kMovesRegisters) ptx::setmaxnreg_inc<112>();
      if (!is_routed())
        zero_leftover_rows(Consumers(), histogram_, problem_.groups, problem_.gemms[0]);
      consume(warp / kConsumerWarps);
      if (!is_routed()) return;
      if constexpr (kMovesRegisters) {
        Consumers().sync();  // setmaxnreg wants a barrier between two uses
        ptx::setmaxnreg_dec<96>();
        ptx::named_barrier_arrive<kBlockBarrier>(Traits::kThreads);
        finalize = find_finalize(warp);
      }
    } else {
      if constexpr (kMovesRegisters) ptx::setmaxnreg_dec<32>();
      produce(warp - kFirstProducer, state);
      if (!is_routed() || (chooses() && !await_histogram())) return ptx::cp_async_wait_all();
      if constexpr (kMovesRegisters) {
        finalize = find_finalize(warp);
        // Asking for registers that are not yet free would spin.
        ptx::named_barrier_sync<kBlockBarrier>(Traits::kThreads), ptx::setmaxnreg_inc<96>();
      }
    }
    if constexpr (!kMovesRegisters) finalize = find_finalize(warp);

    config_.routing.polls_products ? shared_.grid_ready.wait(0) : await_products(warp);
    finalize.run<typename Traits::Out, true>(routing_, config_.routing.finalize_warps,
                                             problem_.gemms[1]);
  }

 private:
  using Consumers = ThreadGroup<Traits::kConsumerThreads>;
  static constexpr int kFirstProducer = Traits::kWarps - kProducerWarps;
  // Twenty warps start with 96 registers each, too few for the wgmmas of wide tiles.
  static constexpr bool kMovesRegisters =
      Traits::kHopper && Traits::kConsumers == 4 && Traits::kTileTokens > 16;
  static_assert(Traits::kTileTokens <= kMaxDecodeTileTokens &&
                Traits::kConsumers <= kMaxDecodeConsumers);

  MOE_DEVICE bool is_routed() const { return Traits::kRoutedOnly || routing_.tokens; }
  MOE_DEVICE bool chooses() const { return !Traits::kRoutedOnly && config_.device_chooses; }

  MOE_DEVICE int phases() const {
    if constexpr (Traits::kMega)
      return exchange_.phases();
    else
      return problem_.num_gemms;
  }

  MOE_DEVICE Phase phase(int index) const {
    if constexpr (Traits::kMega)
      return exchange_.phase(index, config_.partitions);
    else
      return {index, 0, problem_.groups.size, config_.partitions[index]};
  }

  MOE_DEVICE Fixup<Traits::kConsumers> fixup(int gemm, int range) const {
    return {workspace_.partials[gemm], workspace_.partial_tokens, range};
  }

  // ---- Consumers ----

  // If the prefill kernel turns out to be the faster, this also plans the tiles of plain groups.
  MOE_DEVICE void compute_histogram() {
    const Consumers threads;
    const Groups& groups = problem_.groups;
    const auto work_of = [&](int tokens) {
      const int tiles = ceil_div(tokens, Traits::kTileTokens);
      return tiles * config_.costs.of_stage(tokens, tiles);
    };
    if constexpr (Traits::kMega)
      exchange_.dispatch(threads, bitmap_, histogram_.counts);
    else if (is_routed())
      bitmap_.build(threads, histogram_.counts);
    else if (groups.layout == Groups::kDense)
      return histogram_.fill_evenly(groups.size, groups.capacity, work_of(groups.capacity));
    else
      histogram_.count(threads, groups);
    histogram_.scan(threads, groups, work_of);
    if (!chooses()) return;
    ptx::pdl_launch_dependents();  // the prefill kernel, or its planner
    threads.sync();
    const bool prefill = !uniform(config_.model.prefers_decode(histogram_.load(groups.size)));
    if (uniform(threadIdx.x) == 0) shared_.prefill_chosen = prefill;
    if (!prefill) return;
    if (is_routed()) {  // a plan that is not empty has the planner make the real one
      if (uniform(threadIdx.x) == 0) workspace_.plan->token_tiles = 1;
      return;
    }
    threads.sync();
    plan_tiles(threads, histogram_, groups, config_.model.prefill, workspace_.plan,
               workspace_.token_tiles, workspace_.counters);
  }

  // Returns whether this kernel does the work.
  MOE_DEVICE bool await_histogram() {
    shared_.histogram_ready.wait(0);
    return !chooses() || !uniform(shared_.prefill_chosen);
  }

  MOE_DEVICE void consume(int index) {
    Consumer<Traits> consumer(pipeline_, config_.stages, index, problem_.gemms[0].weights);
    consumer.run(
        problem_.gemms, problem_.num_gemms,
        [&](int gemm, const WorkTile& work, auto& sums) MOE_LAMBDA {
          if (uniform(work.span.first_k_tile) > 0) {
            shared_.sentinels_written.wait(0);
            fixup(gemm, uniform(work.range)).send(work.tile.tokens, sums);
            return false;
          }
          if (const int peers = uniform(work.peers)) {
            shared_.grid_ready.wait(0);
            fixup(gemm, uniform(work.range)).receive(peers, uniform(work.tile.tokens), sums);
          }
          return true;
        });
  }

  // ---- Producers ----

  // Each warp goes to its own code before it waits: fetching that takes as long as the histogram.
  MOE_DEVICE void produce(int role, LaunchState<RollCall>& state) {
    if (role == 0) {
      RollCall& roll_call = state.enter();
      const int range = roll_call.claim();
      if constexpr (Traits::kMega) exchange_.enrol(roll_call, range);
      if (lane_id() == 0)
        shared_.roll_call = &roll_call, shared_.range = range, shared_.histogram_ready.arrive();
      if (!await_histogram()) return;
      meet_grid(roll_call, range);
      pipeline_.for_each_work_tile([&](const WorkTile& work, PipelineState place) {
        if (uniform(work.gemm) + 1 < problem_.num_gemms)
          publish_staged(pipeline_, place, workspace_.counters);
      });
    } else if (role == 1) {
      if (await_histogram()) schedule_and_load_weights();
    } else {
      if constexpr (Traits::kHopper && !Traits::kMega) {
        if (role == 3) prefetch_inputs(problem_);
        if constexpr (Traits::kFp8 || std::is_same_v<typename Traits::Format, Nvfp4Format>)
          if (role == 2) prefetch_weights(problem_);
      }
      if (await_histogram()) load_tokens(shared_.rows[role - 2]);
    }
  }

  // By one warp.
  MOE_DEVICE StreamKRange find_range(const Phase& phase, int index) const {
    const WeightTiling& tiling = config_.tilings[phase.gemm];
    const int before = phase.first_expert ? histogram_.work_before[phase.first_expert] : 0;
    const int length =
        phase.partition.range_length(histogram_.work_before[phase.end_expert] - before, tiling);
    const int steps = tiling.all_steps(), begin = before * steps + index * length;
    const int expert = histogram_.expert_at(begin, steps, phase.end_expert);
    const TokenGroup group = histogram_.group(expert);
    return StreamKRange::at(length, expert, begin - histogram_.work_before[expert] * steps,
                            config_.costs.of_stage(group.tokens, group.tiles(Traits::kTileTokens)));
  }

  MOE_DEVICE void meet_grid(RollCall& roll_call, int own) {
    if (own < 0 && lane_id() == 0) shared_.sentinels_written.arrive();
    const auto prepare = [&](int range) {
      write_fixup_sentinels(range);
      __syncwarp();
      if (range == own && lane_id() == 0) shared_.sentinels_written.arrive();
      prepare_workspace(range);
    };
    // A late block of the Mega MoE has no histogram, and so cannot help.
    const int orphans = Traits::kMega && own < 0 ? 0 : roll_call.meet(own, prepare);
    if (lane_id() == 0) shared_.orphans = orphans, shared_.grid_ready.arrive();
  }

  MOE_DEVICE void write_fixup_sentinels(int index) {
#pragma unroll 1
    for (int i = 0; i < phases(); ++i) {
      const Phase phase = this->phase(i);
      const WeightTiling& tiling = config_.tilings[phase.gemm];
      StreamKRange range = find_range(phase, index);
      // Only a range that begins inside a pass is a peer.
      if (uniform(range.expert == phase.end_expert || range.step % tiling.steps == 0)) continue;
      const WorkTile work =
          range.next<Traits>(histogram_.group(range.expert), config_.costs, tiling);
      fixup(phase.gemm, phase.first_buffer + index).write_sentinels(uniform(work.tile.tokens));
    }
  }

  // A range's share of what else the blocks will poll.
  MOE_DEVICE void prepare_workspace(int range) {
    const int experts = problem_.groups.size;
    // An empty plan tells the prefill kernel that the work is done.
    if (chooses())
      fill_share(range, reinterpret_cast<int*>(workspace_.plan), sizeof(Plan) / sizeof(int), 0);
    fill_share(range, workspace_.counters, experts, 0);
    if (config_.routing.polls_products)
      fill_share(
          range, static_cast<uint4*>(problem_.gemms[1].out),
          uniform(histogram_.offsets[experts]) * (problem_.gemms[1].out_pitch / sizeof(uint4)),
          ptx::sentinels());
  }

  // The second GEMM waits for the first, so a block goes on only when all of that is claimed.
  MOE_DEVICE void schedule_and_load_weights() {
    PipelineState work_at{kWorkTiles};
    WeightProducer<Traits> producer(pipeline_, config_.stages);
#pragma unroll 1
    for (int i = 0; i < phases(); ++i) {
      const Phase phase = this->phase(i);
      const int g = phase.gemm;
      StreamKClaim claim{uniform(shared_.range)};
      int pieces = 0;
#pragma unroll 1
      do {
        if (claim.range < 0) continue;
        pieces += claim.end_piece - claim.first_piece;
        for_each_work_tile_of(claim, phase, [&](const WorkTile& work) {
          pipeline_.push(work, work_at);
          producer.load(problem_.gemms[g], descriptors_.of[g], work, config_.stage_clocks,
                        [](int) {});
        });
      } while (__any_sync(kAllLanes, (claim = adopt(i)).range >= 0));
      if (lane_id() == 0) shared_.last_pieces = pieces;
    }
    pipeline_.push_end(work_at);
  }

  MOE_DEVICE StreamKClaim adopt(int phase) {
    shared_.grid_ready.sleep(0);
    const int orphans = uniform(shared_.orphans);
    return shared_.roll_call->adopt(phase, orphans);
  }

  template <typename Use>
  MOE_DEVICE void for_each_work_tile_of(StreamKClaim claim, const Phase& phase, Use use) const {
    const WeightTiling& tiling = config_.tilings[phase.gemm];
    const int experts = phase.end_expert;
    StreamKRange range = find_range(phase, claim.range);
    const int from = range.left_at(claim.first_piece), to = range.left_at(claim.end_piece);
#pragma unroll 1
    while (uniform(range.left > to && range.expert < experts)) {
      const TokenGroup group = histogram_.group(range.expert);
      const int tiles = group.tiles(Traits::kTileTokens);
      if (uniform(range.step == tiles * tiling.all_steps())) {
        range.expert = histogram_.next_busy(uniform(range.expert) + 1, experts), range.step = 0;
        continue;
      }
      const bool claimed = uniform(range.left <= from);
      WorkTile work = range.next<Traits>(group, config_.costs, tiling, claimed ? to : from);
      work.gemm = phase.gemm, work.range = phase.first_buffer + claim.range;
      work.quota = tiles * config_.tilings[0].n_tiles;
      if (claimed) use(work);
    }
  }

  MOE_DEVICE void load_tokens(int* rows) {
    PipelineState at{config_.stages};
    pipeline_.for_each_work_tile([&](const WorkTile& work, PipelineState place) {
      if constexpr (Traits::kMega) address_products(work, place, rows);
      if (uniform(work.gemm) > 0) {
        shared_.grid_ready.sleep(0);
        return load_staged(pipeline_, at, problem_.gemms[1], work,
                           workspace_.counters + work.counter);
      }
      const TokenTile& tile = work.tile;
      if (is_routed()) list_rows(tile, rows);
      if constexpr (Traits::kMega) exchange_.await_rows(rows, uniform(tile.tokens));
      load_gathered(pipeline_, at, problem_.gemms[0], work,
                    [&](int token) { return is_routed() ? rows[token] : tile.first_slot + token; });
    });
  }

  MOE_DEVICE void list_rows(const TokenTile& tile, int* rows) const {
    bitmap_.list(tile.expert, tile.first_slot - histogram_.offsets[tile.expert], tile.tokens, rows);
  }

  // A thread for each token.
  MOE_DEVICE void address_products(const WorkTile& work, PipelineState place, int* rows) const {
    static_assert(Traits::kTileTokens <= kRowThreads);
    if (uniform(work.gemm) > 0) {
      const int token = threadIdx.x % kRowThreads, tokens = work.tile.tokens;
      list_rows(work.tile, rows);
      char* const product = exchange_.product_of(work.tile.expert, rows[min(token, tokens - 1)],
                                                 problem_.gemms[1].out_pitch);
      if (token < tokens) pipeline_.products.of[place.index][token] = product;
    }
    pipeline_.products.ready.arrive(place);
  }

  // ---- All warps ----

  // The producers end first, and so take the first tasks.
  MOE_DEVICE Finalize find_finalize(int warp) const {
    const int task = (Traits::kWarps - 1 - warp) * gridDim.x + blockIdx.x;
    return Finalize(routing_, config_.routing.finalize_warps, task, [&](int token, int choice) {
      if constexpr (Traits::kMega) return exchange_.slot_of(token, choice);
      const int expert = routing_.routes.expert(routing_.first_token + token, choice),
                here = max(expert, 0);
      const int slot = histogram_.offsets[here] + bitmap_.rank(here, routing_.row(token, choice));
      return expert < 0 ? -1 : slot;
    });
  }

  MOE_DEVICE void await_products(int warp) const {
    ptx::named_barrier_sync<kFinalizeBarrier>(Traits::kThreads);
    if constexpr (Traits::kMega) {
      if (warp == 0) exchange_.combine(uniform(shared_.last_pieces));
    } else if (warp == 0) {
      shared_.roll_call->finish(shared_.last_pieces);
    }
    ptx::named_barrier_sync<kFinalizeBarrier>(Traits::kThreads);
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
  const MaybeExchange exchange_;
};

template <typename Traits>
__global__ void __launch_bounds__(Traits::kThreads, 1)
    decode_kernel(const __grid_constant__ KernelParams p,
                  const __grid_constant__ WeightDescriptors<Traits> descriptors,
                  LaunchState<RollCall>* state, const __grid_constant__ MegaParamsOf<Traits> mega) {
  if constexpr (ptx::kHasWgmma || !Traits::kHopper) {
    extern __shared__ __align__(1024) char memory[];
    using Block = DecodeBlock<Traits>;
    Block(p, descriptors, *reinterpret_cast<typename Block::SharedStorage*>(memory), mega)
        .run(*state);
  }
}

template <typename Traits>
void launch_decode(const Launcher& on, const KernelParams& p, const MegaParamsOf<Traits>& mega) {
  using SharedStorage = typename DecodeBlock<Traits>::SharedStorage;
  static_assert(offsetof(SharedStorage, pipeline.stages) <=
                kDecodeFixedBytes + KernelShape::of<Traits>().table_bytes);
  constexpr auto kernel = decode_kernel<Traits>;
  on.allow_all_shared_memory<kernel>();
  on.launch_pdl(kernel, on.gpu().multiprocessors, Traits::kThreads, p.config.shared_bytes, p,
                WeightDescriptors<Traits>(p.problem),
                LaunchState<RollCall>::of(on, p.workspace.plan), mega);
}

}  // namespace moe::cuda
