#include <cuda.h>

#include <stdexcept>
#include <string>

#include "cuda/runtime/launcher.cuh"
#include "cuda/runtime/tensor_map.h"

namespace moe::cuda {
namespace {

// Through the runtime, so that the library loads where there is no driver.
auto find_encoder() {
  void* function;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault, nullptr));
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

// The driver wants a current context, and a new thread has none until the runtime needs one.
bool bind_context() {
  int device;
  check(cudaGetDevice(&device));
  check(cudaSetDevice(device));
  return true;
}

}  // namespace

TensorMap make_tensor_map(const void* data, std::initializer_list<TensorAxis> axes) {
  constexpr int kMaxRank = 5;
  static const auto encode = find_encoder();
  [[maybe_unused]] thread_local const bool bound = bind_context();
  cuuint64_t sizes[kMaxRank], strides[kMaxRank];
  cuuint32_t box[kMaxRank], steps[kMaxRank], rank = 0;
  for (const TensorAxis& axis : axes)
    sizes[rank] = axis.size, strides[rank] = axis.stride_bytes, box[rank] = axis.box,
    steps[rank++] = 1;
  CUtensorMap map;
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, const_cast<void*>(data), sizes,
             strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS)
    throw std::runtime_error("CUDA: cuTensorMapEncodeTiled gave error " + std::to_string(result));
  return bit_cast<TensorMap>(map);
}

}  // namespace moe::cuda
