#include <cassert>
#include <random>
#include <tuple>
#include <vector>

#include "cuda/kernels/gemv/heuristics.h"
#include "cuda/kernels/heuristics.h"
#include "cuda/kernels/multicast_heuristics.h"
#include "cuda/kernels/split_k_heuristics.h"
#include "cuda/ops/fused_moe.h"

using namespace moe;
using namespace moe::cuda;

constexpr Gpu kH100{132, 227 << 10, 12.8f, true, true}, kH200{132, 227 << 10, 18.4f, true, true};
constexpr Gpu kH20{78, 227 << 10, 25.9f, true, true, kH20N8Clocks};
constexpr Gpu kA100{108, 163 << 10, 13.4f, false, false};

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

// Random groups on Stream-K's line, walked as the decode kernel walks it.
template <typename Decode>
struct Line {
  static constexpr StageCosts kCosts = KernelShape::of<Decode>().costs;

  WeightTiling tiling;
  std::vector<TokenGroup> groups;
  std::vector<int> work_before{0};
  int slots = 0, length, ranges;

  Line(WeightTiling tiling, int min_steps) : tiling(tiling) {
    const int blocks = between(1, 132), most = between(1, 150);
    for (int e = between(1, 9); e > 0; --e) {
      groups.push_back({static_cast<int>(groups.size()), slots, between(1, most)});
      slots += groups.back().tokens;
      work_before.push_back(work_before.back() + tiles(groups.back()) * cost(groups.back()));
    }
    length = StreamKPartition(kCosts, blocks, min_steps).range_length(work_before.back(), tiling);
    ranges = ceil_div(work_before.back() * tiling.all_steps(), length);
    assert(ranges <= blocks);
  }

  static int tiles(TokenGroup group) { return group.tiles(Decode::kTileTokens); }
  static int cost(TokenGroup group) { return kCosts.of_stage(group.tokens, tiles(group)); }

  std::vector<WorkTile> work_of(StreamKClaim claim) const {
    const int begin = claim.range * length, steps = tiling.all_steps();
    int e = 0;
    while (work_before[e + 1] * steps <= begin) ++e;
    StreamKRange range =
        StreamKRange::at(length, e, begin - work_before[e] * steps, cost(groups[e]));
    const int from = range.left_at(claim.first_piece), to = range.left_at(claim.end_piece);
    std::vector<WorkTile> taken;
    while (range.left > to && range.expert < static_cast<int>(groups.size())) {
      const TokenGroup group = groups[range.expert];
      if (range.step == tiles(group) * steps) {
        ++range.expert, range.step = 0;
        continue;
      }
      const bool claimed = range.left <= from;
      const WorkTile work = range.next<Decode>(group, kCosts, tiling, claimed ? to : from);
      if (claimed) taken.push_back(work);
    }
    return taken;
  }
};

void cover(Coverage& coverage, const WorkTile& work) {
  for (int token = 0; token < work.tile.tokens; ++token)
    coverage.add(work.tile.first_slot + token, work.span);
}

// An owner that counts its peers wrongly hangs the GPU, or loses a part of the sum.
template <typename Decode>
void ranges_cover_each_tile_once_and_owners_know_their_peers(const Line<Decode>& line) {
  Coverage coverage(line.tiling, line.slots);
  int awaited = 0;
  for (int range = 0; range < line.ranges; ++range) {
    bool first = true;
    for (const WorkTile& work : line.work_of({range})) {
      const bool is_peer = work.span.first_k_tile > 0;
      assert(is_peer == (awaited > 0) && (first || !is_peer));
      awaited += work.peers - is_peer, first = false;
      cover(coverage, work);
    }
  }
  assert(awaited == 0);
}

// A piece that cut a pass would change the order of a sum, and so the bits would depend on who ran.
template <typename Decode>
void pieces_take_the_passes_of_their_range(const Line<Decode>& line) {
  using Passes = std::vector<std::tuple<int, int, int, int, int, int>>;
  const auto add = [&](Passes& passes, StreamKClaim claim) {
    for (const WorkTile& work : line.work_of(claim)) {
      const Span& span = work.span;
      for (int n = span.first_n_tile; n < span.end_n_tile; n += line.tiling.pass_n_tiles)
        passes.emplace_back(work.tile.first_slot, work.tile.tokens, n, span.first_k_tile,
                            span.k_tiles, work.peers);
    }
  };
  for (int range = 0; range < line.ranges; ++range) {
    Passes whole, in_pieces;
    add(whole, {range});
    for (int piece = 0; piece < kRangePieces; ++piece) add(in_pieces, {range, piece, piece + 1});
    assert(in_pieces == whole);
  }
}

template <typename Decode>
void no_sum_is_cut(const Line<Decode>& line) {
  for (int range = 0; range < line.ranges; ++range)
    for (const WorkTile& work : line.work_of({range}))
      assert(work.span.first_k_tile == 0 && work.span.k_tiles == line.tiling.k_tiles &&
             work.peers == 0);
}

template <typename Decode>
void check_stream_k() {
  for (int i = 0; i < 300; ++i) {
    const int n_tiles = between(1, 13), k_tiles = between(1, 50);
    const Line<Decode> cut(WeightTiling::of(n_tiles, k_tiles, Decode::kConsumers), between(1, 4));
    const Line<Decode> whole_k(WeightTiling::with_whole_k(n_tiles, k_tiles, between(1, 2)), 0);
    for (const Line<Decode>* line : {&cut, &whole_k}) {
      ranges_cover_each_tile_once_and_owners_know_their_peers(*line);
      pieces_take_the_passes_of_their_range(*line);
    }
    no_sum_is_cut(whole_k);
  }
}

void require_covers(QuadSplit split, int all_quads, int blocks) {
  assert(split.rounds * blocks * split.quads >= all_quads);
  assert(split.quads >= 1 && split.quads <= kMaxRoundQuads);
  assert(split.slices >= 1 && split.slices * split.quads <= kGemvQuads);
}

void quad_splits_cover_all_quads() {
  for (int i = 0; i < 100000; ++i) {
    const int all_quads = between(0, 1 << between(0, 17)), blocks = between(1, kMaxMultiprocessors);
    const int step = between(0, 1) ? 8 : 1, most = between(1, kMaxRoundQuads);
    const QuadSplit stepped = QuadSplit::of(all_quads, blocks, step),
                    capped = QuadSplit::of(all_quads, blocks, 1, most);
    require_covers(stepped, all_quads, blocks);
    require_covers(capped, all_quads, blocks);
    assert(stepped.quads % step == 0 && capped.quads <= most);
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

Schedule schedule_of(const Gpu& gpu, const MoeParams& p) {
  const KernelPair kernels = gpu.hopper ? kKernels<DecodeNvfp4Sm90, PrefillNvfp4Sm90>
                                        : kKernels<DecodeNvfp4Sm80, PrefillNvfp4Sm80>;
  return Heuristics(first_chunk(p), kernels, gpu).choose();
}

bool decodes(const Gpu& gpu, const MoeParams& p) {
  return schedule_of(gpu, p) == Schedule::kDecode;
}

// The expected choices are those that were measured to be faster.
void the_faster_kernel_is_chosen() {
  for (const Gpu& gpu : {kH100, kH200}) {
    for (const int tokens : {1, 8, 16}) assert(decodes(gpu, moe_of(tokens, 256, 8, 7168, 256)));
    assert(decodes(gpu, moe_of(8, 32, 8, 7168, 2048)));
    assert(!decodes(gpu, moe_of(1024, 128, 8, 2048, 768)));
  }
  assert(decodes(kH200, moe_of(512, 256, 8, 7168, 256)));
  assert(!decodes(kH100, moe_of(512, 256, 8, 7168, 256)));
  assert(!decodes(kH100, moe_of(96, 128, 4, 6144, 384)));
  assert(decodes(kH100, moe_of(192, 512, 10, 4096, 128)));
  assert(!decodes(kH200, moe_of(1024, 128, 4, 6144, 384)));
  assert(!decodes(kH200, moe_of(512, 128, 8, 2048, 96)));
  assert(!decodes(kH200, moe_of(1024, 256, 8, 2048, 512)));
}

void the_decode_kernel_saturates_the_memory_of_an_h100() {
  const Problem problem = first_chunk(moe_of(50, 128, 8, 2048, 768));
  const auto on = [&](const Gpu& gpu) {
    return Heuristics(problem, kKernels<DecodeNvfp4Sm90, PrefillNvfp4Sm90>, gpu);
  };
  assert(on(kH100).saturates_memory() && on(kH100).has_few_routes());
  for (const Gpu* gpu : {&kH200, &kH20})
    assert(!on(*gpu).saturates_memory() && !on(*gpu).has_few_routes());
}

// These follow from the cost model, and were not measured.
void an_h20_turns_to_the_prefill_kernel_sooner() {
  const auto most_decoded = [](const Gpu& gpu) {
    int tokens = 8;
    while (decodes(gpu, moe_of(tokens + 8, 256, 8, 7168, 256))) tokens += 8;
    return tokens;
  };
  for (const int tokens : {1, 8, 32}) assert(decodes(kH20, moe_of(tokens, 256, 8, 7168, 256)));
  assert(!decodes(kH20, moe_of(1024, 128, 8, 2048, 768)));
  assert(most_decoded(kH20) < most_decoded(kH200));
}

// The sizes are those of tests/ops/test_device_chooses.py.
void the_device_chooses_for_a_share_of_a_layer() {
  for (const Gpu& gpu : {kH100, kH200, kH20, kA100}) {
    MoeParams p = moe_of(448, 16, 8, 1024, 512);
    assert(!decodes(gpu, p));
    p.routes.expert_offset = 16;
    assert(schedule_of(gpu, p) == Schedule::kDeviceChooses);
  }
  // Rank 0 has no offset, so its share shows only in its few experts.
  assert(schedule_of(kH200, moe_of(256, 32, 8, 4096, 4096)) == Schedule::kDeviceChooses);
  assert(schedule_of(kH200, moe_of(512, 32, 8, 4096, 4096)) == Schedule::kPrefill);
}

bool takes_gemv(const Gpu& gpu, const MoeParams& p) {
  const Problem problem = first_chunk(p);
  return gemv_config(problem, 0, gpu) && prefers_gemv(problem, 0, false, gpu);
}

void the_gemv_kernel_takes_few_tokens_that_share_few_experts() {
  for (const Gpu& gpu : {kH100, kH200, kH20, kA100}) {
    assert(takes_gemv(gpu, moe_of(1, 128, 8, 2048, 768)));
    assert(takes_gemv(gpu, moe_of(1, 256, 8, 7168, 2048)));
    assert(!takes_gemv(gpu, moe_of(3, 64, 6, 2560, 1536)));
    assert(!takes_gemv(gpu, moe_of(2, 8, 2, 4096, 14336)));
    assert(!takes_gemv(gpu, moe_of(4, 8, 8, 7168, 256)));
    assert(!takes_gemv(gpu, moe_of(5, 128, 2, 256, 64)));
    MoeParams invariant = moe_of(1, 128, 8, 2048, 768);
    invariant.batch_invariant = true;
    assert(!takes_gemv(gpu, invariant));

    // tests/ops/test_gemv.py counts on these for several rounds.
    const MoeParams wide = moe_of(4, 64, 8, 9232, 48), deep = moe_of(4, 32, 8, 80, 1040);
    assert(takes_gemv(gpu, wide) && takes_gemv(gpu, deep));
    assert(gemv_config(first_chunk(wide), 0, gpu)->down.rounds > 1);
    const int route_quads = gemv_config(first_chunk(deep), 0, gpu)->route_quads;
    assert(QuadSplit::of(8 * route_quads, gpu.multiprocessors, 1).rounds > 1);
  }
}

void every_gemv_config_fits(const Gpu& gpu) {
  int configs = 0;
  for (int i = 0; i < 5000; ++i) {
    const auto width = [] { return 16 * between(1, 1 << between(0, 10)); };
    const int tokens = between(1, kMaxGemvTokens + 1), hidden = width();
    MoeParams p = moe_of(tokens, 64, between(1, 1 << between(0, 5)), hidden, width());
    p.routes.shared = between(0, 2), p.gate_up.gated = between(0, 1);
    if (between(0, 3) == 0) p.up_input_scale = p.down_input_scale = &kAnything;
    const int shared_width = between(0, 1) * width(), fan_out = p.routes.fan_out();
    const Problem problem = first_chunk(p);
    const std::optional<GemvConfig> c = gemv_config(problem, shared_width, gpu);
    if (!c) continue;
    ++configs;
    assert(tokens <= kMaxGemvTokens && tokens * fan_out <= kMaxGemvRoutes);
    const int activation_tiles = tokens * (k_tiles_of(shared_width) + fan_out * p.down.k_tiles());
    const int input_tiles = tokens * (p.w4a4() ? fan_out : 1) * k_tiles_of(hidden);
    assert(activation_tiles * kRowBytes <= kMaxGemvActivationBytes);
    assert(c->shared_bytes >=
           kGemvFixedBytes + kGemvRingBytes + (input_tiles + activation_tiles) * kOperandPitch);
    assert(c->shared_bytes <= gpu.shared_bytes && 2 * c->shared_bytes > gpu.shared_bytes);
    require_covers(c->down, hidden / 4, gpu.multiprocessors);
    assert(c->down.slices >= fan_out && c->route_quads % c->quad_step == 0);
    if (!shared_width) continue;
    assert(c->shared_columns % 2 == 0 && c->shared_columns <= kMaxGemvSharedColumns);
    assert(c->shared_columns * gpu.multiprocessors >= k_tiles_of(shared_width) * kTileK);
    assert(c->down.rounds * c->down.quads <= kMaxGemvSharedQuads);
  }
  assert(configs > 500);
}

void every_config_fits(const KernelPair& kernels, Weights::Format format, const Gpu& gpu,
                       bool w4a8 = false) {
  for (int i = 0; i < 2000; ++i) {
    const int experts = between(1, 1 << between(0, 10));
    MoeParams p =
        moe_of(between(1, 1 << between(0, 17)), experts, between(1, min(experts, kMaxTopK)),
               16 * between(1, 1024), 16 * between(1, 1024));
    p.gate_up.format = p.down.format = format;
    p.routes.shared = between(0, 2);
    if (between(0, 1)) p.dtype = DType::kFloat16;
    p.gate_up.w4a8 = p.down.w4a8 = w4a8;
    if (between(0, 3) == 0 && !w4a8) p.up_input_scale = p.down_input_scale = &kAnything;
    p.batch_invariant = between(0, 3) == 0;
    const Problem problem = first_chunk(p);
    const Heuristics heuristics(problem, kernels, gpu);
    const Schedule schedule = heuristics.choose();
    std::vector<Config> configs;
    if (schedule != Schedule::kPrefill) configs.push_back(heuristics.decode_config(false));
    if (schedule != Schedule::kDecode) configs.push_back(heuristics.prefill_config(false));
    for (const Config& c : configs) {
      assert(c.shared_bytes <= gpu.shared_bytes && c.routing.finalize_warps >= 1);
      assert(c.stages >= (format == Weights::kNvfp4 ? 3 : 2));
    }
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
  check_stream_k<DecodeNvfp4Sm90<bf16>>();
  check_stream_k<DecodeNvfp4Sm80<bf16>>();
  check_stream_k<DecodeFloat16Sm90<bf16>>();
  check_stream_k<DecodeFloat16Sm80<bf16>>();
  check_stream_k<DecodeNvfp4SmallSm90>();
  check_stream_k<DecodeFp8Sm90<bf16>>();
  quad_splits_cover_all_quads();
  the_faster_kernel_is_chosen();
  an_h20_turns_to_the_prefill_kernel_sooner();
  the_decode_kernel_saturates_the_memory_of_an_h100();
  the_device_chooses_for_a_share_of_a_layer();
  the_gemv_kernel_takes_few_tokens_that_share_few_experts();

  every_config_fits(kKernels<DecodeNvfp4Sm90, PrefillNvfp4Sm90>, Weights::kNvfp4, kH200);
  every_config_fits(kKernels<DecodeFloat16Sm90, PrefillFloat16Sm90>, Weights::kFloat, kH200);
  every_config_fits(kKernels<DecodeNvfp4Sm90, PrefillNvfp4Sm90>, Weights::kNvfp4, kH20);
  every_config_fits(kKernels<DecodeFp8Sm90, PrefillFp8Sm90>, Weights::kNvfp4, kH200, true);
  for (const Gpu& gpu : {kH200, kH20}) every_gemv_config_fits(gpu);
  every_split_k_config_fits(kH200);
  every_multicast_config_fits(kH200);
  for (const Architecture& a : kMmaSyncArchitectures) {
    const Gpu gpu{between(20, kMaxMultiprocessors), a.shared_bytes, 8, false, a.has_pdl};
    every_config_fits(kKernels<DecodeNvfp4Sm80, PrefillNvfp4Sm80>, Weights::kNvfp4, gpu);
    every_config_fits(kKernels<DecodeFloat16Sm80, PrefillFloat16Sm80>, Weights::kFloat, gpu);
    every_config_fits(kKernels<DecodeWidened, PrefillWidened>, Weights::kFloat, gpu);
    every_gemv_config_fits(gpu);
    every_split_k_config_fits(gpu);
  }
}
