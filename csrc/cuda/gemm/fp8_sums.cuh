// What W4A8 does to a consumer's sums between stages, when no wgmma is in flight.
//
// A token's sums are in *units* of its scale. The first GEMM's tokens have one scale. The second's
// have a power of two for each k-tile, so there every stage brings factors that change the units.
//
// The FP8 tensor cores cut each product to 14 bits of the sum that it joins. If all products have
// one sign, that loses 1.5% for every 1000 of k. So long sums are *promoted*: set aside in global
// memory every kPromotedKTiles, to start again from zero.
#pragma once

#include "cuda/gemm/mainloop_wgmma.cuh"
#include "cuda/gemm/weights_fp8.cuh"
#include "cuda/ptx/atomic.cuh"

namespace moe::cuda {

// The main loop's hook, for one pass.
template <typename Traits, typename W>
class Fp8Sums {
 public:
  using Reader = Fp8Format::Reader<fp8>;

  // `place` is the work tile's.
  MOE_DEVICE Fp8Sums(Pipeline<Traits>& pipeline, const Reader& reader, int consumer,
                     const Gemm& gemm, bool second, PipelineState place, Accumulators<W>& sums)
      : pipeline_(pipeline),
        reader_(reader),
        gemm_(gemm),
        last_units_(pipeline.fp8.of_work_tile[place.index]),
        consumer_(consumer),
        second_(second),
        sums_(sums) {}

  // Once for each stage. Returns whether its wgmmas must wait for a call of begin().
  MOE_DEVICE bool inspect(const Reader::Slice (&slices)[2]) {
    faint_ = Reader::has_faint(slices);
    return faint_ | (stages_++ == kPromotedKTiles) | second_;
  }

  // It multiplies any faint blocks itself, and takes them out of `slices`.
  MOE_DEVICE void begin(PipelineState at, Reader::Slice (&slices)[2]) {
    const bool promotes = stages_ > kPromotedKTiles;
    if (second_ && stages_ > 1) multiply(pipeline_.fp8.of_stage[at.index]);
    if (!(faint_ | promotes)) return;
    if (promotes) promote(), stages_ = 1;
    if (!faint_) return;
    const typename Traits::Stage& stage = pipeline_.stages[at.index];
    add_faint(stage);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      slices[i] = Reader::select(reader_.read(stage.weights[consumer_][0], i), false);
  }

  // Leaves the whole sums, out of their units. The second GEMM's left theirs when promoted.
  MOE_DEVICE void end() {
    if (promoted_ && !second_) add_promoted();
    multiply(last_units_);
    if (promoted_ && second_) add_promoted();
  }

 private:
  static constexpr int kPitch = Traits::kConsumerThreads;  // of promoted(), for each n8

  // The factors are ordered by_thread.
  MOE_DEVICE void multiply(const float* factors) {
    const uint32_t mine = ptx::shared_address(factors) + reader_.thread() % 4 * sizeof(float4);
    uint4 loaded[ceil_div(W::kN8s, 2)];
#pragma unroll
    for (int i = 0; i < ceil_div(W::kN8s, 2); ++i)
      loaded[i] = ptx::load_shared_16(mine + i * 4 * sizeof(float4));
    __syncwarp();  // or ptxas would wait for each load before it starts the next
    pin(sums_);
#pragma unroll
    for (int n8 = 0; n8 < W::kN8s; ++n8) {
      const float4 four = bit_cast<float4>(loaded[n8 / 2]);
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        sums_.at(n8, 0, row) *= n8 % 2 ? four.z : four.x;
        sums_.at(n8, 1, row) *= n8 % 2 ? four.w : four.y;
      }
    }
    pin(sums_);
  }

  // A vector is a thread's sums of one n8, in bfloat16: about as exact as the tensor cores.
  MOE_DEVICE uint4* promoted() const {
    static_assert(kPitch * Traits::kTileTokens / kN8 <= kPromotedVectors);
    return static_cast<uint4*>(gemm_.promoted) +
           opaque(blockIdx.x * kPromotedVectors + threadIdx.x);
  }

  MOE_DEVICE void promote() {
    uint4 *const to = promoted(), vectors[W::kN8s];
#pragma unroll
    for (int n8 = 0; n8 < W::kN8s; ++n8) {
      const auto word = [&](int row) {
        return ptx::round_pair<bf16>(sums_.at(n8, 0, row), sums_.at(n8, 1, row));
      };
      vectors[n8] = {word(0), word(1), word(2), word(3)};
    }
    if (promoted_) {
#pragma unroll
      for (int n8 = 0; n8 < W::kN8s; ++n8) ptx::add_bf16(to + n8 * kPitch, vectors[n8]);
    } else {
#pragma unroll
      for (int n8 = 0; n8 < W::kN8s; ++n8) __stcg(to + n8 * kPitch, vectors[n8]);
    }
    sums_ = {}, promoted_ = true;
    pin(sums_);
  }

  MOE_DEVICE void add_promoted() {
    const uint4* const from = promoted();
#pragma unroll
    for (int n8 = 0; n8 < W::kN8s; ++n8) {
      const uint4 words = __ldcg(from + n8 * kPitch);
      const auto add = [&](int row, uint32_t word) {
        const float2 pair = ptx::widen_pair<bf16>(word);
        sums_.at(n8, 0, row) += pair.x, sums_.at(n8, 1, row) += pair.y;
      };
      add(0, words.x), add(1, words.y), add(2, words.z), add(3, words.w);
    }
  }

  // In smaller units. It is rare, and so a loop, for the least code.
  MOE_DEVICE void add_faint(const typename Traits::Stage& stage) {
#pragma unroll 1
    for (int slice = 0;; ++slice) {
      if (slice != 1) {
        const float factor = slice ? 1 / Reader::kFaintGain : Reader::kFaintGain;
        pin(sums_);
#pragma unroll
        for (int i = 0; i < 4 * W::kN8s; ++i)
          sums_.halves[0][i] *= factor, sums_.halves[1][i] *= factor;
        pin(sums_);
      }
      if (slice == 2) return;
      Fragments<uint32_t> a;
      reader_.convert(Reader::select(reader_.read(stage.weights[consumer_][0], slice), true), a);
      issue_wgmmas<Traits>(a, stage, slice, sums_);
      wgmma::wait<0>();
    }
  }

  Pipeline<Traits>& pipeline_;
  const Reader& reader_;
  const Gemm& gemm_;
  const float* const last_units_;
  const int consumer_;
  const bool second_;
  Accumulators<W>& sums_;
  int stages_ = 0;  // inspected since the last promotion
  bool promoted_ = false, faint_;
};

}  // namespace moe::cuda
