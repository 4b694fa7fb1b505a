// Whether the GEMV kernel takes an MoE, and its config. Needs no GPU.
#pragma once

#include <optional>

#include "cuda/kernels/config.h"
#include "cuda/kernels/gemv/stage.h"
#include "cuda/kernels/problem.h"
#include "cuda/kernels/variants.h"
#include "cuda/runtime/gpu.h"

namespace moe::cuda {

constexpr int kGemvRingBytes = kGemvThreads / 32 * kGemvStages * sizeof(GemvStage);

// Each route takes the same number of slices, so smaller rounds may leave fewer threads idle.
inline QuadSplit split_down(const Gemm& gemm, int fan_out, const Gpu& gpu) {
  constexpr int kStepsBetweenRounds = 2;
  const auto split = [&](int slices_each) {
    return QuadSplit::of(gemm.weights.n / 4, gpu.multiprocessors, 1,
                         clamp(kGemvQuads / (fan_out * slices_each), 1, kMaxRoundQuads));
  };
  const auto steps = [&](QuadSplit s) {
    return s.rounds * (ceil_div(gemm.k_tiles, s.slices / fan_out) + kStepsBetweenRounds);
  };
  QuadSplit best = split(1);
  for (const int slices_each : {2, 3, 4})
    if (const QuadSplit other = split(slices_each); steps(other) < steps(best)) best = other;
  return best;
}

// `shared_width` is that of float shared experts in the same launch, or 0.
inline std::optional<GemvConfig> gemv_config(const Problem& p, int shared_width, const Gpu& gpu) {
  const Gemm &up = p.gemms[0], &down = p.gemms[1];
  const Routing& routing = p.routing;
  if (routing.tokens == 0 || routing.tokens > kMaxGemvTokens || p.max_slots() > kMaxGemvRoutes ||
      up.weights.format != Weights::kNvfp4 || p.batch_invariant)
    return std::nullopt;

  GemvConfig c{};
  c.input_rows = routing.row(routing.tokens, 0);
  c.shared_k_tiles = k_tiles_of(shared_width);
  const int activation_tiles = routing.tokens * c.shared_k_tiles + p.max_slots() * down.k_tiles;
  const int64_t bytes = kGemvFixedBytes + kGemvRingBytes +
                        (int64_t{c.input_rows} * up.k_tiles + activation_tiles) * kOperandPitch;
  if (activation_tiles * kRowBytes > kMaxGemvActivationBytes || bytes > gpu.shared_bytes)
    return std::nullopt;
  // Two blocks on one multiprocessor would leave another idle.
  c.shared_bytes = max<int>(bytes, gpu.shared_bytes / 2 + 1024);

  c.quad_step = up.output_scales ? 8 : 1;  // W4A4 rounds eight quads' activations at once
  c.route_quads = (down.k_tiles * kTileK << up.weights.gated) / 4;
  c.down = split_down(down, routing.routes.fan_out(), gpu);
  c.by_route_quads = FastDivisor(c.route_quads);
  c.by_k_tiles = FastDivisor(up.k_tiles);
  c.shared_columns = round_up(ceil_div(c.shared_k_tiles * kTileK, gpu.multiprocessors), 2);
  if (shared_width && (c.shared_columns > kMaxGemvSharedColumns ||
                       c.down.rounds * c.down.quads > kMaxGemvSharedQuads))
    return std::nullopt;
  return c;
}

// Whether it is faster than the decode kernel. Here each token reads its own weights. With the
// router in the same launch it saves more.
inline bool prefers_gemv(const Problem& p, int shared_width, bool with_router, const Gpu& gpu) {
  const float saved_clocks = with_router ? 7000 : 4400;
  const Routes& r = p.routing.routes;
  const int tokens = p.routing.tokens;
  const float missed = powf(max(1 - static_cast<float>(r.top_k) / r.routed, 0.f), tokens);
  const float repeats = tokens == 1 ? 0 : p.max_slots() - (r.routed * (1 - missed) + r.shared);
  const float tiles =
      p.gemms[0].n_tiles * p.gemms[0].k_tiles + p.gemms[1].n_tiles * p.gemms[1].k_tiles;
  const float shared_bytes = 3.f * shared_width * p.gemms[0].in_pitch;
  return repeats * tiles * sizeof(packed::Tile) + (tokens - 1) * shared_bytes <=
         saved_clocks * gpu.bytes_per_clock * gpu.multiprocessors;
}

}  // namespace moe::cuda
