#include "cpu/gemm.h"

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
      const packed::Cell cell = packed::decode_cell(packed::load_words(unit, quad, step));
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
      for (int row = 0; row < kRows; ++row) part[row] += x[i] * weights[i][first + row];
    for (int row = 0; row < kRows; ++row) sums[first + row] += part[row];
  }
}

}  // namespace

std::vector<PanelSums> Matrices::multiply(int64_t matrix, int panel,
                                          const std::vector<float>& inputs) const {
  const packed::Unit* unit = units + (matrix * panels() + panel) * packed::units_of(k);
  std::vector<PanelSums> sums(inputs.size() / k);
  alignas(64) DecodedUnit weights;
  for (int first = 0; first < k; first += packed::kUnitK) {
    decode(*unit++, weights);
    for (size_t i = 0; i < sums.size(); ++i)
      accumulate(weights, &inputs[i * k + first], std::min(packed::kUnitK, k - first), sums[i]);
  }
  return sums;
}

void for_each_batch(const Groups& groups, int64_t floats_per_row,
                    const std::function<void(const std::vector<Tile>&)>& body) {
  constexpr int64_t kTileRows = 512;  // which hide the decoding, and whose sums stay in cache
  const int64_t batch_rows = std::max<int64_t>(kBatchFloats / floats_per_row, 1);
  const int64_t tile_rows = std::min(kTileRows, batch_rows);
  std::vector<Tile> batch;
  int64_t before = 0, rows = 0;
  for (int group = 0; group < groups.size; before += groups.count(group++)) {
    const Groups::Span span = groups.span(group, before);
    for (int64_t done = 0; done < span.rows; done += tile_rows) {
      const Tile tile{group, span.first + done, std::min(tile_rows, span.rows - done)};
      if (rows + tile.rows > batch_rows) {
        body(batch);
        batch.clear(), rows = 0;
      }
      batch.push_back(tile), rows += tile.rows;
    }
  }
  if (rows > 0) body(batch);
}

}  // namespace moe::cpu
