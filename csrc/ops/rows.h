// Between rows of activations and NVFP4, a block at a time. Only the groups' rows are touched.
#pragma once

#include "formats/nvfp4.h"
#include "formats/swizzle.h"
#include "ops/activation.h"
#include "ops/groups.h"

namespace moe {

struct RowsParams {
  void* x;  // [matrices, layout.rows, k]
  DType dtype;
  BlockCodes* codes;  // [matrices, layout.rows, layout.columns]
  uint8_t* scales;
  ScaleLayout layout;
  GlobalScale global;
  Groups groups;  // masked, a matrix each, or dense, across all the matrices

  struct Address {
    int64_t block, row;  // counted across the matrices
    int column;
    int64_t matrix, row_in_matrix;
  };

  MOE_INLINE int64_t blocks(int group) const { return groups.count(group) * layout.columns; }

  MOE_INLINE Address locate(int group, int64_t index) const {
    const int64_t block = group * groups.capacity * layout.columns + index;
    const int64_t row = block / layout.columns;
    return {block, row, static_cast<int>(block % layout.columns), row / layout.rows,
            row % layout.rows};
  }
};

struct QuantizeRowsParams : RowsParams {
  bool silu_and_mul;  // a row of x is [gate, up], so 2k long
  bool inverted;      // `global` holds the reciprocals of the global scales

  template <typename T>
  MOE_INLINE void convert(int group, int64_t index) const {
    const Address at = locate(group, index);
    const Block<T>* from = static_cast<const Block<T>*>(x) + at.block;
    if (silu_and_mul) from += at.row * layout.columns;
    Block<T> block = *from;
    if (silu_and_mul) {
      const Block<T> up = from[layout.columns];
      for (int i = 0; i < kBlockSize; ++i)
        block.values[i] = from_float<T>(silu(to_float(block.values[i])) * to_float(up.values[i]));
    }

    const float given = global.at(at.matrix, at.row_in_matrix);
    const BlockRounding rounding(largest_in_block(block.values), inverted ? given : 1 / given);
    BlockCodes all = 0;
    for (int i = 0; i < kBlockSize; ++i)
      all |= BlockCodes{rounding.code(to_float(block.values[i]))} << 4 * i;
    codes[at.block] = all;
    scales[layout.at(at.matrix, at.row_in_matrix, at.column)] = rounding.scale();
    if (at.column == layout.columns - 1)
      for (int column = layout.columns; column < layout.padded_columns(); ++column)
        scales[layout.at(at.matrix, at.row_in_matrix, column)] = 0;
  }
};

// Gives code times block scale, which is exact, and leaves the global scale to the GEMM.
struct DequantizeRowsParams : RowsParams {
  float* row_scales;  // [matrices, layout.rows]: gets `global`, row by row. Null if there is none

  template <typename T>
  MOE_INLINE void convert(int group, int64_t index) const {
    const Address at = locate(group, index);
    Block<T> block;
    dequantize_block(codes[at.block], scales[layout.at(at.matrix, at.row_in_matrix, at.column)], 1,
                     block.values);
    static_cast<Block<T>*>(x)[at.block] = block;
    if (row_scales && at.column == 0) row_scales[at.row] = global.at(at.matrix, at.row_in_matrix);
  }
};

namespace cpu {
MOE_EXPORT void quantize_rows(const QuantizeRowsParams& p);
MOE_EXPORT void dequantize_rows(const DequantizeRowsParams& p);
MOE_EXPORT void swizzle(const SwizzleParams& p);
}  // namespace cpu

namespace cuda {
MOE_EXPORT void quantize_rows(const QuantizeRowsParams& p, Stream stream);
MOE_EXPORT void dequantize_rows(const DequantizeRowsParams& p, Stream stream);
MOE_EXPORT void swizzle(const SwizzleParams& p, Stream stream);
}  // namespace cuda

}  // namespace moe
