// The three roles of the producer warp group. They run apart, so weights keep streaming while the
// tokens that they will meet are still being computed.
#pragma once

#include "cuda/gemm/shared.cuh"

namespace moe::cuda::gemm {

// One warp turns tickets into items. It alone pays for the chain of dependent loads.
template <int kTileTokens>
MOE_DEVICE void schedule(const Params& p, Shared<kTileTokens>& shared) {
  const Plan plan = *p.plan;
  Cursor<Shared<kTileTokens>::kItems> at;
  for (uint32_t parity = 0;; parity ^= 1, at.advance()) {
    shared.item_ring.wait_empty(at);
    const int number = uniform(lane_id() == 0 ? atomicAdd(p.next_ticket, 1) : 0);
    const Ticket ticket = read_ticket(plan, number);
    Item<kTileTokens>& item = shared.items[at.index];
    if (lane_id() == 0) item.gemm = ticket.gemm;
    if (ticket.gemm != kChain) {
      const Gemm& gemm = p.gemms[ticket.gemm];
      const Tile tile = p.tiles[ticket.tile];
      const Cut cut = ticket.gemm ? plan.cuts[1] : plan.cuts[0];
      if (lane_id() == 0) {
        item.span = span_of(cut, gemm.extent, ticket.item);
        item.tile = tile;
        item.tile_index = ticket.tile;
        item.splits = cut.splits;
        item.octets = plan.octets;
      }
#pragma unroll
      for (int i = 0; i < ceil_div(kTileTokens, kWarpSize); ++i) {
        const int token = i * kWarpSize + lane_id(), slot = tile.first_slot + token;
        if (token < tile.tokens)
          item.rows[token] = gemm.row_of_slot ? __ldcg(gemm.row_of_slot + slot) : slot;
      }
    }
    __syncwarp();
    if (lane_id() == 0) shared.item_ring.full[at.index].arrive();
    if (ticket.gemm == kChain) return;
    // A ticket drawn early is one that an idle block cannot take.
    shared.wants_item.wait(parity);
  }
}

// One warp copies weights: a bulk copy for each panel of a stage.
template <int kTileTokens>
MOE_DEVICE void load_weights(const Params& p, Shared<kTileTokens>& shared) {
  constexpr int kLeadStages = 3;  // about as long as the scheduler needs for an item
  typename Shared<kTileTokens>::StageCursor at;
  for (ItemReader items(shared); items.wait(); items.finish()) {
    const Item<kTileTokens>& item = *items;
    const Gemm& gemm = p.gemms[uniform(item.gemm)];
    const int units = uniform(item.span.units), pitch = gemm.extent.units;
    int panels = uniform(item.span.end_panel - item.span.first_panel);
    const packed::Unit* from =
        gemm.weights + uniform(item.span.first_unit) +
        int64_t{uniform(item.tile.expert * gemm.extent.panels + item.span.first_panel)} * pitch;
    const uint64_t policy = ptx::l2_policy(!uniform(item.tile.shares_weights));
    const int stages = ceil_div(panels, kPassPanels) * ceil_div(units, kStageUnits);
    int until_request = greater(stages - kLeadStages, 1);
#pragma unroll 1
    for (; panels > 0; panels -= kPassPanels, from += kPassPanels * pitch) {
#pragma unroll 1
      for (int unit = 0; unit < units; unit += kStageUnits, at.advance()) {
        const int bytes = lesser(kStageUnits, units - unit) * sizeof(packed::Unit);
        ptx::Barrier& full = shared.stage_ring.full[at.index];
        shared.stage_ring.wait_empty(at);
        --until_request;
        if (ptx::elect_one()) {
          full.arrive_expecting(lesser(kPassPanels, panels) * bytes);
#pragma unroll
          for (int i = 0; i < kPassPanels; ++i)
            if (i < panels)
              ptx::copy_bulk(shared.stages[at.index].weights[i], from + i * pitch + unit, bytes,
                             full, policy);
          if (until_request == 0) shared.wants_item.arrive();
        }
      }
    }
  }
}

// Two warps gather tokens, an octet at a time: eight threads copy the 128 bytes of a row.
//
// The rows that pad the last octet keep whatever they held. A token is a column of the product, so
// that garbage stays in columns which the epilogue drops.
template <int kTileTokens>
MOE_DEVICE void gather_tokens(const Params& p, Shared<kTileTokens>& shared, int thread) {
  constexpr int kRowBytes = 2 * packed::kUnitK, kUnitBytes = kTileTokens * kRowBytes;
  constexpr int kBatch = 4;  // rows looked up together
  static_assert(kGatherThreads == kOctet * kRowBytes / 16 && kStageUnits == 2);
  const int chunk = thread % 8, first_token = thread / 8;
  const int swizzled = first_token * kRowBytes + (chunk ^ first_token) * 16;

  typename Shared<kTileTokens>::StageCursor at;
  for (ItemReader items(shared); items.wait(); items.finish()) {
    const Item<kTileTokens>& item = *items;
    if (item.gemm > 0) {
      const int all_warps = p.gemms[0].extent.panels * kPanelWarps;
      while (ptx::load_acquire(p.finished_warps + item.tile_index) < all_warps) continue;
    }
    const Gemm& gemm = p.gemms[item.gemm];
    const int tokens = item.tile.tokens;
    const uint32_t pitch = 2 * gemm.k;
    const uint32_t begin = item.span.first_unit * kRowBytes + chunk * 16;
    const uint32_t end = (item.span.first_unit + item.span.units) * kRowBytes;
#pragma unroll 1
    for (int panel = item.span.first_panel; panel < item.span.end_panel; panel += kPassPanels) {
#pragma unroll 1
      for (uint32_t offset = begin; offset < end; offset += kStageUnits * kRowBytes) {
        // Past k, zeros: the weights there are zero, but 0 * NaN is not.
        const int valid[2] = {offset < pitch ? 16 : 0, offset + kRowBytes < pitch ? 16 : 0};
        const char* from = static_cast<const char*>(gemm.in) + offset;
        uint32_t to = ptx::shared_address(shared.stages[at.index].tokens) + swizzled;
        shared.stage_ring.wait_empty(at);
#pragma unroll 1
        for (int token = first_token; token < tokens; token += kBatch * kOctet) {
          uint32_t rows[kBatch];
#pragma unroll
          for (int i = 0; i < kBatch; ++i)
            if (token + i * kOctet < tokens) rows[i] = item.rows[token + i * kOctet];
#pragma unroll
          for (int i = 0; i < kBatch; ++i, to += kOctet * kRowBytes) {
            if (token + i * kOctet >= tokens) continue;
            const char* row = from + uint64_t{rows[i]} * pitch;
            ptx::copy_16(to, row, valid[0]);
            ptx::copy_16(to + kUnitBytes, row + kRowBytes, valid[1]);
          }
        }
        shared.stage_ring.full[at.index].arrive_after_copies();
        at.advance();
      }
    }
  }
}

}  // namespace moe::cuda::gemm
