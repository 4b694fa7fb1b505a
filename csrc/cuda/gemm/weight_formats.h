// The weight formats of the main loop. Their sizes are plain C++, so that the heuristics can be
// tested without nvcc. The classes that they declare are in weights_*.cuh.
//
//   Tile         one k-tile of one n-tile, in shared memory
//   Descriptors  what the host prepares for the loader of one GEMM
//   Loader       global memory to a Tile, by TMA or by cp.async
//   Reader       a Tile to MMA fragments, in two steps so that a main loop can pipeline them:
//                read() takes a k32 slice as it is stored, and convert() dequantizes it
//   RowScales    what the epilogue multiplies a thread's four rows by
#pragma once

#include "formats/packed.h"

namespace moe::cuda {

// The A operands of a k32 slice. A Pair is two neighbours along k.
template <typename Pair>
struct Fragments {
  Pair of[2][2][4];  // [k16 step][m64 half]
};

struct Nvfp4Format {
  using Tile = packed::Tile;
  struct Descriptors;
  class Loader;
  template <typename In>
  class Reader;
  class RowScales;
};

// The same weights, packed for W4A8. Its tokens have half the bytes, so its k-tiles and slices are
// twice as long.
struct Fp8Format {
  struct Tile {
    packed::Tile halves[2];
  };
  struct Descriptors;
  class Loader;
  template <typename In>
  class Reader;
  class RowScales;
};

// Row-major weights of the activations' own 16-bit type.
struct Float16Format {
  // Row 4q + 2 * half + i of the n-tile is rows[i][half][q], so that ldmatrix finds the rows of a
  // fragment together. A row's 16-byte chunk c lies at c ^ (q % 8).
  struct alignas(1024) Tile {
    uint8_t rows[2][2][kQuads][128];
  };
  struct Descriptors;
  class Loader;
  template <typename In>
  class Reader;
  class RowScales;
};

// Row-major weights of any other float type. They are widened to float32, and multiplied as tf32.
struct WidenedFormat {
  // 16-bit weights fill the first of these. float32 ones take one for each k32 slice.
  struct Tile {
    Float16Format::Tile parts[2];
  };
  struct Descriptors;
  class Loader;
  template <typename In>
  class Reader;
  using RowScales = Float16Format::RowScales;
};

}  // namespace moe::cuda
