// Expert parallelism's dispatch and combine. ops/dispatch.h has the work.
#include "cuda/ptx/warp.cuh"
#include "cuda/runtime/launcher.cuh"
#include "ops/dispatch.h"

namespace moe::cuda {
namespace {

constexpr int kSortThreads = kWarpSize * kWarpSize;  // so that a lane can stand for each warp
constexpr int kMoveThreads = 512;
static_assert(kMaxTopK <= kWarpSize);

// A block for each bin, and a thread for each row of a pass. A row's position is the number of
// visitors in earlier passes, earlier warps and earlier lanes: no atomic, so no race for the order.
__global__ void __launch_bounds__(kSortThreads)
    sort_tokens_kernel(const __grid_constant__ SortTokensParams p) {
  __shared__ int of_warp[kWarpSize];
  const int bin = blockIdx.x, warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const Choices::Run run = p.choices.run(bin);
  int count = 0;
  for (int first = 0; first < p.rows; first += kSortThreads) {
    const int row = first + threadIdx.x;
    const uint32_t found = row < p.rows ? p.choices.within(row, run) : 0;
    const uint32_t visitors = __ballot_sync(kAllLanes, found != 0);
    if (lane == 0) of_warp[warp] = __popc(visitors);
    __syncthreads();
    const int before = __reduce_add_sync(kAllLanes, lane < warp ? of_warp[lane] : 0) +
                       __popc(visitors & ((1u << lane) - 1));
    if (row < p.rows) p.record(row, bin, found, count + before);
    count += __syncthreads_count(found != 0);  // also frees of_warp for the next pass
  }
  if (threadIdx.x == 0) p.counts[bin] = count;
}

// A block for each row. Most rows of a decode buffer have no link, and end at the barrier.
template <typename Params>
__global__ void __launch_bounds__(kMoveThreads) move_kernel(const __grid_constant__ Params p) {
  __shared__ Link links[kMaxTopK];
  const int row = blockIdx.x, thread = threadIdx.x;
  const Link link = thread < p.top_k ? p.link(row, thread) : Link::none();
  if (thread < kMaxTopK) links[thread] = link;
  if (!__syncthreads_or(link.slot >= 0) && !p.writes_unlinked()) return;
  for (int chunk = thread; chunk < p.chunks; chunk += blockDim.x) p.move(row, links, chunk);
}

template <typename Params>
void move_rows(const Params& p, Stream stream) {
  const int threads = min(round_up(p.chunks, kWarpSize), kMoveThreads);
  Launcher(stream).launch(move_kernel<Params>, p.rows, threads, p);
}

}  // namespace

void sort_tokens(const SortTokensParams& p, Stream stream) {
  Launcher(stream).launch(sort_tokens_kernel, p.choices.bins, kSortThreads, p);
}

void pack_tokens(const PackTokensParams& p, Stream stream) { move_rows(p, stream); }
void unpack_tokens(const UnpackTokensParams& p, Stream stream) { move_rows(p, stream); }

void sum_tokens(const SumTokensParams& p, Stream stream) {
  with_type(p.dtype, [&](auto type) { move_rows(SumTokens<decltype(type)>{p}, stream); });
}

}  // namespace moe::cuda
