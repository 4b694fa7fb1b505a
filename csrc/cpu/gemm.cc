#include "cpu/gemm.h"

#include <algorithm>

#include "cpu/parallel.h"

namespace moe::cpu {
namespace {

// Rows run fastest, so that a product is a sum of whole vectors.
using DecodedUnit = float[packed::kUnitK][packed::kPanelRows];

MOE_VECTORIZED void decode(const packed::Unit& unit, DecodedUnit& weights) {
  float values[16];
  for (int code = 0; code < 16; ++code) values[code] = e2m1::decode(code);
  for (int step = 0; step < packed::kSteps; ++step) {
    for (int quad = 0; quad < packed::kQuads; ++quad) {
      const packed::Cell cell = packed::load_cell(unit, quad, step);
      for (int row = 0; row < 4; ++row) {
        const float scale = packed::scale_of(unit.scales[quad][step], row);
        for (int i = 0; i < kBlockSize; ++i)
          weights[step * kBlockSize + i][4 * quad + row] =
              values[cell.codes[row] >> 4 * i & 15] * scale;
      }
    }
  }
}

MOE_VECTORIZED void accumulate(const DecodedUnit& weights, const float* x, int k, PanelSums& sums) {
  constexpr int kRows = 64;  // whose sums fit the vector registers
  for (int first = 0; first < packed::kPanelRows; first += kRows) {
    float part[kRows] = {};
    for (int i = 0; i < k; ++i)
#pragma GCC unroll 64
      for (int row = 0; row < kRows; ++row) part[row] += x[i] * weights[i][first + row];
    for (int row = 0; row < kRows; ++row) sums[first + row] += part[row];
  }
}

}  // namespace

std::vector<PanelSums> multiply_panel(const packed::Unit* panel, int k,
                                      const std::vector<const float*>& inputs) {
  std::vector<PanelSums> sums(inputs.size());
  alignas(64) DecodedUnit weights;
  for (int first = 0; first < k; first += packed::kUnitK) {
    decode(panel[first / packed::kUnitK], weights);
    for (size_t i = 0; i < inputs.size(); ++i)
      accumulate(weights, inputs[i] + first, std::min(packed::kUnitK, k - first), sums[i]);
  }
  return sums;
}

}  // namespace moe::cpu
