// What W4A8 does to a consumer's sums between stages, when no wgmma is in flight.
//
// A token's sums are in *units* of its scale. The first GEMM's tokens have one scale, and the
// second's have a power of two for each k-tile, so there the sums change units in every stage.
// Faint blocks of weights have units of their own too, and so take extra wgmmas.
#pragma once

#include "cuda/gemm/mainloop_wgmma.cuh"
#include "cuda/gemm/weights_fp8.cuh"

namespace moe::cuda {

// For one pass. In the second GEMM, each of the first threads keeps the units of two tokens.
template <typename Traits, typename W>
class Fp8Sums {
 public:
  using Reader = Fp8Format::Reader<fp8>;
  static_assert(Traits::kTileTokens % (2 * kN8) == 0);

  // `turn` outlives the pass.
  MOE_DEVICE Fp8Sums(Pipeline<Traits>& pipeline, const Reader& reader, int consumer, int& turn, bool second,
                     Accumulators<W>& sums)
      : pipeline_(pipeline), reader_(reader), consumer_(consumer), turn_(turn), second_(second), sums_(sums) {}

  MOE_DEVICE void begin_stage(PipelineState at) {
    const typename Traits::Stage& stage = pipeline_.stages[at.index];
    const bool mine = reader_.has_faint(stage.weights[consumer_][0]);
    if (second_ && keeps_units()) {
      const int2 scales = reinterpret_cast<const int2*>(pipeline_.fp8.of_stage[at.index])[reader_.thread()];
      share({units_[0].move_to(scales.x), units_[1].move_to(scales.y)});
    }
    const bool faint = meet(mine);
    if (second_ && begun_) multiply(take_shared());
    begun_ = true;
    if (faint) add_faint(stage);
  }

  // Takes the sums out of their units. `place` is the work tile's.
  MOE_DEVICE void end(PipelineState place) {
    if (second_) {
      if (keeps_units()) share({units_[0].value(), units_[1].value()});
      meet(false);
    }
    multiply(second_ ? take_shared() : pipeline_.fp8.of_work_tile[place.index]);
  }

 private:
  // Powers of two are divided as integers.
  class Unit {
   public:
    MOE_DEVICE float value() const { return bit_cast<float>(bits_); }

    // Returns the factor for the sums. Those could overflow in the units of a k-tile that is all
    // zeros, so a k-tile counts as no less than 2^-64 of the largest before it.
    MOE_DEVICE float move_to(int scale) {
      const int from = bits_;
      largest_ = max(largest_, scale), bits_ = max(scale, largest_ - (64 << 23));
      return bit_cast<float>(max(from - bits_ + (127 << 23), 0));
    }

   private:
    int bits_ = 0, largest_ = 0;
  };

  MOE_DEVICE bool keeps_units() const { return reader_.thread() < 4 * W::kN8s; }

  // Two buffers take turns: one is written before a barrier, and read before the next.
  MOE_DEVICE void share(float2 factors) const {
    *reinterpret_cast<float2*>(pipeline_.fp8.factors[consumer_][turn_] + by_thread(2 * reader_.thread())) = factors;
  }
  MOE_DEVICE const float* take_shared() { return pipeline_.fp8.factors[consumer_][(turn_ ^= 1) ^ 1]; }

  MOE_DEVICE bool meet(bool any) const {
    return ptx::named_barrier_any(kConsumerBarriers + consumer_, kWarpGroupSize, any);
  }

  // The factors are ordered by_thread.
  MOE_DEVICE void multiply(const float* factors) {
    const float4* const mine = reinterpret_cast<const float4*>(factors) + reader_.thread() % 4;
    pin(sums_);
#pragma unroll
    for (int n8 = 0; n8 < W::kN8s; ++n8) {
      const float4 four = mine[n8 / 2 * 4];
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        sums_.at(n8, 0, row) *= n8 % 2 ? four.z : four.x;
        sums_.at(n8, 1, row) *= n8 % 2 ? four.w : four.y;
      }
    }
    pin(sums_);
  }

  // Rare, so it is a loop, for the least code.
  MOE_DEVICE void add_faint(const typename Traits::Stage& stage) {
#pragma unroll 1
    for (int slice = 0;; ++slice) {
      const float factor = slice == 0   ? packed_fp8::kFaintGain
                           : slice == 1 ? 1
                                        : 1 / packed_fp8::kFaintGain;
      pin(sums_);
#pragma unroll
      for (int i = 0; i < 4 * W::kN8s; ++i)
        sums_.halves[0][i] *= factor, sums_.halves[1][i] *= factor;
      pin(sums_);
      if (slice == 2) return;
      Fragments<uint32_t> a;
      reader_.convert(reader_.read_faint(stage.weights[consumer_][0], slice), a);
      issue_wgmmas<Traits>(a, stage, slice, sums_);
      wgmma::wait<0>();
    }
  }

  Pipeline<Traits>& pipeline_;
  const Reader& reader_;
  const int consumer_;
  int& turn_;
  const bool second_;
  Accumulators<W>& sums_;
  bool begun_ = false;
  Unit units_[2];
};

}  // namespace moe::cuda
