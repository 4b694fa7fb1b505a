#include "ops/gemm.h"
#include "cpu/floats.h"
#include "cpu/matmul.h"
#include "cpu/parallel.h"

namespace moe::cpu {
namespace {

void project(const GemmParams& p, const Matmul& multiply, const Tile& tile,
             const std::vector<float>& x, int n_tile) {
  const int first = n_tile * kTileN, columns = rows_in(p.weights, n_tile);
  int64_t row = tile.first;
  for (TileSums& sums : multiply(tile.group, n_tile, x)) {
    const float x_scale = p.x_scale ? p.x_scale[row] : 1;
    for (int j = 0; j < columns; ++j)
      sums[j] = sums[j] * x_scale + p.bias_at(tile.group, first + j);
    narrow(sums.data(), columns, p.out, p.dtype, row++ * p.weights.n + first);
  }
}

}  // namespace

void gemm(const GemmParams& p) {
  const int n_tiles = p.weights.n_tiles();
  const Matmul multiply(p.weights);
  int64_t end = 0;
  for_each_batch(p.groups, p.weights.k, [&](const std::vector<Tile>& tiles) {
    std::vector<std::vector<float>> x;
    for (const Tile& tile : tiles)
      x.push_back(inputs_for(p.weights, p.x, p.dtype, tile.first, tile.rows));
    parallel_for(tiles.size() * n_tiles, 1, [&](int64_t task, int64_t) {
      project(p, multiply, tiles[task / n_tiles], x[task / n_tiles], task % n_tiles);
    });
    end = tiles.back().first + tiles.back().rows;
  });
  if (p.groups.layout != Groups::kContiguous) return;
  const std::vector<float> zeros(p.weights.n);
  for (int64_t row = end; row < p.groups.capacity; ++row)
    narrow(zeros.data(), p.weights.n, p.out, p.dtype, row * p.weights.n);
}

}  // namespace moe::cpu
