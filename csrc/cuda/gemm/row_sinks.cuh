// Where a consumer's results go: row-major rows, staged ones for load_staged, or a peer's.
//
// A warp stores 64 contiguous bytes for each token (32 if gated): whole sectors, from registers.
#pragma once

#include "cuda/gemm/accumulators.cuh"
#include "cuda/gemm/gemm.h"
#include "cuda/gemm/pipeline.cuh"
#include "cuda/ptx/atomic.cuh"
#include "cuda/ptx/mma.cuh"

namespace moe::cuda {

// The 16-bit stores are relaxed ones, because the finalize may be polling these very words.
template <typename Out, int kColumns>
MOE_DEVICE void store_columns(char* to, const float (&v)[kColumns]) {
  if constexpr (std::is_same_v<Out, float>)
    *reinterpret_cast<float4*>(to) = bit_cast<float4>(v);
  else if constexpr (kColumns == 2)
    ptx::store_relaxed(to, ptx::round_pair<Out>(v[0], v[1]));
  else
    ptx::store_relaxed(to,
                       uint2{ptx::round_pair<Out>(v[0], v[1]), ptx::round_pair<Out>(v[2], v[3])});
}

// One thread's addresses, given the first of its columns.
template <typename Out>
class RowSink {
 public:
  MOE_DEVICE RowSink(const Gemm& gemm, const TokenTile& tile, int column, bool staged) {
    const uint32_t token = token_in_n8(), byte = column * sizeof(Out);
    char* const first = ptx::row_at(static_cast<char*>(gemm.out), tile.first_slot, gemm.out_pitch);
    if (staged) {
      first_ = first + ((byte / kRowBytes * tile.tokens + token) * kRowBytes +
                        (byte % kRowBytes ^ 16 * token));
      pitch_ = kRowBytes, odd_swizzle_ = 16;
    } else {
      first_ = first + (token * gemm.out_pitch + byte);
      pitch_ = gemm.out_pitch, odd_swizzle_ = 0;
    }
    // A staged row's padding is stored too, as zeros: the next GEMM reads whole k-tiles.
    inside_ = byte < gemm.out_pitch;
  }

  MOE_DEVICE bool inside() const { return inside_; }

  // Of the thread's token `i` in this n8.
  MOE_DEVICE char* at(int n8, int i) const {
    char* const first =
        reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(first_) ^ i * odd_swizzle_);
    return first + uint64_t(n8 * kN8 + i) * pitch_;
  }

 private:
  char* first_;
  uint32_t pitch_, odd_swizzle_;
  bool inside_;
};

// The same, but a row that is not staged goes wherever `rows` says, to this GPU or another.
template <typename Out>
class ScatteredRowSink : public RowSink<Out> {
 public:
  MOE_DEVICE ScatteredRowSink(const Gemm& gemm, const TokenTile& tile, int column, bool staged,
                              char* const* rows)
      : RowSink<Out>(gemm, tile, column, staged),
        rows_(rows + token_in_n8()),
        byte_(column * sizeof(Out)),
        staged_(staged) {}

  MOE_DEVICE char* at(int n8, int i) const {
    return staged_ ? RowSink<Out>::at(n8, i) : rows_[n8 * kN8 + i] + byte_;
  }

 private:
  char* const* rows_;
  uint32_t byte_;
  bool staged_;
};

// A producer warp tells the other blocks what the consumers have staged. That takes a fence, which
// would hold up a consumer for as long as the queue of weights ahead of it.
template <typename Traits>
MOE_DEVICE void publish_staged(Pipeline<Traits>& pipeline, PipelineState at, int* counters) {
  const WorkTile& work = pipeline.work[at.index];
  pipeline.stored.sleep(at);
  if (uniform(work.span.first_k_tile) == 0)
    ptx::warp_release(counters + work.counter, work.span.end_n_tile - work.span.first_n_tile);
}

}  // namespace moe::cuda
