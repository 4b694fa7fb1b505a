// The tokens of the GEMV kernel, in shared memory: the input's rows, then each token's activations
// in the float shared experts, and then each route's. The mailbox has the last two in this order.
#pragma once

#include "cuda/kernels/gemv/stage.h"
#include "cuda/kernels/params.cuh"

namespace moe::cuda {

class GemvOperands {
 public:
  MOE_DEVICE GemvOperands(const GemvParams& p, void* memory)
      : p_(p), memory_(static_cast<char*>(memory)) {}

  MOE_DEVICE char* input(int row) const {
    return memory_ + row * p_.problem.gemms[0].k_tiles * kOperandPitch;
  }

  // Where activations begin, counted in k-tiles.
  MOE_DEVICE int of_shared(int token) const { return token * p_.config.shared_k_tiles; }
  MOE_DEVICE int of_route(int route) const {
    return of_shared(p_.problem.routing.tokens) + route * p_.problem.gemms[1].k_tiles;
  }
  MOE_DEVICE char* activations(int k_tile) const {
    return input(p_.config.input_rows) + k_tile * kOperandPitch;
  }

  // By the threads from `first` on, with cp.async.
  MOE_DEVICE void load_input(int first) const {
    const Gemm& gemm = p_.problem.gemms[0];
    const uint32_t vectors = gemm.k_tiles * kRowVectors;
#pragma unroll 1
    for (uint32_t i = threadIdx.x - first; i < p_.config.input_rows * vectors;
         i += kGemvThreads - first) {
      const uint32_t row = p_.config.by_k_tiles.divide(i / kRowVectors),
                     byte = 16 * (i - row * vectors);
      // Past k, zeros: the weights there are zero, but 0 * NaN is not.
      ptx::cp_async_16_if(true, ptx::shared_address(memory_) + operand_offset(i),
                          static_cast<const char*>(gemm.in) + (row * gemm.in_pitch + byte),
                          byte >= gemm.in_pitch);
    }
  }

  // By all threads, which it syncs. Returns whether all these k-tiles had come.
  MOE_DEVICE bool collect(Mailbox& mailbox, int begin, int end) const {
    return __syncthreads_and(mailbox.read_activations(
        begin * kRowVectors, end * kRowVectors, [&](int index, uint4 vector) {
          *reinterpret_cast<uint4*>(activations(0) + operand_offset(index)) = vector;
        }));
  }

 private:
  static constexpr int kRowVectors = kRowBytes / sizeof(uint4);

  const GemvParams& p_;
  char* memory_;
};

}  // namespace moe::cuda
