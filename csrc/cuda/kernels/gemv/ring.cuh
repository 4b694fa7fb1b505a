// A warp's pipeline for NVFP4 weights times one token, which needs no barrier with other warps.
//
// One token would fill one of an MMA's eight columns. Here each quad of threads brings a column of
// its own, and keeps only the products of that with its own rows. So the quads are independent:
// in one step each multiplies any four rows of any tile, by any k-tile of any token.
//
// Instruction issue bounds this loop as much as memory does, so its addresses only ever advance.
#pragma once

#include "cuda/gemm/weights_nvfp4.cuh"
#include "cuda/kernels/gemv/stage.h"

namespace moe::cuda {

// A quad's rows in some evenly spaced k-tiles.
struct QuadWeights {
  const char* codes;  // this thread's, in the next of them
  int to_scales;      // bytes from there to the quad's block scales
  int stride;         // in k-tiles
  int left;           // k-tiles to the row's end. Past that, the weights are zeros

  static MOE_DEVICE QuadWeights of(const packed::Tile* tile, int quad, int stride, int left) {
    const int thread = 4 * quad + threadIdx.x % 4;
    return {reinterpret_cast<const char*>(tile) + 16 * thread,
            static_cast<int>(offsetof(packed::Tile, scales)) + 16 * (quad - thread), stride, left};
  }
};

// The same k-tiles of its token, in shared memory. They stop at the last, which is finite if the
// result is, so that zero weights add nothing.
class QuadOperand {
 public:
  QuadOperand() = default;

  // By the whole warp. ldmatrix takes quad g's column from lane g, and the next three chunks of k
  // from the other lanes.
  MOE_DEVICE QuadOperand(uint32_t token, int first, int stride, int k_tiles)
      : stride_(stride * kOperandPitch) {
    const auto for_ldmatrix = [&](int k_tile) {
      return __shfl_sync(kAllLanes, token + k_tile * kOperandPitch, lane_id() % 8 * 4) +
             lane_id() / 8 * 16;
    };
    next_ = for_ldmatrix(first), last_ = for_ldmatrix(k_tiles - 1);
  }

  MOE_DEVICE uint32_t take() { return min((next_ += stride_) - stride_, last_); }

 private:
  uint32_t next_, last_, stride_;
};

class QuadSums {
 public:
  // The MMA leaves column g with lane g / 2 of each quad.
  static MOE_DEVICE bool in_this_lane() { return lane_id() % 4 == lane_id() / 8; }

  MOE_DEVICE float4 rows() const {
    return lane_id() / 4 % 2 ? float4{halves[0][1], halves[0][3], halves[1][1], halves[1][3]}
                             : float4{halves[0][0], halves[0][2], halves[1][0], halves[1][2]};
  }

  float halves[2][4] = {};
};

template <typename In>
class GemvRing {
 public:
  MOE_DEVICE GemvRing(GemvStage* stages, const Weights& weights)
      : reader_(weights),
        codes_(opaque(ptx::shared_address(stages->codes[0][lane_id()]))),
        scales_(opaque(ptx::shared_address(stages->scales[lane_id() / 4]))) {}

  // Multiplies the steps of `weights`, whose first are in the ring, and leaves there the first of
  // `next`, which becomes `weights`. Too few steps are padded, to keep the ring in step.
  MOE_DEVICE QuadSums run(int steps, QuadOperand operand, QuadWeights& weights,
                          const QuadWeights& next) {
    constexpr int kAhead = kGemvStages - 1;
    const int padded = max(steps, kAhead);
    QuadSums sums;
#pragma unroll 1
    for (int step = 0, end = padded - kAhead;; end = padded, weights = next) {
#pragma unroll 1
      for (; step < end; ++step) {
        advance(weights);
        if (step < steps) multiply(operand, sums);
      }
      if (end == padded) return sums;
    }
  }

 private:
  // Waits for the step that was requested kGemvStages - 1 calls ago, and requests another.
  MOE_DEVICE void advance(QuadWeights& weights) {
    ptx::cp_async_wait<kGemvStages - 2>();
    __syncwarp();
    const bool zeros = weights.left <= 0;
    ptx::cp_async_16_if(true, codes_ + stage_, weights.codes, zeros);
    ptx::cp_async_16_if(true, codes_ + stage_ + sizeof(GemvStage::codes[0]),
                        weights.codes + sizeof(packed::Tile::codes[0]), zeros);
    ptx::cp_async_16_if(lane_id() % 4 == 0, scales_ + stage_, weights.codes + weights.to_scales,
                        zeros);
    ptx::cp_async_commit();
    weights.codes = ptx::row_at(weights.codes, weights.stride, sizeof(packed::Tile));
    weights.left -= weights.stride;
    if ((stage_ += sizeof(GemvStage)) == kGemvStages * sizeof(GemvStage)) stage_ = 0;
  }

  // The step that advance() has waited for.
  MOE_DEVICE void multiply(QuadOperand& operand, QuadSums& sums) const {
    const uint4 scales = ptx::load_shared_16(scales_ + stage_);
    const uint32_t column = operand.take();
#pragma unroll
    for (int slice = 0; slice < 2; ++slice) {
      Fragments<uint32_t> a;
      reader_.convert({ptx::load_shared_16(codes_ + stage_ + slice * sizeof(GemvStage::codes[0])),
                       slice ? uint2{scales.z, scales.w} : uint2{scales.x, scales.y}},
                      a);
      uint32_t b[4];
      ptx::ldmatrix_x4(b, column + 64 * slice);
#pragma unroll
      for (int step = 0; step < 2; ++step)
#pragma unroll
        for (int half = 0; half < 2; ++half)
          ptx::mma_m16n8k16<In>(sums.halves[half], a.of[step][half],
                                {b[2 * step], b[2 * step + 1]});
    }
  }

  const Nvfp4Format::Reader<In> reader_;
  const uint32_t codes_, scales_;  // this thread's, in the first stage
  uint32_t stage_ = 0;             // in bytes
};

}  // namespace moe::cuda
