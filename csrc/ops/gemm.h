// The dense, the contiguous and the masked GEMM.
#pragma once

#include "common/limits.h"
#include "formats/weights.h"
#include "ops/groups.h"

namespace moe {

// out[row] = (x[row] . weights[group of the row]) * x_scale[row] + bias, in float32.
//
// Rows past a mask are neither used nor written. Those left over by contiguous groups become zeros.
struct GemmParams {
  const void* x;  // [groups.total_rows(), k]
  void* out;      // [groups.total_rows(), n]
  DType dtype;
  Groups groups;
  Weights weights;   // a matrix for each group
  const void* bias;  // [groups.size, n], or null
  DType bias_dtype;
  // [groups.total_rows()], or null: the global scale of an x that came as NVFP4, row by row. Like
  // x, the previous kernel may have written it.
  const float* x_scale;
  bool batch_invariant;  // a row's bits depend on that row alone

  MOE_INLINE float bias_at(int64_t group, int column) const {
    return bias ? load_float(bias, bias_dtype, group * weights.n + column) : 0;
  }
};

namespace cpu {
MOE_EXPORT void gemm(const GemmParams& p);
}  // namespace cpu

namespace cuda {
MOE_EXPORT size_t gemm_workspace_bytes(const GemmParams& p);
MOE_EXPORT void gemm(const GemmParams& p, void* workspace, Stream stream);
}  // namespace cuda

}  // namespace moe
