#include "cpu/floats.h"

#include <numeric>

#include "cpu/parallel.h"
#include "formats/nvfp4.h"

namespace moe::cpu {

MOE_VECTORIZED float dot(const float* a, const float* b, int count) {
  float lanes[kBlockSize] = {};
  for (int i = 0; i < count; i += kBlockSize)
    for (int j = 0; j < kBlockSize; ++j) lanes[j] += a[i + j] * b[i + j];
  return std::accumulate(lanes, lanes + kBlockSize, 0.f);
}

}  // namespace moe::cpu
