// What empties the stages: warp groups that multiply one panel each, and finish it on their own.
//
// They compute weights * tokens^T, because only wgmma's A operand can come from registers: weights
// stay 4-bit until they are there, and tokens are the operand whose width is free.
#pragma once

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/mainloop_sm80.cuh"
#include "cuda/gemm/mainloop_sm90.cuh"
#include "cuda/gemm/relay.cuh"

namespace moe::cuda::gemm {

template <typename T, int kOctets, typename Blocking>
MOE_DEVICE void consume_item(const Params& p, Pipeline<Blocking>& pipeline, Cursor& at,
                             const UnitReader& reader, int consumer, const Item& item) {
  const Gemm& gemm = p.gemms[uniform(item.gemm)];
  const int units = uniform(item.span.units), end = uniform(item.span.end_panel);
  int panel = uniform(item.span.first_panel) + consumer;
#pragma unroll 1
  for (; panel < end; panel += Blocking::kConsumers) {
    const RowScales scales(gemm, item.tile.expert, panel);
    Accumulators<kOctets> sums;
    multiply<T>(pipeline, at, reader, consumer, units, sums);
    if constexpr (Blocking::kNarrow) {
      const Relay<Blocking> relay(p, gemm);
      if (uniform(item.span.first_unit) > 0) {
        pipeline.blanked.wait(0);
        return relay.send(item.tile.tokens, sums);
      }
      if (const int helpers = uniform(item.helpers)) {
        pipeline.opened.wait(0);
        relay.receive(helpers, uniform(item.tile.tokens), sums);
      }
    }
    store_results<T>(gemm, item.tile, panel, scales, sums);
  }
  // Where the panels run out in the last pass, the other consumers only turn the ring.
  if (panel - consumer >= end) return;
#pragma unroll 1
  for (int unit = 0; unit < units; unit += Blocking::kStageUnits, at.advance()) {
    pipeline.full.wait(at);
    __syncwarp();
    pipeline.empty.signal(at);
  }
}

// Each width of tile has its own code, epilogue included: ptxas serializes wgmmas whose
// accumulators are shared between widths.
template <typename T, typename Blocking>
MOE_DEVICE void consume(const Params& p, Pipeline<Blocking>& pipeline, int consumer) {
  const UnitReader reader;
  Cursor at{p.stages};
  pipeline.for_each_item([&](const Item& item, Cursor place) MOE_LAMBDA {
    with_octets<Blocking>(item, [&](auto octets) MOE_LAMBDA {
      consume_item<T, octets.value>(p, pipeline, at, reader, consumer, item);
    });
    __syncwarp();
    if (uniform(item.gemm) + 1 < p.chain) pipeline.stored.signal(place);
  });
}

}  // namespace moe::cuda::gemm
