// One thread for each piece (rope_piece.h): x counts the pieces of a head, and y groups of heads.
// Blocks follow the order of memory, so the traffic is that of a plain copy.
#include "cuda/runtime/launcher.cuh"
#include "ops/rope_piece.h"

namespace moe::cuda {
namespace {

constexpr int kThreads = 256;
// The most pieces of a head in one block. Its barrier must cover all of a head's rotary part.
constexpr int kMaxPieces = kMaxRotary / 2;

template <typename Piece>
__global__ void __launch_bounds__(kMaxPieces) rope_kernel(RopeParams p) {
  const uint32_t group = blockIdx.x * blockDim.y + threadIdx.y;
  const int index = blockIdx.y * blockDim.x + threadIdx.x;
  Piece piece;
  if (group < rope::groups_of(p) && index < Piece::pieces_of_head(p)) piece.load(p, group, index);
  if constexpr (Piece::kOverwritesOthers) __syncthreads();
  piece.store();
}

}  // namespace

void partial_rope(const RopeParams& p, Stream stream) {
  const Launcher on(stream);
  rope::with_piece(p, [&](auto piece) {
    using Piece = decltype(piece);
    const int pieces = Piece::pieces_of_head(p);
    const dim3 block(min(pieces, kMaxPieces), max(kThreads / pieces, 1));
    const dim3 grid(ceil_div(rope::groups_of(p), block.y), ceil_div(pieces, block.x));
    on.launch(rope_kernel<Piece>, grid, block, p);
  });
}

}  // namespace moe::cuda
