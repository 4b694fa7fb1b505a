#include <cassert>
#include <random>
#include <vector>

#include "cuda/gemm/choice.h"
#include "cuda/gemm/tickets.h"
#include "cuda/moe/problems.h"

using namespace moe;
using namespace moe::cuda;
using namespace moe::cuda::gemm;

constexpr Gpu kH100{132, 227 << 10, 12.8f, true, true}, kH200{132, 227 << 10, 18.4f, true, true};

std::mt19937 seeded(0);
int between(int low, int high) { return low + seeded() % (high - low + 1); }

void divisors_are_exact() {
  for (int i = 0; i < 100000; ++i) {
    const uint32_t by = between(1, 1 << between(1, 30)), x = seeded() >> between(1, 31);
    const uint32_t multiple = x / by * by;
    for (const uint32_t n : {x, multiple, multiple - (multiple > 0), 0x7FFFFFFFu})
      assert(Divisor(by).divide(n) == n / by);
  }
}

void tiles_cover_a_group_in_whole_octets() {
  for (const int width : {32, 64, 96, 152}) {
    for (int tokens = 0; tokens < 2000; ++tokens) {
      const Group group{0, 5, tokens};
      int next = 0;
      for (int i = 0; i < group.tiles(width); ++i) {
        const Tile tile = group.tile(i, group.tiles(width));
        assert(tile.first_slot == 5 + next && next % kOctet == 0);
        assert(tile.tokens > 0 && tile.tokens <= width);
        next += tile.tokens;
      }
      assert(next == tokens);
    }
  }
}

// Counts how often each unit of a matrix meets each of some rows.
struct Coverage {
  Extent extent;
  std::vector<int> visits;

  Coverage(Extent extent, int rows) : extent(extent), visits(rows * extent.panels * extent.units) {}

  void add(int row, Span span) {
    assert(span.units > 0 && span.first_unit + span.units <= extent.units);
    assert(span.end_panel > span.first_panel && span.end_panel <= extent.panels);
    for (int panel = span.first_panel; panel < span.end_panel; ++panel)
      for (int unit = span.first_unit; unit < span.first_unit + span.units; ++unit)
        ++visits.at((row * extent.panels + panel) * extent.units + unit);
  }

  ~Coverage() {
    for (const int count : visits) assert(count == 1);
  }
};

void tickets_cover_each_unit_once() {
  for (int i = 0; i < 200; ++i) {
    const Extent extent =
        extent_of(16 * between(1, 200), 16 * between(1, 160), WideSm90::kConsumers);
    const int tiles = between(0, 90);
    const Tickets<WideSm90> tickets(extent, tiles, between(1, 132));
    Coverage coverage(extent, tiles);
    for (int ticket = 0; ticket < tickets.count(); ++ticket) {
      Span span;
      const int tile = tickets.read(ticket, span);
      coverage.add(tile, span);
    }
  }
}

// An owner that counts its helpers wrongly hangs the GPU, or loses a part of the sum.
template <typename Narrow>
void shares_cover_each_unit_once_and_owners_know_their_helpers() {
  const Costs costs = costs_of<Narrow>();
  for (int i = 0; i < 300; ++i) {
    const Extent extent = extent_of(16 * between(1, 100), 16 * between(1, 200), Narrow::kConsumers);
    const int blocks = between(1, 132), stages = extent.passes * extent.units,
              most = between(1, 150);
    std::vector<Group> groups;
    std::vector<int> work_before{0};
    const auto tiles = [](Group group) { return group.tiles(Narrow::kTileTokens); };
    const auto cost = [&](Group group) { return costs.of_stage(group.tokens, tiles(group)); };
    int slots = 0;
    for (int e = between(1, 9); e > 0; --e) {
      groups.push_back({static_cast<int>(groups.size()), slots, between(1, most)});
      slots += groups.back().tokens;
      work_before.push_back(work_before.back() + tiles(groups.back()) * cost(groups.back()));
    }

    Coverage coverage(extent, slots);
    const int size = Sharing(costs, blocks).size(work_before.back(), extent);
    int awaited = 0;
    for (int block = 0, e = 0; block < blocks && block * size < work_before.back() * stages;
         ++block) {
      while (work_before[e + 1] * stages <= block * size) ++e;
      Share share = begin_share(size, e, block * size - work_before[e] * stages, cost(groups[e]));
      for (bool first = true; share.left > 0 && share.expert < static_cast<int>(groups.size());) {
        const Group group = groups[share.expert];
        if (share.stage == tiles(group) * stages) {
          ++share.expert, share.stage = 0;
          continue;
        }
        const Item item = take_item<Narrow>(share, group, costs, extent);
        const bool helps = item.span.first_unit > 0;
        assert(helps == (awaited > 0) && (first || !helps));
        awaited += item.helpers - helps, first = false;
        for (int token = 0; token < item.tile.tokens; ++token)
          coverage.add(item.tile.first_slot + token, item.span);
      }
    }
    assert(awaited == 0);
  }
}

MoeParams moe_of(int64_t tokens, int experts, int top_k, int hidden, int intermediate) {
  MoeParams p{};
  p.tokens = tokens, p.hidden = hidden, p.intermediate = intermediate, p.gated = true;
  p.routes.top_k = top_k, p.routes.routed = experts;
  return p;
}

Params first_chunk(const MoeParams& p) {
  Scratch scratch;
  Params chunk = problem_of(p, chunk_tokens(p), scratch);
  chunk.routing.tokens = chunk_tokens(p);
  return chunk;
}

// The expected choices are those that were measured to be faster.
void the_faster_kernel_is_chosen() {
  const auto narrow = [](const Gpu& gpu, const MoeParams& p) {
    return choose<NarrowSm90, WideSm90>(first_chunk(p), gpu) == Choice::kNarrow;
  };
  for (const Gpu& gpu : {kH100, kH200}) {
    for (const int tokens : {1, 8, 32}) assert(narrow(gpu, moe_of(tokens, 256, 8, 7168, 256)));
    assert(narrow(gpu, moe_of(8, 32, 8, 7168, 2048)));
    assert(!narrow(gpu, moe_of(1024, 128, 8, 2048, 768)));
  }
  assert(narrow(kH200, moe_of(512, 256, 8, 7168, 256)));
  assert(!narrow(kH100, moe_of(512, 256, 8, 7168, 256)));
}

template <typename Narrow, typename Wide>
void every_choice_fits(const Gpu& gpu) {
  const float input_scale = 1;
  for (int i = 0; i < 3000; ++i) {
    const int experts = between(1, 1 << between(0, 10));
    MoeParams p =
        moe_of(between(1, 1 << between(0, 17)), experts, between(1, lesser(experts, kMaxTopK)),
               16 * between(1, 1024), 16 * between(1, 1024));
    p.routes.shared = between(0, 2);
    if (between(0, 3) == 0) p.up_input_scale = p.down_input_scale = &input_scale;
    const Params chunk = first_chunk(p);
    const bool narrow = choose<Narrow, Wide>(chunk, gpu) == Choice::kNarrow;
    const Params fit = narrow ? fitted<Narrow>(chunk, gpu) : fitted<Wide>(chunk, gpu);
    assert((narrow ? shared_bytes<Narrow>(fit) : shared_bytes<Wide>(fit)) <= gpu.shared_bytes);
    assert(fit.stages >= 3 && fit.routing.sum_parts >= 1);
    assert(scratch_bytes(p, chunk.routing.tokens) <= size_t{1} << 30);
  }
}

int main() {
  divisors_are_exact();
  tiles_cover_a_group_in_whole_octets();
  tickets_cover_each_unit_once();
  shares_cover_each_unit_once_and_owners_know_their_helpers<NarrowSm90>();
  shares_cover_each_unit_once_and_owners_know_their_helpers<NarrowSm80>();
  the_faster_kernel_is_chosen();
  every_choice_fits<NarrowSm90, WideSm90>(kH200);
  for (const Architecture& a : kMmaSyncArchitectures)
    every_choice_fits<NarrowSm80, WideSm80>(
        {between(20, kMaxMultiprocessors), a.shared_bytes, 8, false, a.overlaps_launches});
}
