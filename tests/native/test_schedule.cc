#include <cassert>
#include <random>
#include <vector>

#include "cuda/kernels/heuristics.h"
#include "cuda/kernels/multicast_heuristics.h"
#include "cuda/kernels/split_k_heuristics.h"
#include "cuda/ops/fused_moe.h"

using namespace moe;
using namespace moe::cuda;

constexpr Gpu kH100{132, 227 << 10, 12.8f, true, true}, kH200{132, 227 << 10, 18.4f, true, true};

std::mt19937 seeded(0);
int between(int low, int high) { return low + seeded() % (high - low + 1); }

void divisors_are_exact() {
  for (int i = 0; i < 100000; ++i) {
    const uint32_t by = between(1, 1 << between(1, 30)), x = seeded() >> between(1, 31);
    const uint32_t multiple = x / by * by;
    for (const uint32_t n : {x, multiple, multiple - (multiple > 0), 0x7FFFFFFFu})
      assert(FastDivisor(by).divide(n) == n / by);
  }
}

void tiles_cover_a_group_in_whole_steps() {
  for (const auto& [width, step] : {std::pair{32, 8}, {64, 8}, {96, 32}, {152, 8}, {160, 16}}) {
    for (int tokens = 0; tokens < 2000; ++tokens) {
      const TokenGroup group{0, 5, tokens};
      int next = 0;
      for (int i = 0; i < group.tiles(width); ++i) {
        const TokenTile tile = group.tile(i, group.tiles(width), step);
        assert(tile.first_slot == 5 + next && next % step == 0);
        assert(tile.tokens > 0 && tile.tokens <= width);
        next += tile.tokens;
      }
      assert(next == tokens);
    }
  }
}

// Counts how often each tile of a matrix meets each of some rows.
struct Coverage {
  WeightTiling tiling;
  std::vector<int> visits;

  Coverage(WeightTiling tiling, int rows)
      : tiling(tiling), visits(rows * tiling.n_tiles * tiling.k_tiles) {}

  void add(int row, Span span) {
    assert(span.k_tiles > 0 && span.first_k_tile + span.k_tiles <= tiling.k_tiles);
    assert(span.end_n_tile > span.first_n_tile && span.end_n_tile <= tiling.n_tiles);
    for (int n_tile = span.first_n_tile; n_tile < span.end_n_tile; ++n_tile)
      for (int k_tile = span.first_k_tile; k_tile < span.first_k_tile + span.k_tiles; ++k_tile)
        ++visits.at((row * tiling.n_tiles + n_tile) * tiling.k_tiles + k_tile);
  }

  ~Coverage() {
    for (const int count : visits) assert(count == 1);
  }
};

void the_tile_scheduler_covers_each_tile_once() {
  for (int i = 0; i < 200; ++i) {
    const int consumers = between(1, 2), token_tiles = between(0, 90);
    const WeightTiling tiling = WeightTiling::of(between(1, 25), between(1, 40), consumers);
    const TileScheduler scheduler(tiling, consumers, token_tiles, between(1, 132));
    Coverage coverage(tiling, token_tiles);
    for (int number = 0; number < scheduler.count(); ++number) {
      Span span;
      const int token_tile = scheduler.locate(number, span);
      coverage.add(token_tile, span);
    }
  }
}

// An owner that counts its peers wrongly hangs the GPU, or loses a part of the sum.
template <typename Decode>
void stream_k_covers_each_tile_once_and_owners_know_their_peers() {
  const StageCosts costs = KernelShape::of<Decode>().costs;
  for (int i = 0; i < 300; ++i) {
    const WeightTiling tiling =
        WeightTiling::of(between(1, 13), between(1, 50), Decode::kConsumers);
    const int blocks = between(1, 132), stages = tiling.passes * tiling.k_tiles,
              most = between(1, 150);
    std::vector<TokenGroup> groups;
    std::vector<int> work_before{0};
    const auto tiles = [](TokenGroup group) { return group.tiles(Decode::kTileTokens); };
    const auto cost = [&](TokenGroup group) { return costs.of_stage(group.tokens, tiles(group)); };
    int slots = 0;
    for (int e = between(1, 9); e > 0; --e) {
      groups.push_back({static_cast<int>(groups.size()), slots, between(1, most)});
      slots += groups.back().tokens;
      work_before.push_back(work_before.back() + tiles(groups.back()) * cost(groups.back()));
    }

    Coverage coverage(tiling, slots);
    const int length =
        StreamKPartition(costs, blocks, between(1, 4)).range_length(work_before.back(), tiling);
    int awaited = 0;
    for (int block = 0, e = 0; block < blocks && block * length < work_before.back() * stages;
         ++block) {
      while (work_before[e + 1] * stages <= block * length) ++e;
      StreamKRange range =
          StreamKRange::at(length, e, block * length - work_before[e] * stages, cost(groups[e]));
      for (bool first = true; range.left > 0 && range.expert < static_cast<int>(groups.size());) {
        const TokenGroup group = groups[range.expert];
        if (range.stage == tiles(group) * stages) {
          ++range.expert, range.stage = 0;
          continue;
        }
        const WorkTile work = range.next<Decode>(group, costs, tiling);
        const bool is_peer = work.span.first_k_tile > 0;
        assert(is_peer == (awaited > 0) && (first || !is_peer));
        awaited += work.peers - is_peer, first = false;
        for (int token = 0; token < work.tile.tokens; ++token)
          coverage.add(work.tile.first_slot + token, work.span);
      }
    }
    assert(awaited == 0);
  }
}

// The heuristics read no operand, so the pointers need only be set.
const float kAnything = 1;

MoeParams moe_of(int64_t tokens, int experts, int top_k, int hidden, int intermediate) {
  const GlobalScale scale{&kAnything, 0};
  MoeParams p{};
  p.gate_up = Weights::nvfp4(nullptr, intermediate, hidden, scale, scale);
  p.down = Weights::nvfp4(nullptr, hidden, intermediate, scale);
  p.dtype = DType::kBFloat16, p.tokens = tokens, p.routes.top_k = top_k, p.routes.routed = experts;
  return p;
}

Problem first_chunk(const MoeParams& p) {
  Arena arena;
  return problem_of(p, chunk_tokens(p), arena);
}

template <template <typename> typename Decode, template <typename> typename Prefill>
constexpr KernelPair kKernels = KernelPair::of<Decode<bf16>, Prefill<bf16>>();

// The expected choices are those that were measured to be faster.
void the_faster_kernel_is_chosen() {
  const auto decodes = [](const Gpu& gpu, const MoeParams& p) {
    return Heuristics(first_chunk(p), kKernels<DecodeNvfp4Sm90, PrefillNvfp4Sm90>, gpu).choose() ==
           Schedule::kDecode;
  };
  for (const Gpu& gpu : {kH100, kH200}) {
    for (const int tokens : {1, 8, 32}) assert(decodes(gpu, moe_of(tokens, 256, 8, 7168, 256)));
    assert(decodes(gpu, moe_of(8, 32, 8, 7168, 2048)));
    assert(!decodes(gpu, moe_of(1024, 128, 8, 2048, 768)));
  }
  assert(decodes(kH200, moe_of(512, 256, 8, 7168, 256)));
  assert(!decodes(kH100, moe_of(512, 256, 8, 7168, 256)));
}

void every_config_fits(const KernelPair& kernels, Weights::Format format, const Gpu& gpu) {
  for (int i = 0; i < 2000; ++i) {
    const int experts = between(1, 1 << between(0, 10));
    MoeParams p =
        moe_of(between(1, 1 << between(0, 17)), experts, between(1, min(experts, kMaxTopK)),
               16 * between(1, 1024), 16 * between(1, 1024));
    p.gate_up.format = p.down.format = format;
    p.routes.shared = between(0, 2);
    if (between(0, 1)) p.dtype = DType::kFloat16;
    if (between(0, 3) == 0) p.up_input_scale = p.down_input_scale = &kAnything;
    const Problem problem = first_chunk(p);
    const Heuristics heuristics(problem, kernels, gpu);
    const Config c = heuristics.choose() == Schedule::kDecode ? heuristics.decode_config(false)
                                                              : heuristics.prefill_config(false);
    assert(c.shared_bytes <= gpu.shared_bytes && c.routing.finalize_warps >= 1);
    assert(c.stages >= (format == Weights::kNvfp4 ? 3 : 2));
    assert(workspace_bytes(p, problem.routing.tokens) <= size_t{1} << 30);
  }
}

void every_split_k_config_fits(const Gpu& gpu) {
  for (int i = 0; i < 2000; ++i) {
    const int rows = between(1, 1 << between(0, 20)), n = 4 * between(1, 1 << between(0, 12)),
              k = 16 * between(1, 1 << between(0, 10));
    const Gemm gemm = Gemm::of(Weights::floats(nullptr, DType::kBFloat16, n, k), nullptr, nullptr,
                               DType::kBFloat16, DType::kFloat32);
    const SplitKConfig c = split_k_config(gemm, rows, gpu);
    assert(c.shared_bytes <= gpu.shared_bytes && c.stages >= 2);
    assert(c.splits <= min(gemm.k_tiles, gpu.hopper ? 8 : 1));
    assert(c.token_tiles * c.tile_tokens >= rows && (c.token_tiles - 1) * c.tile_tokens < rows);
    assert(c.passes * c.consumers * kTileN >= n);
  }
}

void every_multicast_config_fits(const Gpu& gpu) {
  for (int i = 0; i < 2000; ++i) {
    const int rows = between(1, 1 << between(0, 30)), n = 4 * between(1, kMaxExperts / 4);
    const MulticastConfig c = multicast_config(rows, n, gpu);
    assert(c.shared_bytes <= gpu.shared_bytes && c.stages >= 2 && c.stages <= kMaxMulticastStages);
    assert(c.token_tiles == ceil_div(rows, c.tile_tokens) && c.blocks() < int64_t{1} << 31);
    assert(c.n_tiles * c.tile_n >= n && c.n_tiles % kMulticastBlocks == 0);
  }
}

int main() {
  divisors_are_exact();
  tiles_cover_a_group_in_whole_steps();
  the_tile_scheduler_covers_each_tile_once();
  stream_k_covers_each_tile_once_and_owners_know_their_peers<DecodeNvfp4Sm90<bf16>>();
  stream_k_covers_each_tile_once_and_owners_know_their_peers<DecodeNvfp4Sm80<bf16>>();
  stream_k_covers_each_tile_once_and_owners_know_their_peers<DecodeFloat16Sm90<bf16>>();
  stream_k_covers_each_tile_once_and_owners_know_their_peers<DecodeFloat16Sm80<bf16>>();
  the_faster_kernel_is_chosen();

  every_config_fits(kKernels<DecodeNvfp4Sm90, PrefillNvfp4Sm90>, Weights::kNvfp4, kH200);
  every_config_fits(kKernels<DecodeFloat16Sm90, PrefillFloat16Sm90>, Weights::kFloat, kH200);
  every_split_k_config_fits(kH200);
  every_multicast_config_fits(kH200);
  for (const Architecture& a : kMmaSyncArchitectures) {
    const Gpu gpu{between(20, kMaxMultiprocessors), a.shared_bytes, 8, false, a.has_pdl};
    every_config_fits(kKernels<DecodeNvfp4Sm80, PrefillNvfp4Sm80>, Weights::kNvfp4, gpu);
    every_config_fits(kKernels<DecodeFloat16Sm80, PrefillFloat16Sm80>, Weights::kFloat, gpu);
    every_config_fits(kKernels<DecodeWidened, PrefillWidened>, Weights::kFloat, gpu);
    every_split_k_config_fits(gpu);
  }
}
