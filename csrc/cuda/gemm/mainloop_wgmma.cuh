// One warp group's pass over k with wgmma: an n-tile of weights times a tile of tokens.
//
// A wgmma reads its A registers until it retires. Each stage ends with nothing in flight: otherwise
// ptxas takes the fragments that cross the back edge to be live from the kernel's start, once for
// each width, and runs out of registers.
//
// Under W4A8 a hook may change the sums at that point: see fp8_sums.cuh.
#pragma once

#include "cuda/gemm/accumulators.cuh"
#include "cuda/gemm/pipeline.cuh"
#include "cuda/gemm/weight_formats.h"
#include "cuda/ptx/wgmma.cuh"

namespace moe::cuda {

// Starts the four wgmmas of a k32 slice. `slice` counts those of the stage.
template <typename Traits, typename W>
MOE_DEVICE void issue_wgmmas(const Fragments<uint32_t>& a, const typename Traits::Stage& stage,
                             int slice, Accumulators<W>& sums) {
  const uint32_t tokens = wgmma::start_of(stage.tokens[slice / 2]);
  wgmma::fence();
#pragma unroll
  for (int step = 0; step < 2; ++step)
#pragma unroll
    for (int half = 0; half < 2; ++half)
      wgmma::mma<typename Traits::In>(sums.halves[half], a.of[step][half],
                                      wgmma::descriptor(tokens + 2 * (slice % 2 * 2 + step)));
  wgmma::commit();
}

template <typename W>
MOE_DEVICE void pin(Accumulators<W>& sums) {
#pragma unroll
  for (int i = 0; i < 4 * W::kN8s; ++i)
    wgmma::pin(sums.halves[0][i]), wgmma::pin(sums.halves[1][i]);
}

// Other warp groups fill this one's gaps, so what counts is the number of instructions.
template <typename Traits, typename Reader, typename W, typename Hook>
MOE_DEVICE void mainloop_wgmma(Pipeline<Traits>& pipeline, PipelineState& at, const Reader& reader,
                               int consumer, int k_tiles, bool gathered, Accumulators<W>& sums,
                               Hook& hook) {
  static_assert(Traits::kStageKTiles == 1);
  pin(sums);
#pragma unroll 1
  do {
    pipeline.full.wait(at), pipeline.fence_tokens(gathered);
    const typename Traits::Stage& stage = pipeline.stages[at.index];
    typename Reader::Slice slices[2];
    // Four consumers have no registers for a second slice beside a wide tile. It is read after the
    // wait, since ptxas would move its conversion up across that.
    constexpr bool kOneSlice = Traits::kConsumers == 4 && W::kN8s > 5 && !Traits::kFp8;
    const auto& tile = stage.weights[consumer][0];
    kOneSlice ? void(slices[0] = reader.read(tile, 0)) : reader.read(tile, slices);
    if constexpr (Traits::kFp8)
      if (hook.inspect(slices)) hook.begin(at, slices), pin(sums);
    Fragments<uint32_t> a[2];
    reader.convert(slices[0], a[0]);
    issue_wgmmas<Traits>(a[0], stage, 0, sums);
    if constexpr (kOneSlice) wgmma::wait<0>(), slices[1] = reader.read(tile, 1);
    reader.convert(slices[1], a[1]);
    issue_wgmmas<Traits>(a[1], stage, 1, sums);
    wgmma::wait<0>();
    pipeline.empty.arrive(at);
    at.advance();
  } while (--k_tiles > 0);
  pin(sums);
}

// Three slices are under way: one is read from shared memory, one converted and one multiplied.
//
// If staggered, the second consumer starts a pass's last two stages only when the first has issued
// them. So their epilogues come apart, and each hides behind the other's wgmmas.
template <typename Traits, typename Reader, typename W>
MOE_DEVICE void mainloop_wgmma_pipelined(Pipeline<Traits>& pipeline, PipelineState& at,
                                         const Reader& reader, int consumer, int k_tiles,
                                         bool gathered, Accumulators<W>& sums) {
  constexpr int kKTiles = Traits::kStageKTiles, kSlices = 2 * kKTiles;
  constexpr bool kStaggered = Traits::kMainloop == Mainloop::kWgmmaStaggered;
  // The next stage's proxy fence stalls the warp, so it goes where the warp would wait anyway: for
  // a stage's last wgmmas if they are wide enough to outlast the conversion, else for those before.
  constexpr bool kFencesEarly = W::kN8s <= 12;
  static_assert(kKTiles <= 2);
  typename Reader::Slice stored;
  Fragments<uint32_t> a[2];
  const auto read = [&](PipelineState from, int slice) {
    stored = reader.read(pipeline.stages[from.index].weights[consumer][slice / 2], slice % 2);
  };
  const auto convert = [&](int slice) { reader.convert(stored, a[slice % 2]); };
  const auto issue = [&](int slice) {
    issue_wgmmas<Traits>(a[slice % 2], pipeline.stages[at.index], slice, sums);
  };

  const int lag = consumer ? min(2, k_tiles / kKTiles) : 0;
  pin(sums);
  pipeline.full.wait(at), pipeline.fence_tokens(gathered);
  read(at, 0), convert(0), read(at, 1);
#pragma unroll 1
  while (k_tiles >= kKTiles) {
    PipelineState next = at;
    next.advance();
    if (kStaggered && k_tiles / kKTiles == lag) pipeline.issued.wait(lag > 1 ? next : at);
    k_tiles -= kKTiles;
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      issue(slice);
      if (kStaggered && slice + 1 == kSlices && consumer == 0) pipeline.issued.arrive(at);
      if (kFencesEarly && slice + 1 == kSlices) pipeline.fence_tokens(gathered);
      if (slice > 0) wgmma::wait<1>();
      convert(slice + 1);  // after the last stage, of a stale slice that nothing multiplies
      if (slice + 2 == kSlices && k_tiles > 0) pipeline.full.wait(next);
      if (slice + 2 < kSlices)
        read(at, slice + 2);
      else if (k_tiles > 0)
        read(next, slice + 2 - kSlices);
    }
    if (!kFencesEarly) pipeline.fence_tokens(gathered);
    wgmma::wait<0>();
    pipeline.empty.arrive(at);
    at = next;
  }
  if (kKTiles > 1 && k_tiles > 0) {  // a last stage that is half full
    issue(0), convert(1), issue(1);
    if (kStaggered && consumer == 0) pipeline.issued.arrive(at);
    wgmma::wait<0>();
    pipeline.empty.arrive(at);
    at.advance();
  }
  pin(sums);
}

// Two consumers take turns: one converts a whole stage while the other's wgmmas run. Left alone
// they stay in step, and then contend for the ALUs and for the tensor cores by turns.
template <typename Traits, typename Reader, typename W, typename Hook>
MOE_DEVICE void mainloop_wgmma_ping_pong(Pipeline<Traits>& pipeline, PipelineState& at,
                                         const Reader& reader, int consumer, int k_tiles,
                                         Accumulators<W>& sums, Hook& hook) {
  static_assert(Traits::kStageKTiles == 1 && Traits::kProxyFence == ProxyFence::kByProducer);
  typename Reader::Slice slices[2];
  const auto read = [&] {
    pipeline.full.wait(at);
    reader.read(pipeline.stages[at.index].weights[consumer][0], slices);
    return hook.inspect(slices);
  };

  pin(sums);
  read();
#pragma unroll 1
  do {
    hook.begin(at, slices);
    bool plain;
#pragma unroll 1
    do {
      const PipelineState now = at;
      Fragments<uint32_t> a[2];
      reader.convert(slices[0], a[0]);
      if (consumer == 1) pipeline.issued.wait(now);
      issue_wgmmas<Traits>(a[0], pipeline.stages[now.index], 0, sums);
      reader.convert(slices[1], a[1]);
      issue_wgmmas<Traits>(a[1], pipeline.stages[now.index], 1, sums);
      if (consumer == 0) pipeline.issued.arrive(now);
      at.advance();
      plain = --k_tiles > 0 && !read();
      wgmma::wait<0>();
      pipeline.empty.arrive(now);
    } while (plain);
  } while (k_tiles > 0);
  pin(sums);
}

}  // namespace moe::cuda
