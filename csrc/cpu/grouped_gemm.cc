#include "cpu/api.h"
#include "cpu/floats.h"
#include "cpu/gemm.h"
#include "cpu/parallel.h"

namespace moe::cpu {
namespace {

void project(const GroupedGemmParams& p, const Tile& tile, const std::vector<float>& x, int panel) {
  const Matrices weight{p.weight, p.n, p.k};
  const int first = panel * packed::kPanelRows, columns = weight.rows_in(panel);
  int64_t row = tile.first;
  for (PanelSums& sums : weight.multiply(tile.group, panel, x)) {
    const float x_scale = p.x_scale ? p.x_scale[row] : 1;
    for (int j = 0; j < columns; ++j)
      sums[j] =
          sums[j] * p.scale.at(tile.group, first + j) * x_scale + p.bias_at(tile.group, first + j);
    narrow(sums.data(), columns, p.out, p.dtype, row++ * p.n + first);
  }
}

}  // namespace

void grouped_gemm(const GroupedGemmParams& p) {
  const int panels = packed::panels_of(p.n);
  int64_t end = 0;
  for_each_batch(p.groups, p.k, [&](const std::vector<Tile>& tiles) {
    std::vector<std::vector<float>> x;
    for (const Tile& tile : tiles)
      x.push_back(widen(p.x, p.dtype, tile.first * p.k, tile.rows * p.k));
    parallel_for(tiles.size() * panels, 1, [&](int64_t task, int64_t) {
      project(p, tiles[task / panels], x[task / panels], task % panels);
    });
    end = tiles.back().first + tiles.back().rows;
  });
  if (p.groups.layout != Groups::kContiguous) return;
  const std::vector<float> zeros(p.n);
  for (int64_t row = end; row < p.groups.capacity; ++row)
    narrow(zeros.data(), p.n, p.out, p.dtype, row * p.n);
}

}  // namespace moe::cpu
