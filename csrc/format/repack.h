// Between the checkpoint layout and the packed one, a cell at a time.
#pragma once

#include "format/packed.h"

namespace moe {

// A stack of matrices in both layouts. With two parts (gate and up), their rows alternate.
struct RepackParams {
  BlockCodes* codes[2];  // [matrices, rows, k / 16] each
  uint8_t* scales[2];    // the same
  packed::Unit* units;   // [matrices, panels, units]
  int64_t matrices;
  int parts, rows, k;

  MOE_INLINE int panels() const { return packed::panels_of(parts * rows); }
  MOE_INLINE int64_t cells() const {
    return matrices * panels() * packed::units_of(k) * packed::kQuads * packed::kSteps;
  }
};

// Names a block scale as 2 * its index in its part + the part.
using ScaleId = unsigned long long;
constexpr ScaleId kNoScale = ~ScaleId{0};

class CellAddress {
 public:
  MOE_INLINE CellAddress(const RepackParams& p, int64_t cell)
      : step(cell % packed::kSteps),
        quad(cell / packed::kSteps % packed::kQuads),
        unit(cell / (packed::kSteps * packed::kQuads)) {
    const int64_t panel = unit / packed::units_of(p.k);
    matrix_ = panel / p.panels();
    first_row_ = panel % p.panels() * packed::kPanelRows + 4 * quad;
    column_ = unit % packed::units_of(p.k) * packed::kSteps + step;
  }

  // Calls body(row of the cell, part, index of the block in that part), except for padding.
  template <typename Body>
  MOE_INLINE void for_each_block(const RepackParams& p, Body body) const {
    const int columns = p.k / kBlockSize;
    for (int i = 0; i < 4; ++i) {
      const int row = (first_row_ + i) / p.parts;
      if (row < p.rows && column_ < columns)
        body(i, i % p.parts, (matrix_ * p.rows + row) * columns + column_);
    }
  }

  const int step, quad;
  const int64_t unit;

 private:
  int64_t matrix_;
  int first_row_, column_;
};

// Returns the cell's first invalid scale, or kNoScale.
MOE_INLINE ScaleId pack_cell(const RepackParams& p, int64_t index) {
  const CellAddress at(p, index);
  packed::Cell cell{};
  ScaleId invalid = kNoScale;
  at.for_each_block(p, [&](int row, int part, int64_t block) {
    cell.codes[row] = p.codes[part][block];
    cell.scales[row] = p.scales[part][block];
    if (!packed::is_valid_scale(cell.scales[row]))
      invalid = lesser<ScaleId>(invalid, 2 * block + part);
  });
  packed::store_cell(p.units[at.unit], at.quad, at.step, cell);
  return invalid;
}

// Skips a part whose pointers are null.
MOE_INLINE void unpack_cell(const RepackParams& p, int64_t index) {
  const CellAddress at(p, index);
  const packed::Cell cell = packed::load_cell(p.units[at.unit], at.quad, at.step);
  at.for_each_block(p, [&](int row, int part, int64_t block) {
    if (!p.codes[part]) return;
    p.codes[part][block] = cell.codes[row];
    p.scales[part][block] = cell.scales[row];
  });
}

}  // namespace moe
