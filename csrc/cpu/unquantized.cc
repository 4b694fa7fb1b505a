#include "cpu/api.h"
#include "cpu/floats.h"
#include "cpu/parallel.h"

namespace moe::cpu {
namespace {

constexpr int kTileSums = 32;  // whose weights are widened once, and stay in the cache

template <typename X, typename W>
void multiply(const FloatGemmParams& p, int expert, const std::vector<int>& rows, int first) {
  const int count = std::min(kTileSums, p.sums() - first);
  std::vector<std::vector<float>> weights;
  for (int i = 0; i < count; ++i)
    weights.push_back(widen(p.weights<W>(expert, first + i), p.weight_dtype, 0, p.k));
  for (const int row : rows) {
    const std::vector<float> x = widen(p.input<X>(row), p.dtype, 0, p.k);
    float sums[kTileSums];
    for (int i = 0; i < count; ++i) sums[i] = dot(x.data(), weights[i].data(), p.k);
    for (int i = 0; i < count; i += p.parts())
      p.finish<X>(row, expert, (first + i) / p.parts(), sums[i], sums[i + p.parts() - 1]);
  }
}

}  // namespace

void float_gemm(const FloatGemmParams& p) {
  std::vector<std::vector<int>> rows(p.routes.experts());
  for (int row = 0; row < p.rows; ++row)
    if (const int expert = p.expert_of(row); expert >= 0) rows[expert].push_back(row);
  const int tiles = ceil_div(p.sums(), kTileSums);
  parallel_for(rows.size() * tiles, 1, [&](int64_t task, int64_t) {
    const int expert = task / tiles;
    if (rows[expert].empty()) return;
    with_type(p.dtype, [&](auto x) {
      with_type(p.weight_dtype, [&](auto w) {
        multiply<decltype(x), decltype(w)>(p, expert, rows[expert], task % tiles * kTileSums);
      });
    });
  });
}

void float_moe(const FloatMoeParams& p) {
  float_gemm(p.up_gemm());
  float_gemm(p.down_gemm());
  if (!p.is_dense()) sum_routes(p.sum());
}

}  // namespace moe::cpu
