// Checking and describing the operands that several operators take.
#pragma once

#include "binding/call.h"
#include "ops/gemm.h"
#include "ops/pack.h"
#include "ops/rows.h"

namespace moe::binding {

// The shape of packed matrices of `rows` by `k`, in bytes.
inline Shape packed_shape(const Shape& matrices, int rows, int k) {
  return ending_in(matrices, 0, {n_tiles_of(rows), k_tiles_of(k), sizeof(packed::Tile)});
}

inline void require_layout(int64_t layout) {
  require(layout == packed::kVersion, "the weights were packed in layout ", layout,
          ", but this release reads layout ", packed::kVersion, ": pack or export them again");
}

inline packed::Tile* tiles_of(Call& call, const Tensor& tiles, const std::string& name,
                              const Shape& matrices, int rows, int k) {
  require_dtype(tiles, name, {DataType::UINT8});
  require_shape(tiles, name, packed_shape(matrices, rows, k));
  return call.input<packed::Tile>(tiles, name);
}

// Null if there is no tensor.
inline const float* floats_of(Call& call, const OptionalTensor& tensor, const char* name,
                              const Shape& shape) {
  if (!tensor) return nullptr;
  require_dtype(*tensor, name, {DataType::FLOAT32});
  require_shape(*tensor, name, shape);
  return call.input<float>(*tensor, name);
}

inline Groups dense_group(int64_t rows) { return {Groups::kDense, nullptr, false, 1, rows}; }

inline Groups groups_of(Call& call, Groups::Layout layout, const Tensor& counts, int64_t size,
                        int64_t capacity) {
  const std::string name = layout == Groups::kMasked ? "masked_m" : "group_sizes";
  require(size > 0 && size <= kMaxExperts, "there must be 1 to ", kMaxExperts,
          " groups (the limit), but there are ", size);
  require_dtype(counts, name, {DataType::INT32, DataType::INT64});
  if (counts.shape() != Shape{size, 1}) require_shape(counts, name, {size});
  return {layout, call.input(counts, name), counts.dtype() == DataType::INT64,
          static_cast<int>(size), capacity};
}

inline void require_rows(const Groups& groups) {
  require(groups.total_rows() <= kMaxRows, "x has ", groups.total_rows(),
          " rows, past the limit of ", kMaxRows);
}

// Runs the packing. `names` are those of the parts, and `blocks` is the shape [..., N, K / 16].
void pack_or_refuse(Call& call, const RepackParams& p, const std::vector<std::string>& names,
                    const Shape& blocks);

// Runs the GEMM on rows that are in NVFP4. Of `x`, only the codes, the scales, their layout and the
// global scale, if there is one, need be set; of `p`, all but the rows.
void dequantize_and_multiply(Call& call, DequantizeRowsParams x, GemmParams p);

}  // namespace moe::binding
