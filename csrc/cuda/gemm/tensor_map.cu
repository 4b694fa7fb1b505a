#include <cuda.h>

#include <stdexcept>
#include <string>

#include "cuda/gemm/tensor_map.h"
#include "cuda/launch.cuh"

namespace moe::cuda::gemm {
namespace {

// Through the runtime, so that the library loads where there is no driver.
auto find_encoder() {
  void* function;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000,
                                         cudaEnableDefault, nullptr));
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

TensorMap map_rows(const void* data, int64_t rows, int k) {
  static const auto encode = find_encoder();
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(k), static_cast<cuuint64_t>(rows)};
  const cuuint64_t pitch = k * sizeof(uint16_t);
  const cuuint32_t box[] = {packed::kUnitK, kBoxTokens}, steps[] = {1, 1};
  CUtensorMap map;
  const CUresult result =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 2, const_cast<void*>(data), sizes, &pitch, box,
             steps, CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS)
    throw std::runtime_error("CUDA: cuTensorMapEncodeTiled gave error " + std::to_string(result));
  return bit_cast<TensorMap>(map);
}

}  // namespace moe::cuda::gemm
