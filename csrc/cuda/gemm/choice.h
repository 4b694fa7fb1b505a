// Which kernel runs a problem and how, from its shapes and the GPU alone. Needs no GPU.
#pragma once

#include "cuda/gemm/problem.h"
#include "cuda/gpu.h"

namespace moe::cuda::gemm {

// Shared memory apart from the stages. The kernels check these against their structs.
template <typename Blocking>
constexpr int kFixedBytes = Blocking::kNarrow ? 15 << 10 : 1 << 10;

inline int mark_words(const Routing& routing) {
  // An odd number spreads the experts over the banks.
  return routing.tokens ? ceil_div(routing.row(routing.tokens, 0), 32) | 1 : 0;
}

template <typename Blocking>
int bytes_beside_stages(const Params& p) {
  return kFixedBytes<Blocking> +
         Blocking::kNarrow * p.routing.routes.experts() * mark_words(p.routing) * sizeof(uint32_t);
}

template <typename Blocking>
int stages_of(const Params& p, const Gpu& gpu) {
  constexpr int kStageBytes = sizeof(typename Blocking::Stage);
  return lesser((gpu.shared_bytes - bytes_beside_stages<Blocking>(p)) / kStageBytes, kMaxStages);
}

template <typename Blocking>
int shared_bytes(const Params& p) {
  return bytes_beside_stages<Blocking>(p) + p.stages * sizeof(typename Blocking::Stage);
}

template <typename Blocking>
Extent extent_of(const Gemm& gemm) {
  return extent_of(gemm.n << gemm.gated, gemm.k, Blocking::kConsumers);
}

// What the host must expect: all ids local, all groups full. Shared experts are left out.
inline Load expected_load(const Params& p) {
  const Routing& r = p.routing;
  const int rows = r.tokens ? r.tokens * r.routes.top_k : p.groups.total_rows();
  return {rows, lesser(rows, r.tokens ? r.routes.routed : p.groups.size)};
}

// Whether the narrow kernel can take `rows` at all.
template <typename Narrow>
bool fits_narrow(const Params& p, const Gpu& gpu, int64_t rows) {
  constexpr int kMinStages = 3, kMaxMarkBytes = 40 << 10;
  // Positions on the line of stages are 32-bit.
  const int64_t work = (rows / Narrow::kTileTokens + p.groups.size) *
                       costs_of<Narrow>().of_stage(Narrow::kTileTokens);
  for (int g = 0; g < p.chain; ++g) {
    const Extent extent = extent_of<Narrow>(p.gemms[g]);
    if (work * extent.passes * extent.units > 1 << 30) return false;
  }
  return p.groups.size < Narrow::kConsumerWarps * 32 * kExpertsPerThread &&
         p.routing.tokens <= gpu.multiprocessors * Narrow::kWarps &&  // one for each token's sum
         bytes_beside_stages<Narrow>(p) <= kFixedBytes<Narrow> + kMaxMarkBytes &&
         stages_of<Narrow>(p, gpu) >= kMinStages;
}

template <typename Narrow, typename Wide>
Contest contest_of(const Params& p, const Gpu& gpu) {
  Contest contest{costs_of<Narrow>(), costs_of<Wide>(),
                  sizeof(packed::Unit) / kUnitMmas / gpu.bytes_per_clock};
  contest.chained = p.chain > 1;
  contest.waves = static_cast<float>(extent_of<Wide>(p.gemms[0]).passes) / gpu.multiprocessors;
  for (int g = 0; g < p.chain; ++g) {
    const Extent extent = extent_of<Wide>(p.gemms[g]);
    contest.mmas +=
        static_cast<float>(extent.panels) * extent.units * kUnitMmas / gpu.multiprocessors;
  }
  return contest;
}

enum class Choice {
  kNarrow,
  kWide,
  kContested,  // masked groups: only the GPU knows how full they are
};

template <typename Narrow, typename Wide>
Choice choose(const Params& p, const Gpu& gpu) {
  const Load load = expected_load(p);
  const int64_t rows = load.rows + int64_t{p.routing.tokens} * p.routing.routes.shared;
  if (contest_of<Narrow, Wide>(p, gpu).narrow_wins(load))
    return fits_narrow<Narrow>(p, gpu, rows) ? Choice::kNarrow : Choice::kWide;
  const bool masked = !p.routing.tokens && p.groups.layout == Groups::kMasked;
  return masked && fits_narrow<Narrow>(p, gpu, rows) ? Choice::kContested : Choice::kWide;
}

// A lone GEMM's tickets go in waves, and narrower tiles may fill the last one better.
inline int best_tile(const Params& p, const Gpu& gpu) {
  const Load load = expected_load(p);
  const int mean = ceil_div(load.rows, load.groups);
  const auto clocks = [&](int tile_tokens) {
    const int tiles = ceil_div(mean, tile_tokens);
    return ceil_div(int64_t{load.groups} * tiles * p.gemms[0].extent.passes, gpu.multiprocessors) *
           p.costs.of_stage(mean, tiles);
  };
  int best = p.costs.tile_tokens;
  for (int tile_tokens = best - kOctet; tile_tokens >= kLeastWideTile; tile_tokens -= kOctet)
    if (clocks(tile_tokens) < clocks(best)) best = tile_tokens;
  return best;
}

// Fills in what depends on the kernel.
template <typename Blocking>
Params fitted(Params p, const Gpu& gpu) {
  for (int g = 0; g < p.chain; ++g) p.gemms[g].extent = extent_of<Blocking>(p.gemms[g]);
  p.stages = stages_of<Blocking>(p, gpu);
  // At 90% of the rating. The bound is for a driver that reports none.
  p.stage_clocks = lesser(1.1f * sizeof(Blocking::Stage::weights) / gpu.bytes_per_clock, 1e4f);
  p.costs = costs_of<Blocking>();
  p.sharing = Sharing(p.costs, gpu.multiprocessors);

  Routing& r = p.routing;
  if (!r.tokens) {
    if (!Blocking::kNarrow && p.chain == 1 && p.groups.layout != Groups::kMasked)
      p.costs.tile_tokens = best_tile(p, gpu);
    return p;
  }
  const int hidden = p.gemms[1].n, strips = ceil_div(hidden, kStripColumns);
  r.sum_parts = Blocking::kNarrow
                    ? lesser(gpu.multiprocessors * Blocking::kWarps / r.tokens, strips)
                    : ceil_div(strips, 2);
  r.lone = Blocking::kNarrow && r.tokens == 1 && r.routes.fan_out() <= 32;
  if (r.lone) p.groups = {Groups::kDense, nullptr, false, r.routes.fan_out(), 1};
  r.by_fan_out = Divisor(r.routes.fan_out());
  r.mark_words = r.lone ? 0 : mark_words(r);
  constexpr int kMaxBlankedProducts = 1 << 20;
  r.blank_products = int64_t{r.tokens} * r.routes.fan_out() * hidden <= kMaxBlankedProducts;
  return p;
}

}  // namespace moe::cuda::gemm
