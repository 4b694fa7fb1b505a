// What W4A8 does to a consumer's sums between stages, when no wgmma is in flight.
//
// A token's sums are in *units* of its scale. The first GEMM's tokens have one scale, and the
// second's have a power of two for each k-tile, so there the sums change units in every stage.
// Faint blocks of weights have units of their own too, and so take extra wgmmas.
//
// The FP8 tensor cores cut each product to 14 bits of the sum that it joins. If all products have
// one sign, that loses 1.5% for every 1000 of k. So long sums are *promoted*: set aside in global
// memory every kPromotedKTiles, to start again from zero.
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

  // `turn` outlives the pass. `place` is the work tile's.
  MOE_DEVICE Fp8Sums(Pipeline<Traits>& pipeline, const Reader& reader, int consumer, int& turn, const Gemm& gemm, bool second,
                     PipelineState place, Accumulators<W>& sums)
      : pipeline_(pipeline), reader_(reader), gemm_(gemm), consumer_(consumer), place_(place.index), turn_(turn), second_(second), sums_(sums) {}

  MOE_DEVICE void prepare(PipelineState at) {
    const bool mine = reader_.has_faint(pipeline_.stages[at.index].weights[consumer_][0]);
    if (second_) {
      const int2 scales = reinterpret_cast<const int2*>(pipeline_.fp8.of_stage[at.index])[pair()];
      const float2 values{units_[0].value(), units_[1].value()},
          moves{units_[0].move_to(scales.x), units_[1].move_to(scales.y)};
      share(stages_ == kPromotedKTiles ? values : moves);
    }
    faint_ = V & 64 ? false : meet(mine);
  }

  MOE_DEVICE void begin(PipelineState at) {
    const bool promotes = !(V & 2) && stages_ == kPromotedKTiles;
    if (promotes || (!(V & 8) && second_ && stages_ > 0)) multiply(take_factors());
    if (promotes) promote(), stages_ = 0;
    ++stages_;
    if (faint_) add_faint(pipeline_.stages[at.index]);
  }

  // Leaves the whole sums, out of their units.
  MOE_DEVICE void end() {
    if (second_) share({units_[0].value(), units_[1].value()}), meet(false);
    multiply(take_factors());
    if (promoted_) add_promoted();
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

  // Spare threads repeat the last pair of tokens.
  MOE_DEVICE uint32_t pair() const { return min<uint32_t>(reader_.thread(), Traits::kTileTokens / 2 - 1); }

  // Two buffers take turns: one is written before a barrier, and read before the next.
  MOE_DEVICE void share(float2 factors) const {
    ptx::store_shared_if(pair() == reader_.thread(), pipeline_.fp8.factors[consumer_][turn_] + by_thread(2 * pair()), factors);
  }
  MOE_DEVICE const float* take_factors() {
    return second_ ? pipeline_.fp8.factors[consumer_][(turn_ ^= 1) ^ 1] : pipeline_.fp8.of_work_tile[place_];
  }

  // The vote tells the compiler that the result is uniform.
  MOE_DEVICE bool meet(bool any) const {
    return __any_sync(kAllLanes, ptx::named_barrier_any(kConsumerBarriers + consumer_, kWarpGroupSize, any));
  }

  // The factors are ordered by_thread.
  MOE_DEVICE void multiply(const float* factors) {
    const uint32_t mine = ptx::shared_address(factors) + reader_.thread() % 4 * sizeof(float4);
    uint4 loaded[ceil_div(W::kN8s, 2)];
#pragma unroll
    for (int i = 0; i < ceil_div(W::kN8s, 2); ++i) loaded[i] = ptx::load_shared_16(mine + i * 4 * sizeof(float4));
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

  // A thread's eight sums of an n8, in bfloat16: that is about as exact as the tensor cores.
  MOE_DEVICE uint4* promoted() const {
    static_assert(Traits::kConsumerThreads * Traits::kTileTokens / kN8 <= kPromotedVectors);
    return static_cast<uint4*>(gemm_.promoted) + (blockIdx.x * kPromotedVectors + consumer_ * kWarpGroupSize + reader_.thread());
  }

  MOE_DEVICE void promote() {
    uint4* const to = promoted();
#pragma unroll
    for (int n8 = 0; n8 < W::kN8s; ++n8) {
      const auto word = [&](int row) { return ptx::round_pair<bf16>(sums_.at(n8, 0, row), sums_.at(n8, 1, row)); };
      ptx::store_or_add_bf16(promoted_, to + n8 * Traits::kConsumerThreads, {word(0), word(1), word(2), word(3)});
    }
    sums_ = {}, promoted_ = true;
    pin(sums_);
  }

  MOE_DEVICE void add_promoted() {
    const uint4* const from = promoted();
#pragma unroll
    for (int n8 = 0; n8 < W::kN8s; ++n8) {
      const uint4 words = __ldcg(from + n8 * Traits::kConsumerThreads);
      const auto add = [&](int row, uint32_t word) {
        const float2 pair = ptx::widen_pair<bf16>(word);
        sums_.at(n8, 0, row) += pair.x, sums_.at(n8, 1, row) += pair.y;
      };
      add(0, words.x), add(1, words.y), add(2, words.z), add(3, words.w);
    }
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
  const Gemm& gemm_;
  const int consumer_, place_;
  int& turn_;
  const bool second_;
  Accumulators<W>& sums_;
  int stages_ = 0;  // in the sums
  bool promoted_ = false, faint_;
  Unit units_[2];
};

}  // namespace moe::cuda
