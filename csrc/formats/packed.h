// The packed weight layout: NVFP4 in the order and bit positions that the tensor cores want.
//
// A matrix is [n-tiles][k-tiles] of `Tile`, zero padded. tiling.h says which thread gets which
// rows.
#pragma once

#include <array>

#include "formats/nvfp4.h"
#include "formats/tiling.h"

namespace moe::packed {

// Exported programs hold packed weights. Raise this with any change to their bytes.
constexpr int kVersion = 1;

struct alignas(16) Tile {
  // [step / 2][thread][step % 2][half]: a 16-byte load feeds four MMAs.
  uint32_t codes[kSteps / 2][kTileN][2][2];
  // The scales of a quad's four rows.
  uint32_t scales[kQuads][kSteps];
};
static_assert(sizeof(Tile) == kTileN * kTileK * 9 / 16, "no larger than the checkpoint");

MOE_INLINE constexpr uint32_t rotate_right(uint32_t x, int bits) {
  return x >> bits | x << (32 - bits);
}
MOE_INLINE constexpr uint32_t rotate_left(uint32_t x, int bits) {
  return rotate_right(x, 32 - bits);
}

// ---- Codes ----
//
// A word holds one thread's A fragment: four pairs of codes. Pair p lies in row g + 8 * (p % 2), at
// k = 2 * (thread % 4) + 8 * (p / 2) and the next. The bits are scattered so that each pair comes
// out in two or three instructions as two bfloat16 numbers, 2^-126 times the codes' values.

constexpr uint32_t kPairBits = 0x81C081C0;

MOE_INLINE constexpr uint32_t pair_of(uint32_t word, int pair) {
  if (pair == 0) return word & kPairBits;
  if (pair < 3) return rotate_right(word, 3 * pair) & kPairBits;
  // The bits left over are 0, 1, 3 and 4. One multiply takes them to 7, 8, 15 and 6.
  return (word & 0x001B001B) * 0x1084 & kPairBits;
}

// The inverse of pair_of: the bits of the word that make `pair` come out as `bits`.
MOE_INLINE constexpr uint32_t word_of(uint32_t bits, int pair) {
  if (pair == 0) return bits;
  if (pair < 3) return rotate_left(bits, 3 * pair);
  return (bits >> 7 & 0x00030003) | (bits >> 12 & 0x00080008) | (bits >> 2 & 0x00100010);
}

// Between a checkpoint's byte of two codes and a pair.
MOE_INLINE constexpr uint32_t widen_codes(uint32_t byte) {
  const uint32_t codes = (byte & 15) | (byte >> 4) << 16;
  return (codes & 0x00080008) << 12 | (codes & 0x00070007) << 6;
}

MOE_INLINE constexpr uint32_t narrow_codes(uint32_t bits) {
  const uint32_t codes = (bits >> 12 & 0x00080008) | (bits >> 6 & 0x00070007);
  return (codes | codes >> 12) & 0xFF;
}

// Between a word and the checkpoint's four bytes that it holds, of which byte p is pair p.
MOE_INLINE constexpr uint32_t scatter(uint32_t bytes) {
  uint32_t word = 0;
  for (int pair = 0; pair < 4; ++pair) word |= word_of(widen_codes(bytes >> 8 * pair & 0xFF), pair);
  return word;
}

MOE_INLINE constexpr uint32_t gather(uint32_t word) {
  uint32_t bytes = 0;
  for (int pair = 0; pair < 4; ++pair) bytes |= narrow_codes(pair_of(word, pair)) << 8 * pair;
  return bytes;
}

// Applies either. They only move bits, so a CPU can look up what becomes of each byte.
template <uint32_t kMove(uint32_t)>
MOE_INLINE uint32_t move_bits(uint32_t x) {
#ifdef __CUDA_ARCH__
  return kMove(x);
#else
  static constexpr auto kTable = [] {
    std::array<uint32_t, 4 * 256> table{};
    for (uint32_t i = 0; i < table.size(); ++i) table[i] = kMove(i % 256 << i / 256 * 8);
    return table;
  }();
  uint32_t moved = 0;
  for (int i = 0; i < 4; ++i) moved |= kTable[256 * i + (x >> 8 * i & 0xFF)];
  return moved;
#endif
}

// ---- Scales ----
//
// Scales are unsigned E5M3 with bias 22, in which E4M3's subnormals are normal: shifted into a
// 16-bit float, one is exact. Byte 0 stands for a zero scale but does not decode to zero, so the
// magnitudes under it are cleared.

using E5M3 = Minifloat<3, 22>;

// From and to a checkpoint's byte, less its sign. A normal one only changes its bias.
using E4M3 = Minifloat<3, 7>;
constexpr uint32_t kScaleRebias = E4M3::kRebias - E5M3::kRebias;

MOE_INLINE uint32_t widen_scale(uint32_t byte) {
  return byte < E4M3::kFirstNormal ? E5M3::encode(E4M3::decode(byte)) : byte + kScaleRebias;
}

MOE_INLINE uint32_t narrow_scale(uint32_t scale) {
  if (scale < E4M3::kFirstNormal + kScaleRebias) return E4M3::encode(E5M3::decode(scale));
  return scale - kScaleRebias;
}

// Row `row` of the quad starts at this bit. Rows 0 and 1 lie where a bfloat16 wants them, in the
// two halves of the word; a rotation by 8 brings rows 2 and 3 there.
MOE_INLINE constexpr int scale_bit(int row) { return 4 + 16 * (row % 2) + 8 * (row / 2); }

MOE_INLINE float scale_of(uint32_t word, int row) {
  return E5M3::decode(rotate_right(word, scale_bit(row)) & 0xFF);
}

// Minus zero is the one byte with the sign set that is not negative.
MOE_INLINE bool is_valid_scale(uint8_t scale) { return scale < e4m3::kNaN || scale == 0x80; }

// ---- Cells: one quad's four blocks in one k16 step, the smallest part that repacks alone ----

struct Cell {
  BlockCodes codes[4];
  uint8_t scales[4];
};

struct CellWords {
  uint32_t codes[8];  // [thread of the quad][half]
  uint32_t scales;

  MOE_INLINE bool operator==(const CellWords& other) const {
    uint32_t difference = scales ^ other.scales;
    for (int i = 0; i < 8; ++i) difference |= codes[i] ^ other.codes[i];
    return difference == 0;
  }
};

MOE_INLINE void store_words(Tile& tile, int quad, int step, const CellWords& words) {
  for (int i = 0; i < 8; ++i)
    tile.codes[step / 2][4 * quad + i / 2][step % 2][i % 2] = words.codes[i];
  tile.scales[quad][step] = words.scales;
}

MOE_INLINE CellWords load_words(const Tile& tile, int quad, int step) {
  CellWords words;
  for (int i = 0; i < 8; ++i)
    words.codes[i] = tile.codes[step / 2][4 * quad + i / 2][step % 2][i % 2];
  words.scales = tile.scales[quad][step];
  return words;
}

// What a quad's first thread takes of a block. Each next thread takes the next bytes.
constexpr BlockCodes kLaneBytes = 0x000000FF000000FF;

MOE_INLINE CellWords encode_cell(Cell cell) {
  CellWords words{};
  for (int row = 0; row < 4; ++row) {
    const uint32_t scale = widen_scale(cell.scales[row] & 0x7F);
    if (scale == 0) cell.codes[row] &= 0x8888888888888888;
    words.scales |= rotate_left(scale, scale_bit(row));
  }
  for (int i = 0; i < 8; ++i) {
    const BlockCodes* rows = cell.codes + 2 * (i % 2);
    const BlockCodes both =
        (rows[0] >> i / 2 * 8 & kLaneBytes) | (rows[1] >> i / 2 * 8 & kLaneBytes) << 8;
    words.codes[i] = move_bits<scatter>(both | both >> 16);
  }
  return words;
}

MOE_INLINE Cell decode_cell(const CellWords& words) {
  Cell cell{};
  for (int row = 0; row < 4; ++row)
    cell.scales[row] = narrow_scale(rotate_right(words.scales, scale_bit(row)) & 0xFF);
  for (int i = 0; i < 8; ++i) {
    const BlockCodes bytes = move_bits<gather>(words.codes[i]), both = bytes | bytes << 16;
    BlockCodes* rows = cell.codes + 2 * (i % 2);
    rows[0] |= (both & kLaneBytes) << i / 2 * 8;
    rows[1] |= (both >> 8 & kLaneBytes) << i / 2 * 8;
  }
  return cell;
}

}  // namespace moe::packed
