// A stack of weight matrices, in any format, as the operators take it.
#pragma once

#include "formats/packed.h"

namespace moe {

struct Weights {
  enum Format {
    kNvfp4,  // packed.h
    kFloat,  // row-major, as a checkpoint has it
  };

  Format format;
  int n, k;    // of one matrix: outputs and inputs
  bool gated;  // there are two matrices, gate and up, whose rows alternate

  // kNvfp4
  const packed::Tile* tiles;  // [matrices, n_tiles(), k_tiles()]
  GlobalScale scales[2];      // of the even and the odd rows

  // kFloat
  const void* values[2];  // [matrices, n, k] each: of the even and the odd rows
  DType dtype;

  // kNvfp4. The tiles are packed_fp8.h's. Code times block scale is rounded to E4M3's four
  // significant bits, though not to its range, and the rows that it meets as fp8.h says.
  bool w4a8;

  MOE_INLINE int rows() const { return n << gated; }
  MOE_INLINE int n_tiles() const { return n_tiles_of(rows()); }
  MOE_INLINE int k_tiles() const { return k_tiles_of(k); }

  // `gate_scale` and `gate` are empty for a matrix that has no gate.
  static Weights nvfp4(const packed::Tile* tiles, int n, int k, GlobalScale scale,
                       GlobalScale gate_scale = {}) {
    const bool gated = gate_scale.values;
    return {kNvfp4, n, k, gated, tiles, {gated ? gate_scale : scale, scale}, {}, {}, false};
  }
  static Weights floats(const void* values, DType dtype, int n, int k, const void* gate = nullptr) {
    const bool gated = gate != nullptr;
    return {kFloat, n, k, gated, nullptr, {}, {gated ? gate : values, values}, dtype, false};
  }
};

}  // namespace moe
