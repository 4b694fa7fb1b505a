#include "cuda/ptx/warp.cuh"
#include "cuda/runtime/launcher.cuh"
#include "ops/quantize.h"

namespace moe::cuda {
namespace {

constexpr int kThreads = 256;

// The largest magnitude is found in two steps, so that no memory needs zeroing: each matrix is cut
// into this many slices, whose maxima one warp then joins.
int slices_of(const GlobalScaleParams& p) {
  if (p.given > 0) return 0;
  return min<int64_t>(ceil_div(p.size, 4 * kThreads * kBlockSize), ceil_div(2048, p.matrices));
}

template <typename T>
__global__ void slice_maxima_kernel(GlobalScaleParams p, uint32_t* maxima) {
  __shared__ uint32_t of_block;
  if (threadIdx.x == 0) of_block = 0;
  __syncthreads();
  const int64_t blocks = p.size / kBlockSize, matrix = blockIdx.x;
  const Block<T>* x = static_cast<const Block<T>*>(p.x) + matrix * blocks;
  uint32_t largest = 0;
  for (int64_t i = blockIdx.y * kThreads + threadIdx.x; i < blocks; i += gridDim.y * kThreads) {
    const Block<T> block = x[i];
    for (const T value : block.values) largest = max(largest, magnitude_bits(to_float(value)));
  }
  largest = __reduce_max_sync(kAllLanes, largest);
  if (lane_id() == 0) atomicMax(&of_block, largest);
  __syncthreads();
  if (threadIdx.x == 0) maxima[matrix * gridDim.y + blockIdx.y] = of_block;
}

__global__ void global_scale_kernel(GlobalScaleParams p, const uint32_t* maxima, int slices) {
  const int64_t matrix = blockIdx.x;
  uint32_t largest = 0;
  for (int i = threadIdx.x; i < slices; i += kWarpSize)
    largest = max(largest, maxima[matrix * slices + i]);
  largest = __reduce_max_sync(kAllLanes, largest);
  if (threadIdx.x == 0)
    p.scales[matrix] = p.given > 0 ? p.given : global_scale_for(bit_cast<float>(largest));
}

template <typename T>
__global__ void quantize_kernel(QuantizeParams p) {
  grid_stride(p.blocks(), [&](int64_t i) {
    const Block<T> block = static_cast<const Block<T>*>(p.x)[i];
    quantize_block(block.values, p.global_of(i), p.codes[i], p.scales[i]);
  });
}

template <typename T>
__global__ void search_kernel(QuantizeParams p) {
  grid_stride(p.blocks(), [&](int64_t i) {
    const Block<T> block = static_cast<const Block<T>*>(p.x)[i];
    search_block(block.values, p.global_of(i), p.codes[i], p.scales[i]);
  });
}

template <typename T>
__global__ void dequantize_kernel(QuantizeParams p) {
  grid_stride(p.blocks(), [&](int64_t i) {
    Block<T> block;
    dequantize_block(p.codes[i], p.scales[i], p.global_of(i), block.values);
    static_cast<Block<T>*>(p.x)[i] = block;
  });
}

}  // namespace

size_t global_scale_workspace_bytes(const GlobalScaleParams& p) {
  return p.matrices * slices_of(p) * sizeof(uint32_t);
}

void global_scale(const GlobalScaleParams& p, void* workspace, Stream stream) {
  const Launcher on(stream);
  const int slices = slices_of(p);
  uint32_t* const maxima = static_cast<uint32_t*>(workspace);
  if (slices > 0)
    with_type(p.dtype, [&](auto type) {
      on.launch(slice_maxima_kernel<decltype(type)>, dim3(p.matrices, slices), kThreads, p, maxima);
    });
  on.launch(global_scale_kernel, p.matrices, kWarpSize, p, maxima, slices);
}

void quantize(const QuantizeParams& p, Stream stream) {
  const Launcher on(stream);
  with_type(p.dtype, [&](auto type) {
    on.launch(quantize_kernel<decltype(type)>, on.blocks_for(p.blocks(), kThreads), kThreads, p);
  });
}

void quantize_search(const QuantizeParams& p, Stream stream) {
  const Launcher on(stream);
  with_type(p.dtype, [&](auto type) {
    on.launch(search_kernel<decltype(type)>, on.blocks_for(p.blocks(), kThreads), kThreads, p);
  });
}

void dequantize(const QuantizeParams& p, Stream stream) {
  const Launcher on(stream);
  with_type(p.dtype, [&](auto type) {
    on.launch(dequantize_kernel<decltype(type)>, on.blocks_for(p.blocks(), kThreads), kThreads, p);
  });
}

}  // namespace moe::cuda
