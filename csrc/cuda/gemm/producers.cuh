// What fills the stages. Weights and tokens are copied by different warps, so weights keep
// streaming while the tokens that they will meet are still being computed.
#pragma once

#include "cuda/gemm/accumulators.cuh"
#include "cuda/gemm/pipeline.cuh"
#include "cuda/gemm/tensor_map.h"

namespace moe::cuda::gemm {

// Asks for a block's first stages no faster than memory can deliver them. The other warps are
// still fetching their code, and each miss would wait behind a whole ring of weights.
class Pace {
 public:
  MOE_DEVICE void await_turn(const Params& p) {
    if (asked_ == kStages) return;
    if (asked_++ > 0)
      while (now() - last_ < p.stage_clocks) continue;
    last_ = now();
  }

 private:
  static constexpr int kStages = 5;

  static MOE_DEVICE uint32_t now() { return clock(); }

  int asked_ = 0;
  uint32_t last_ = 0;
};

// A stage's `units` of each of `panels`, which are `pitch` units apart.
template <typename Blocking>
MOE_DEVICE void copy_weights(typename Blocking::Stage& to, ptx::Barrier& full,
                             const packed::Unit* from, int pitch, int panels, int units,
                             uint64_t policy) {
  if constexpr (Blocking::kHopper) {
    if (!ptx::elect_one()) return;
    const int bytes = units * sizeof(packed::Unit);
    full.arrive_expecting(panels * bytes);
#pragma unroll
    for (int i = 0; i < Blocking::kConsumers; ++i)
      if (i < panels) ptx::copy_bulk(to.weights[i], from + i * pitch, bytes, full, policy);
  } else {
    static_assert(Blocking::kStageUnits == 1);
#pragma unroll 1
    for (int i = 0; i < panels; ++i) {
      const char* const source = reinterpret_cast<const char*>(from + i * pitch) + 16 * lane_id();
      const uint32_t target = ptx::shared_address(to.weights[i]) + 16 * lane_id();
#pragma unroll
      for (int byte = 0; byte < sizeof(packed::Unit); byte += 16 * kWarpSize)
        ptx::copy_16_if(true, target + byte, source + byte, false);
    }
    full.arrive_after_copies();
  }
}

// One warp copies an item's weights. It calls after_stage(stages still to come) as it goes.
template <typename Blocking, typename AfterStage>
MOE_DEVICE void load_weights(const Params& p, Pipeline<Blocking>& pipeline, Cursor& at, Pace& pace,
                             const Item& item, AfterStage after_stage) {
  constexpr int kPanels = Blocking::kConsumers, kUnits = Blocking::kStageUnits;
  const Gemm& gemm = p.gemms[uniform(item.gemm)];
  const int units = uniform(item.span.units), pitch = gemm.extent.units;
  int panels = uniform(item.span.end_panel - item.span.first_panel);
  const packed::Unit* from =
      gemm.weights + uniform(item.span.first_unit) +
      int64_t{uniform(item.tile.expert * gemm.extent.panels + item.span.first_panel)} * pitch;
  const uint64_t policy = ptx::l2_policy(uniform(item.tile.siblings) == 1);
  int stages = ceil_div(panels, kPanels) * ceil_div(units, kUnits);
#pragma unroll 1
  for (; panels > 0; panels -= kPanels, from += kPanels * pitch) {
#pragma unroll 1
    for (int unit = 0; unit < units; unit += kUnits, at.advance()) {
      // Every phase of a barrier must be waited for, and the consumers need only some of these.
      if constexpr (Blocking::kHopper && !Blocking::kNarrow) pipeline.led.sleep_for_last_lap(at);
      pipeline.empty.sleep_for_last_lap(at);
      pace.await_turn(p);
      copy_weights<Blocking>(pipeline.stages[at.index], pipeline.full[at], from + unit, pitch,
                             lesser(kPanels, panels), lesser(kUnits, units - unit), policy);
      after_stage(--stages);
    }
  }
}

// Calls fill(stage, its barrier, first unit of k) for each stage of an item, once it is empty.
template <typename Blocking, typename Fill>
MOE_DEVICE void fill_stages(Pipeline<Blocking>& pipeline, Cursor& at, const Span& span, Fill fill) {
  const int first = uniform(span.first_unit), end = first + uniform(span.units);
#pragma unroll 1
  for (int unit = first, panels = uniform(span.end_panel - span.first_panel); panels > 0;
       at.advance()) {
    pipeline.empty.sleep_for_last_lap(at);
    fill(pipeline.stages[at.index], pipeline.full[at], unit);
    if ((unit += Blocking::kStageUnits) >= end) unit = first, panels -= Blocking::kConsumers;
  }
}

// Two warps gather the first GEMM's tokens, an octet at a time: eight threads copy a row's bytes.
// row_of(token of the tile) gives the row of the input.
//
// The rows that pad the last octet keep whatever they held. A token is a column of the product, so
// that garbage stays in columns which the epilogue drops.
template <typename Blocking, typename RowOf>
MOE_DEVICE void gather_rows(const Params& p, Pipeline<Blocking>& pipeline, Cursor& at,
                            const Item& item, RowOf row_of) {
  static_assert(kGatherThreads == kOctet * kRowBytes / 16);
  const int chunk = threadIdx.x % 8, first_token = threadIdx.x % kGatherThreads / 8;
  const int swizzled = first_token * kRowBytes + (chunk ^ first_token) * 16;
  const int left = item.tile.tokens - first_token;
  const uint32_t pitch = sizeof(uint16_t) * p.gemms[0].k;

  uint32_t rows[Blocking::kTileTokens / kOctet];
#pragma unroll
  for (int octet = 0; octet < Blocking::kTileTokens / kOctet; ++octet) {
    const int token = first_token + octet * kOctet;
    rows[octet] = item.tile.first_slot + token;
    if (p.routing.tokens && octet * kOctet < left) rows[octet] = row_of(token);
  }
  with_octets<Blocking>(item, [&](auto octets) {
    fill_stages(pipeline, at, item.span, [&](auto& stage, ptx::Barrier& full, int unit) {
      const uint32_t offset = unit * kRowBytes + chunk * 16;
      const char* const from = static_cast<const char*>(p.gemms[0].in) + offset;
      const uint32_t to = ptx::shared_address(stage.tokens) + swizzled;
#pragma unroll
      for (int octet = 0; octet < octets.value; ++octet) {
        const char* const row = ptx::row_at(from, rows[octet], pitch);
#pragma unroll
        for (int i = 0; i < Blocking::kStageUnits; ++i)
          // Past k, zeros: the weights there are zero, but 0 * NaN is not.
          ptx::copy_16_if(octet + 1 < octets.value || octet * kOctet < left,
                          to + (i * Blocking::kTileTokens + octet * kOctet) * kRowBytes,
                          row + i * kRowBytes, offset + i * kRowBytes >= pitch);
      }
      full.arrive_after_copies();
    });
  });
}

// Where a tile's rows lie together, the copy engine takes them instead, in boxes of kBoxTokens. The
// last box ends with the tile's last octet, and may overlap the one before.
template <typename Blocking>
MOE_DEVICE void copy_rows(const TensorMap& rows, Pipeline<Blocking>& pipeline, Cursor& at,
                          const Item& item) {
  static_assert(Blocking::kStageUnits == kGatherWarps);
  const int mine = uniform(threadIdx.x % kGatherThreads / kWarpSize);  // unit of a stage
  const int first = uniform(item.tile.first_slot), tokens = uniform(item.tile.tokens);
  const int boxes = ceil_div(tokens, kBoxTokens),
            last = greater(round_up(tokens, kOctet) - kBoxTokens, 0);
  fill_stages(pipeline, at, item.span, [&](auto& stage, ptx::Barrier& full, int unit) {
    if (!ptx::elect_one()) return;
    full.arrive_expecting(boxes * kBoxTokens * kRowBytes);
#pragma unroll
    for (int box = 0; box < ceil_div(Blocking::kTileTokens, kBoxTokens); ++box)
      if (const int token = lesser(box * kBoxTokens, last); box < boxes)
        ptx::copy_box(stage.tokens[mine][token], &rows, (unit + mine) * packed::kUnitK,
                      first + token, full);
    full.arrive(kWarpSize - 1);
  });
}

// The same two warps copy the second GEMM's tokens, once the first has staged them all.
template <typename Blocking>
MOE_DEVICE void copy_staged(const Params& p, Pipeline<Blocking>& pipeline, Cursor& at,
                            const Item& item) {
  const int bytes = uniform(item.tile.tokens) * kRowBytes, thread = threadIdx.x % kGatherThreads;
  const char* const tile = ptx::row_at(static_cast<const char*>(p.gemms[1].in),
                                       uniform(item.tile.first_slot), p.gemms[0].out_pitch);
  const uint64_t policy = ptx::l2_policy(false);
  const int* const counter = p.stored_panels + item.counter;
  while (__any_sync(kAllLanes, ptx::load_acquire(counter) < item.quota)) continue;
  // A single octet comes sooner without the copy engine and its fence.
  if (!Blocking::kHopper || (Blocking::kNarrow && bytes <= kOctet * kRowBytes)) {
    fill_stages(pipeline, at, item.span, [&](auto& stage, ptx::Barrier& full, int unit) {
#pragma unroll
      for (int octet = 0; octet < (Blocking::kHopper ? 1 : Blocking::kTileTokens / kOctet);
           ++octet) {
        const int byte = 16 * thread + octet * kOctet * kRowBytes;
        ptx::copy_16_if(byte < bytes, ptx::shared_address(stage.tokens) + byte,
                        tile + unit * bytes + byte, false);
      }
      full.arrive_after_copies();
    });
  } else if constexpr (Blocking::kHopper) {
    ptx::fence_global_for_bulk();
    const int mine = uniform(thread / kWarpSize);  // unit of a stage
    fill_stages(pipeline, at, item.span, [&](auto& stage, ptx::Barrier& full, int unit) {
      if (!ptx::elect_one()) return;
      const bool copies = mine < Blocking::kStageUnits && unit + mine < p.gemms[1].extent.units;
      full.arrive_expecting(copies ? bytes : 0);
      if (copies)
        ptx::copy_bulk(stage.tokens[mine], tile + (unit + mine) * bytes, bytes, full, policy);
      full.arrive(kWarpSize - 1);
    });
  }
}

// One warp tells the other blocks what the consumers have staged. That takes a fence, which would
// hold up a consumer for as long as the queue of weights ahead of it.
template <typename Blocking>
MOE_DEVICE void publish(const Params& p, Pipeline<Blocking>& pipeline, Cursor at) {
  const Item& item = pipeline.items[at.index];
  pipeline.stored.sleep(at);
  if (uniform(item.span.first_unit) == 0)
    ptx::warp_release(p.stored_panels + item.counter, item.span.end_panel - item.span.first_panel);
}

}  // namespace moe::cuda::gemm
