// Chooses between the decode and the prefill kernel, and makes their configs. Needs no GPU.
#pragma once

#include "cuda/kernels/config.h"
#include "cuda/kernels/variants.h"
#include "cuda/kernels/workspace.h"

namespace moe::cuda {

enum class Schedule { kDecode, kPrefill, kDeviceChooses };

class Heuristics {
 public:
  Heuristics(const Problem& problem, const KernelPair& kernels, const Gpu& gpu)
      : p_(problem), decode_(kernels.decode), prefill_(kernels.prefill), gpu_(gpu) {
    if (gpu.n8_clocks > kFullRateN8Clocks)
      for (KernelShape* kernel : {&decode_, &prefill_})
        kernel->costs = kernel->costs.with_n8_clocks(gpu.n8_clocks);
  }

  Schedule choose() const {
    if (!fits_decode()) return Schedule::kPrefill;
    if (cost_model().prefers_decode(p_.expected_load())) return Schedule::kDecode;
    return p_.groups.layout == Groups::kMasked || may_be_mostly_elsewhere()
               ? Schedule::kDeviceChooses
               : Schedule::kPrefill;
  }

  // Whether the decode kernel can take the problem at all.
  bool fits_decode() const {
    constexpr int kMaxBitmapBytes = 40 << 10;
    const StageCosts& costs = decode_.costs;
    // Positions on Stream-K's line are 32-bit.
    const int64_t work =
        (p_.max_slots() / costs.tile_tokens + p_.groups.size) * costs.of_stage(costs.tile_tokens);
    for (int g = 0; g < p_.num_gemms; ++g)
      if (work * decode_tiling(g).all_steps() > 1 << 30) return false;
    // The histogram takes an entry more than there are experts, and this kernel's threads scan only
    // kMaxExperts. The finalize takes a warp for each token.
    const int finalized = p_.routing.tokens / (decode_.mega ? 1 + p_.other_ranks : 1);
    return p_.groups.size < kMaxExperts && finalized <= gpu_.multiprocessors * decode_.warps &&
           bitmap_bytes() <= kMaxBitmapBytes &&
           stages(decode_, kDecodeFixedBytes + bitmap_bytes()) >= (is_nvfp4() ? 3 : 2);
  }

  // Whether even a busy expert of a trained router is unlikely to have more than 16 tokens. Where
  // the small kernel has more to gain, it is worth a greater risk.
  bool has_few_routes() const {
    return p_.routing.tokens > 0 && p_.routing.tokens <= 64 &&
           p_.expected_load().mean() <= (saturates_memory() ? 4 : 2);
  }

  // Whether the decode kernel could take narrow tiles far faster than their weights arrive.
  bool saturates_memory() const { return cost_model().memory > 1.5f * decode_.costs.of_stage(1); }

  Config decode_config(bool device_chooses) const {
    const Routing& routing = p_.routing;
    Config c = common_config(decode_, kDecodeFixedBytes + bitmap_bytes());
    c.device_chooses = device_chooses, c.model = cost_model();
    // Whole n-tiles cannot even out small differences in cost, and would fill fewer whole passes.
    if (p_.batch_invariant)
      c.costs.least = c.costs.of_stage(min(2 * p_.expected_load().mean(), c.costs.tile_tokens));
    // A small float matrix has few passes, and a fix-up from dozens of peers would outlast them.
    constexpr int kMaxFloatSplits = 8;
    for (int g = 0; g < p_.num_gemms; ++g) {
      c.tilings[g] = decode_tiling(g);
      const int min_steps = p_.batch_invariant ? 0
                            : is_nvfp4()       ? 1
                                               : ceil_div(c.tilings[g].steps, kMaxFloatSplits);
      c.partitions[g] = {c.costs, gpu_.multiprocessors, min_steps};
    }
    if (!routing.tokens) return c;

    constexpr int kMaxPolledProducts = 1 << 20;  // each must first be given a sentinel
    c.routing = {finalize_warps(routing.tokens),
                 p_.max_slots() * p_.gemms[1].weights.n <= kMaxPolledProducts, bitmap_words(),
                 FastDivisor(routing.routes.fan_out())};
    return c;
  }

  // The problem's tokens are the inbox's, but the finalize takes this rank's own.
  Config mega_config(int own_tokens) const {
    Config c = decode_config(false);
    c.routing.finalize_warps = finalize_warps(max(own_tokens, 1)), c.routing.polls_products = false;
    return c;
  }

  Config prefill_config(bool device_chooses) const {
    Config c = common_config(prefill_, kPrefillFixedBytes);
    c.device_chooses = device_chooses;
    // A finalize of few waves takes shorter tasks, so that its last wave wastes less.
    if (p_.routing.tokens)
      c.routing.finalize_warps = ceil_div(strips(), p_.routing.tokens < 2048 ? 1 : 2);
    else if (p_.groups.layout != Groups::kMasked && p_.num_gemms == 1)
      c.costs.tile_tokens = best_tile_tokens();
    return c;
  }

 private:
  bool is_nvfp4() const { return p_.gemms[0].weights.format == Weights::kNvfp4; }
  int strips() const { return ceil_div(p_.gemms[1].weights.n, kStripColumns); }

  int finalize_warps(int tokens) const {
    return min(gpu_.multiprocessors * decode_.warps / tokens, strips());
  }

  WeightTiling tiling(int gemm, const KernelShape& kernel) const {
    return WeightTiling::of(p_.gemms[gemm].n_tiles, p_.gemms[gemm].k_tiles, kernel.consumers);
  }

  WeightTiling decode_tiling(int gemm) const {
    const Gemm& g = p_.gemms[gemm];
    // W4A8 rounds two gated n-tiles together.
    return p_.batch_invariant ? WeightTiling::with_whole_k(
                                    g.n_tiles, g.k_tiles, g.weights.w4a8 && g.weights.gated ? 2 : 1)
                              : tiling(gemm, decode_);
  }

  // An odd number spreads the experts over the banks.
  int bitmap_words() const {
    return p_.routing.tokens ? ceil_div(p_.routing.row(p_.routing.tokens, 0), 32) | 1 : 0;
  }
  int bitmap_bytes() const {
    return p_.routing.routes.experts() * bitmap_words() * sizeof(uint32_t);
  }

  int stages(const KernelShape& kernel, int other_bytes) const {
    return min((gpu_.shared_bytes - other_bytes - kernel.table_bytes) / kernel.stage_bytes,
               kernel.max_stages);
  }

  // Whether the decode kernel might win after all, on a rank's share of a layer. Asking costs some
  // microseconds, and more with each route. Few experts for their top-k only hint at a share, and
  // justify that in a long call of few routes.
  bool may_be_mostly_elsewhere() const {
    constexpr int kRanks = 8, kMaxRoutes = 4096, kMaxHintedRoutes = 2048;
    constexpr float kLongClocks = 400000;
    const Routes& routes = p_.routing.routes;
    const Load load = p_.expected_load();
    const CostModel model = cost_model();
    if (!p_.routing.tokens || p_.other_ranks || load.rows > kMaxRoutes ||
        !model.prefers_decode({ceil_div(load.rows, kRanks), load.groups}))
      return false;
    return routes.expert_offset > 0 || routes.mapped_ids > routes.routed ||
           (routes.routed <= 4 * routes.top_k && load.rows <= kMaxHintedRoutes &&
            model.prefill_clocks(load.groups, load.mean()) > kLongClocks);
  }

  CostModel cost_model() const {
    CostModel model{decode_.costs, prefill_.costs,
                    decode_.weight_tile_bytes / kTileMmas / gpu_.bytes_per_clock};
    // W4A8 sorts while its input is being rounded.
    model.sorting = !p_.routing.tokens ? 0 : p_.gemms[0].weights.w4a8 ? 3.5f : 5;
    model.chained = p_.num_gemms > 1;
    model.waves = static_cast<float>(tiling(0, prefill_).passes) / gpu_.multiprocessors;
    for (int g = 0; g < p_.num_gemms; ++g) {
      constexpr float kLeastPassClocks = 1900, kIdleConsumerCost = 0.5f;
      const int n_tiles = p_.gemms[g].n_tiles, k_mmas = p_.gemms[g].k_tiles * kTileMmas;
      const int idle = round_up(n_tiles, decode_.consumers) - n_tiles;
      const float mmas = static_cast<float>(n_tiles) * k_mmas / gpu_.multiprocessors;
      model.mmas += mmas;
      model.idling += mmas * (1 + kIdleConsumerCost * idle / n_tiles);
      model.prefill_memory +=
          mmas * max(model.memory, kLeastPassClocks / (prefill_.consumers * k_mmas));
    }
    model.idling /= model.mmas, model.prefill_memory /= model.mmas;
    return model;
  }

  // The work tiles of known groups run in waves, and narrower ones may fill the last wave better.
  int best_tile_tokens() const {
    const StageCosts& costs = prefill_.costs;
    const Load load = p_.expected_load();
    const int mean = load.mean(), passes = tiling(0, prefill_).passes;
    const auto clocks = [&](int tile_tokens) {
      const int tiles = ceil_div(mean, tile_tokens);
      return ceil_div(int64_t{load.groups} * tiles * passes, gpu_.multiprocessors) *
             costs.of_stage(mean, tiles);
    };
    int best = costs.tile_tokens;
    for (int tokens = best - costs.token_step; tokens >= kMinPrefillTileTokens;
         tokens -= costs.token_step)
      if (clocks(tokens) < clocks(best)) best = tokens;
    return best;
  }

  Config common_config(const KernelShape& kernel, int other_bytes) const {
    Config c{};
    c.costs = kernel.costs;
    c.stages = stages(kernel, other_bytes);
    c.shared_bytes = other_bytes + kernel.table_bytes + c.stages * kernel.stage_bytes;
    // Paces the first loads at 90% of the memory's rated bandwidth; the cap is for a driver that
    // reports none. Float weights have so few stages that they need no pacing.
    if (is_nvfp4())
      c.stage_clocks = min(1.1f * kernel.stage_weight_bytes / gpu_.bytes_per_clock, 1e4f);
    for (int g = 0; g < p_.num_gemms; ++g) c.tilings[g] = tiling(g, kernel);
    return c;
  }

  const Problem& p_;
  KernelShape decode_, prefill_;
  const Gpu& gpu_;
};

}  // namespace moe::cuda
