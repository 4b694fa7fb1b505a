// The CPU's one GEMM, on float32 rows.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <vector>

#include "format/groups.h"
#include "format/packed.h"

namespace moe::cpu {

constexpr int64_t kBatchFloats = 64 << 20;  // of scratch, for the rows that are worked on together

using PanelSums = std::array<float, packed::kPanelRows>;

// A stack of packed matrices, each n by k.
struct Matrices {
  const packed::Unit* units;
  int n, k;

  int panels() const { return packed::panels_of(n); }
  int rows_in(int panel) const {
    return std::min(packed::kPanelRows, n - panel * packed::kPanelRows);
  }

  // One panel times each row of `inputs`. The global scale is left to the caller.
  std::vector<PanelSums> multiply(int64_t matrix, int panel,
                                  const std::vector<float>& inputs) const;
};

// Neighbouring rows of one group.
struct Tile {
  int group;
  int64_t first, rows;
};

// Cuts the groups into tiles, and hands them over in order, in batches whose rows fit the scratch.
void for_each_batch(const Groups& groups, int64_t floats_per_row,
                    const std::function<void(const std::vector<Tile>&)>& body);

}  // namespace moe::cpu
