// Between floats and NVFP4 weights in the checkpoint layout.
#pragma once

#include "formats/scale_search.h"

namespace moe {

struct GlobalScaleParams {
  const void* x;  // [matrices, size]
  DType dtype;
  int64_t matrices, size;
  float given;    // if positive, the result, whatever x holds
  float* scales;  // [matrices]
};

// Serves both directions.
struct QuantizeParams {
  void* x;  // [matrices, rows, k]
  DType dtype;
  BlockCodes* codes;  // [matrices, rows, k / 16]
  uint8_t* scales;    // the same
  GlobalScale global;
  int64_t matrices, rows, k;

  MOE_INLINE int64_t blocks() const { return matrices * rows * (k / kBlockSize); }
  MOE_INLINE float global_of(int64_t block) const {
    const int64_t row = block / (k / kBlockSize);
    return global.at(row / rows, row % rows);
  }
};

namespace cpu {
MOE_EXPORT void global_scale(const GlobalScaleParams& p);
MOE_EXPORT void quantize(const QuantizeParams& p);
MOE_EXPORT void quantize_search(const QuantizeParams& p);
MOE_EXPORT void dequantize(const QuantizeParams& p);
}  // namespace cpu

namespace cuda {
MOE_EXPORT size_t global_scale_workspace_bytes(const GlobalScaleParams& p);
MOE_EXPORT void global_scale(const GlobalScaleParams& p, void* workspace, Stream stream);
MOE_EXPORT void quantize(const QuantizeParams& p, Stream stream);
MOE_EXPORT void quantize_search(const QuantizeParams& p, Stream stream);
MOE_EXPORT void dequantize(const QuantizeParams& p, Stream stream);
}  // namespace cuda

}  // namespace moe
