// Where block scales lie: row by row, or in the 128x4 swizzle that Blackwell's GEMMs read.
//
// A swizzled matrix is padded with zeros to tiles of 128 rows by 4 columns. Tiles go row by row,
// and each is [row % 32][row / 32][column].
#pragma once

#include "common/numbers.h"

namespace moe {

struct ScaleLayout {
  static constexpr int kTileRows = 128, kTileColumns = 4;

  int64_t rows;  // of one matrix
  int columns;
  bool swizzled;

  MOE_INLINE int64_t padded_rows() const { return swizzled ? round_up(rows, kTileRows) : rows; }
  MOE_INLINE int padded_columns() const {
    return swizzled ? round_up(columns, kTileColumns) : columns;
  }

  MOE_INLINE int64_t at(int64_t matrix, int64_t row, int column) const {
    if (!swizzled) return (matrix * rows + row) * columns + column;
    const int inner = row & (kTileRows - 1);
    return (matrix * padded_rows() + row - inner) * padded_columns() +
           column / kTileColumns * kTileRows * kTileColumns +
           (inner % 32 * 4 + inner / 32) * kTileColumns + column % kTileColumns;
  }
};

// Serves both directions.
struct SwizzleParams {
  const uint8_t* from;
  uint8_t* to;
  int64_t matrices;
  ScaleLayout source, target;

  MOE_INLINE int64_t size() const {
    return matrices * target.padded_rows() * target.padded_columns();
  }

  // Writes one of the target's size() bytes.
  MOE_INLINE void move(int64_t index) const {
    const int64_t line = index / target.padded_columns();
    const int64_t matrix = line / target.padded_rows(), row = line % target.padded_rows();
    const int column = index % target.padded_columns();
    const bool is_padding = row >= target.rows || column >= target.columns;
    to[target.at(matrix, row, column)] = is_padding ? 0 : from[source.at(matrix, row, column)];
  }
};

}  // namespace moe
