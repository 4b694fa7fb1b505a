// The CPU's one GEMM, on float32 rows.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "cpu/simd/isa.h"
#include "formats/weights.h"
#include "ops/groups.h"

namespace moe::cpu {

constexpr int64_t kBatchFloats = 64
                                 << 20;  // of temporaries, for the rows that are worked on together

inline int rows_in(const Weights& weights, int n_tile) {
  return std::min(kTileN, weights.rows() - n_tile * kTileN);
}

// Some rows of `x`, as the first GEMM with these weights takes them.
std::vector<float> inputs_for(const Weights& weights, const void* x, DType dtype, int64_t first_row,
                              int64_t rows);

// Weights, and their kernel. Choosing that reads the environment, so tasks share one of these.
class Matmul {
 public:
  explicit Matmul(const Weights& weights)
      : weights_(weights), kernel_(weights.format == Weights::kNvfp4 ? choose_kernel() : nullptr) {}

  // One n-tile of one matrix times each row of `inputs`. NVFP4's global scales are applied.
  std::vector<TileSums> operator()(int64_t matrix, int n_tile,
                                   const std::vector<float>& inputs) const;

 private:
  const Weights& weights_;
  TileKernel kernel_;
};

// Neighbouring rows of one group.
struct Tile {
  int group;
  int64_t first, rows;
};

// Cuts the groups into tiles, and hands them over in order, in batches whose rows fit kBatchFloats.
void for_each_batch(const Groups& groups, int64_t floats_per_row,
                    const std::function<void(const std::vector<Tile>&)>& body);

}  // namespace moe::cpu
