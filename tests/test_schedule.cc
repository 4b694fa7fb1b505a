#include <cassert>
#include <vector>

#include "cuda/moe/config.h"

using namespace moe;
using namespace moe::cuda;
using namespace moe::cuda::gemm;

void tiles_cover_an_expert_in_whole_octets() {
  for (const int width : {kNarrowTile, kWideTile}) {
    for (int tokens = 0; tokens < 2000; ++tokens) {
      const int tiles = tiles_of(tokens, width);
      int next = 40;
      for (int i = 0; i < tiles; ++i) {
        const Tile tile = tile_of(0, 40, tokens, tiles, i);
        assert(tile.first_slot == next && next % kOctet == 0);
        assert(tile.tokens > 0 && tile.tokens <= width);
        next += tile.tokens;
      }
      assert(next == 40 + tokens);
    }
  }
}

void tickets_cover_each_unit_once_and_the_first_gemm_first() {
  for (const Extent extent : {Extent{1, 1}, {3, 5}, {12, 32}, {56, 4}, {4, 112}, {23, 45}}) {
    for (int candidate = 0; candidate < kCandidateCuts; ++candidate) {
      const Plan plan{{candidate_cut(extent, candidate), candidate_cut(extent, 0)}, 3, 3};
      std::vector<int> visits(kChain * plan.tiles * extent.panels * extent.units);
      for (int number = 0, gemm = 0;; ++number) {
        const Ticket ticket = read_ticket(plan, number);
        assert(ticket.gemm >= gemm);
        if ((gemm = ticket.gemm) == kChain) break;
        const Span span = span_of(plan.cuts[gemm], extent, ticket.item);
        assert(span.units > 0 && span.end_panel > span.first_panel);
        for (int panel = span.first_panel; panel < span.end_panel; ++panel) {
          const int row = (gemm * plan.tiles + ticket.tile) * extent.panels + panel;
          for (int i = 0; i < span.units; ++i)
            ++visits.at(row * extent.units + span.first_unit + i);
        }
      }
      for (const int count : visits) assert(count == 1);
    }
  }
}

void k_is_split_when_blocks_would_idle_and_there_is_room() {
  const Extent extent{4, 112};
  const auto cost = [&](int splits, Load load) {
    return cost_of(candidate_cut(extent, splits - 1), extent, load);
  };
  assert(cost(8, {8, 8, kNarrowTile, 132}) < cost(1, {8, 8, kNarrowTile, 132}));
  assert(cost(8, {256, 256, kNarrowTile, 132}) > cost(1, {256, 256, kNarrowTile, 132}));
  assert(cost(8, {8, 8, kWideTile, 132}) == INFINITY);
  assert(cost(16, {20, 80, kNarrowTile, 132}) == INFINITY);
}

void scratch_stays_under_its_limit() {
  for (const int64_t tokens : {1, 8192, 81920, 131072, 5000000}) {
    for (const int hidden : {16, 7168, 16384}) {
      MoeParams p{};
      p.tokens = tokens, p.hidden = hidden, p.intermediate = 2048;
      p.routes.top_k = 32, p.routes.routed = 1024;
      const int chunk = chunk_tokens(p);
      assert(chunk > 0 && MoeScratch(p, chunk).bytes <= size_t{1} << 30);
    }
  }
}

int main() {
  tiles_cover_an_expert_in_whole_octets();
  tickets_cover_each_unit_once_and_the_first_gemm_first();
  k_is_split_when_blocks_would_idle_and_there_is_room();
  scratch_stays_under_its_limit();
}
