// Between the checkpoint layout and the packed one, a cell at a time.
#pragma once

#include "formats/packed_fp8.h"
#include "formats/swizzle.h"

namespace moe {

// A stack of matrices in both layouts. With two parts (gate and up), their rows alternate.
struct RepackParams {
  BlockCodes* codes[2];  // [matrices, rows, k / 16] each
  uint8_t* scales[2];    // the same, unless swizzled
  packed::Tile* tiles;   // [matrices, n-tiles, k-tiles]
  int64_t matrices;
  int parts, rows, k;
  bool swizzled;
  bool w4a8;  // the tiles are packed_fp8.h's. Such a pack cannot be refreshed

  MOE_INLINE int n_tiles() const { return n_tiles_of(parts * rows); }
  MOE_INLINE int steps() const { return k_tiles_of(k) * kSteps; }  // of an n-tile
  MOE_INLINE int64_t all_tiles() const { return matrices * n_tiles() * k_tiles_of(k); }
  MOE_INLINE int64_t cells() const { return matrices * n_tiles() * kQuads * steps(); }
};

// Names a block scale as 2 * the index of its codes in their part + the part.
using ScaleId = unsigned long long;
constexpr ScaleId kNoScale = ~ScaleId{0};

// One n-tile in both layouts. A cell is addressed by its quad, and its k16 step along all of k.
class NTile {
 public:
  MOE_INLINE NTile(const RepackParams& p, int64_t index)
      : p_(p),
        tiles_(p.tiles + index * k_tiles_of(p.k)),
        matrix_(index / p.n_tiles()),
        first_row_(index % p.n_tiles() * kTileN) {}

  MOE_INLINE int64_t matrix() const { return matrix_; }

  // Returns the cell's first invalid scale, or kNoScale.
  MOE_INLINE ScaleId pack(int quad, int step) const {
    ScaleId invalid = kNoScale;
    store(quad, step, encode(quad, step, invalid));
    return invalid;
  }

  // Skips a part whose pointers are null.
  MOE_INLINE void unpack(int quad, int step) const {
    const packed::CellWords words = packed_words(quad, step);
    const packed::Cell cell = p_.w4a8 ? packed_fp8::decode_cell(words) : packed::decode_cell(words);
    for_each_block(quad, step, [&](int row, int part, int64_t codes, int64_t scale) {
      if (!p_.codes[part]) return;
      p_.codes[part][codes] = cell.codes[row];
      p_.scales[part][scale] = cell.scales[row];
    });
  }

  // As pack, but writes only if the cell differs.
  MOE_INLINE void refresh(int quad, int step) const {
    ScaleId invalid = kNoScale;
    const packed::CellWords words = encode(quad, step, invalid);
    if (!(words == packed_words(quad, step))) store(quad, step, words);
  }

  // A quad's sample is the cell by which a change in its source is noticed. The samples lie on the
  // n-tile's diagonal, so they cross every row, and spread along k.
  MOE_INLINE int sample(int quad) const { return quad * (p_.k / kBlockSize) / kQuads; }

  MOE_INLINE bool is_stale(int quad) const {
    ScaleId invalid = kNoScale;
    return !(encode(quad, sample(quad), invalid) == packed_words(quad, sample(quad)));
  }

 private:
  // Calls body(row of the cell, part, index of its codes, index of its scale), except for padding.
  template <typename Body>
  MOE_INLINE void for_each_block(int quad, int step, Body body) const {
    const ScaleLayout scales{p_.rows, p_.k / kBlockSize, p_.swizzled};
    const int shift = p_.parts - 1, first = (first_row_ + 4 * quad) >> shift;
    // Rows come in sixteens, so a quad has all of its own or none.
    if (first >= p_.rows || step >= scales.columns) return;
    for (int i = 0; i < 4; ++i) {
      const int row = first + (i >> shift);
      body(i, i & shift, (matrix_ * p_.rows + row) * scales.columns + step,
           scales.at(matrix_, row, step));
    }
  }

  MOE_INLINE packed::CellWords encode(int quad, int step, ScaleId& invalid) const {
    packed::Cell cell{};
    for_each_block(quad, step, [&](int row, int part, int64_t codes, int64_t scale) {
      cell.codes[row] = p_.codes[part][codes];
      cell.scales[row] = p_.scales[part][scale];
      if (!packed::is_valid_scale(cell.scales[row]))
        invalid = min<ScaleId>(invalid, 2 * codes + part);
    });
    return p_.w4a8 ? packed_fp8::encode_cell(cell) : packed::encode_cell(cell);
  }

  MOE_INLINE packed::CellWords packed_words(int quad, int step) const {
    const packed::Tile& tile = tiles_[step / kSteps];
    return p_.w4a8 ? packed_fp8::load_words(tile, quad, step % kSteps)
                   : packed::load_words(tile, quad, step % kSteps);
  }

  MOE_INLINE void store(int quad, int step, const packed::CellWords& words) const {
    packed::Tile& tile = tiles_[step / kSteps];
    p_.w4a8 ? packed_fp8::store_words(tile, quad, step % kSteps, words)
            : packed::store_words(tile, quad, step % kSteps, words);
  }

  const RepackParams& p_;
  packed::Tile* tiles_;
  int64_t matrix_;
  int first_row_;
};

}  // namespace moe
