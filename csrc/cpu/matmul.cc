#include "cpu/matmul.h"

#include "cpu/floats.h"
#include "cpu/fp8.h"
#include "cpu/parallel.h"

namespace moe::cpu {
namespace {

std::vector<TileSums> multiply_nvfp4(TileKernel kernel, const Weights& w, int64_t matrix,
                                     int n_tile, const std::vector<float>& inputs) {
  const packed::Tile* tiles = w.tiles + (matrix * w.n_tiles() + n_tile) * w.k_tiles();
  const int64_t rows = inputs.size() / w.k;
  std::vector<TileSums> sums(rows);
  kernel({tiles, inputs.data(), rows, w.k, w.w4a8, sums.data()});
  TileSums scales{};
  for (int row = 0; row < rows_in(w, n_tile); ++row)
    scales[row] = w.scales[row % 2].at(matrix, (n_tile * kTileN + row) >> w.gated);
  for (TileSums& of_input : sums) {
    const TileSums halves = of_input;
    for (int i = 0; i < kTileN / 2; ++i) {
      of_input[2 * i] = halves[i] * scales[2 * i];
      of_input[2 * i + 1] = halves[kTileN / 2 + i] * scales[2 * i + 1];
    }
  }
  return sums;
}

std::vector<TileSums> multiply_floats(const Weights& w, int64_t matrix, int n_tile,
                                      const std::vector<float>& inputs) {
  constexpr int kRows = 16;  // that are widened together, and stay in the cache. They divide n
  std::vector<TileSums> sums(inputs.size() / w.k);
  for (int first = 0; first < rows_in(w, n_tile); first += kRows) {
    std::vector<float> rows[kRows];
    for (int j = 0; j < kRows; ++j) {
      const int64_t row = matrix * w.n + ((n_tile * kTileN + first + j) >> w.gated);
      rows[j] = widen(w.values[j % 2], w.dtype, row * w.k, w.k);
    }
    for (size_t i = 0; i < sums.size(); ++i)
      for (int j = 0; j < kRows; ++j)
        sums[i][first + j] = dot(&inputs[i * w.k], rows[j].data(), w.k);
  }
  return sums;
}

}  // namespace

std::vector<float> inputs_for(const Weights& weights, const void* x, DType dtype, int64_t first_row,
                              int64_t rows) {
  std::vector<float> inputs = widen(x, dtype, first_row * weights.k, rows * weights.k);
  if (weights.w4a8) round_tokens_to_fp8(inputs, weights.k);
  return inputs;
}

std::vector<TileSums> Matmul::operator()(int64_t matrix, int n_tile,
                                         const std::vector<float>& inputs) const {
  return kernel_ ? multiply_nvfp4(kernel_, weights_, matrix, n_tile, inputs)
                 : multiply_floats(weights_, matrix, n_tile, inputs);
}

void for_each_batch(const Groups& groups, int64_t floats_per_row,
                    const std::function<void(const std::vector<Tile>&)>& body) {
  constexpr int64_t kTileRows = 512;  // which hide the dequantization, and whose sums stay in cache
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
