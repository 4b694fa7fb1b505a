// The small kernels around a W4A4 GEMM. A thread converts a block; ops/rows.h has the work.
#include "cuda/runtime/launcher.cuh"
#include "ops/rows.h"

namespace moe::cuda {
namespace {

constexpr int kThreads = 256;

// blockIdx.y is the group.
template <typename T, typename Params>
__global__ void __launch_bounds__(kThreads) rows_kernel(const __grid_constant__ Params p) {
  grid_stride(p.blocks(blockIdx.y), [&](int64_t i) { p.template convert<T>(blockIdx.y, i); });
}

__global__ void swizzle_kernel(const __grid_constant__ SwizzleParams p) {
  grid_stride(p.size(), [&](int64_t i) { p.move(i); });
}

// The grid stops growing with the capacity at about one wave, or the blocks that find no rows would
// cost more than the others.
template <typename Params>
void convert_rows(const Params& p, Stream stream) {
  constexpr int kResident = 8, kLeastPerGroup = 4;
  const Launcher on(stream);
  const int wave = max(kResident * on.gpu().multiprocessors / p.groups.size, kLeastPerGroup);
  const dim3 grid(min(on.blocks_for(p.groups.capacity * p.layout.columns, kThreads), wave),
                  p.groups.size);
  with_type(p.dtype,
            [&](auto type) { on.launch(rows_kernel<decltype(type), Params>, grid, kThreads, p); });
}

}  // namespace

void quantize_rows(const QuantizeRowsParams& p, Stream stream) { convert_rows(p, stream); }
void dequantize_rows(const DequantizeRowsParams& p, Stream stream) { convert_rows(p, stream); }

void swizzle(const SwizzleParams& p, Stream stream) {
  const Launcher on(stream);
  on.launch(swizzle_kernel, on.blocks_for(p.size(), kThreads), kThreads, p);
}

}  // namespace moe::cuda
