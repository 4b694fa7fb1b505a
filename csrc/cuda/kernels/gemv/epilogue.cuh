// The end of a GEMV round: the block adds up its slices of k, and finishes its rows.
#pragma once

#include "cuda/gemm/epilogue.cuh"
#include "cuda/kernels/gemv/schedule.cuh"

namespace moe::cuda {

// In shared memory: what each quad of threads has found, and its rows' factors.
class SliceSums {
 public:
  // By all threads, which must then sync.
  MOE_DEVICE void put(const GemvRound& round, const QuadSums& sums) {
    if (QuadSums::in_this_lane()) sums_[threadIdx.x / 4] = sums.rows();
    reinterpret_cast<float*>(factors_)[threadIdx.x] = round.global_scale * round.factor;
  }

  // By whole warps. Each quad of the first slice adds up its four threads' `rows` and all slices.
  MOE_DEVICE void add_to(float (&rows)[4], const GemvRound& round, bool mine) const {
#pragma unroll 2
    for (int at = threadIdx.x % 4 * round.quads + threadIdx.x / 4;
         mine && at < round.slices * round.quads; at += 4 * round.quads) {
      const float4 sum = sums_[at], factor = factors_[at];
      rows[0] += sum.x * factor.x, rows[1] += sum.y * factor.y;
      rows[2] += sum.z * factor.z, rows[3] += sum.w * factor.w;
    }
#pragma unroll
    for (float& row : rows) {
      row += __shfl_xor_sync(kAllLanes, row, 1);
      row += __shfl_xor_sync(kAllLanes, row, 2);
    }
  }

 private:
  float4 sums_[kGemvQuads], factors_[kGemvQuads];
};

// kPlain leaves out all that Gemm::plain rules out, and Routing::shared_output.
template <typename T, bool kPlain>
struct GemvEpilogue {
  const GemvParams& p;
  const GemvSchedule& schedule;
  const GemvRound& round;

  // By whole warps, of which some threads `post`. The routes' k-tiles begin at `first_tile`.
  MOE_DEVICE void post_activations(Mailbox& mailbox, int first_tile, bool posts,
                                   float (&v)[4]) const {
    const Gemm& gemm = p.problem.gemms[0];
    const auto post = [&](auto& columns) {
      constexpr int kPairs = sizeof(columns) / sizeof(float2);
      const int first =
          first_tile * (kTileK / 2) + (round.route * p.config.route_quads + round.quad) * kPairs;
#pragma unroll
      for (int i = 0; i < kPairs; ++i)
        if (posts)
          mailbox.post_activations(first + i,
                                   ptx::round_pair<T>(columns[2 * i], columns[2 * i + 1]));
    };
    if (kPlain || gemm.plain) {
      const float columns[] = {silu(v[0]) * v[1], silu(v[2]) * v[3]};
      return post(columns);
    }
    const int expert = round.inside ? schedule.route(round.route).expert : 0;
    float biases[4];
    load_biases(gemm, expert, 4 * round.quad, biases);
#pragma unroll
    for (int row = 0; row < 4; ++row) v[row] += biases[row];
    activate(gemm, v, [&](auto& columns) {
      if (gemm.output_scales) round_for_w4a4(columns, 1 / gemm.output_scales[expert]);
      post(columns);
    });
  }

  MOE_DEVICE void store_result(float (&v)[4]) const {
    const Routing& routing = p.problem.routing;
    const Gemm& gemm = p.problem.gemms[1];
    const int64_t token = routing.first_token + round.token,
                  at = token * gemm.weights.n + 4 * round.quad;
    const auto add = [&](float weight, float4 more) {
      v[0] += weight * more.x, v[1] += weight * more.y;
      v[2] += weight * more.z, v[3] += weight * more.w;
    };
    if (const float* const bias = static_cast<const float*>(gemm.biases[0]); !kPlain && bias) {
#pragma unroll 1
      for (int i = schedule.first_route(round.token); i < schedule.first_route(round.token + 1);
           ++i) {
        const GemvSchedule::Route& route = schedule.route(i);
        add(route.weight,
            reinterpret_cast<const float4*>(bias + route.expert * gemm.weights.n)[round.quad]);
      }
    }
    if (!kPlain && routing.shared_output) {
      const uint2 pairs =
          *reinterpret_cast<const uint2*>(static_cast<const T*>(routing.shared_output) + at);
      const float2 low = ptx::widen_pair<T>(pairs.x), high = ptx::widen_pair<T>(pairs.y);
      add(routing.routes.shared_weight(token), {low.x, low.y, high.x, high.y});
    }
    store_columns<T>(reinterpret_cast<char*>(static_cast<T*>(routing.out) + at), v);
  }
};

}  // namespace moe::cuda
