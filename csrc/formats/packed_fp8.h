// The packed layout for W4A8: packed.h's tiles and cells, with their bits where FP8 MMAs want them.
//
// A cell belongs to one thread, thread 4 * quad + step of the tile. So a thread has whole blocks,
// and makes one table of eight E4M3 magnitudes for each. The MMAs then take k in another order,
// which the activations follow: see fp8_rows.cuh.
//
// Exported programs hold these bytes too, so any change to them must raise packed::kVersion.
#pragma once

#include "formats/packed.h"

namespace moe::packed_fp8 {

using packed::Cell;
using packed::CellWords;  // whose codes are [k32 step][row] here
using packed::Tile;

// ---- Codes ----
//
// A word holds eight codes of one row. Their magnitudes stay in their nibbles, as PRMT's selectors,
// but those of 1 and 1.5 trade places, which makes the table cheaper to build.
//
// The sign of code j < 4 is the top bit of byte j, and that of code 4 + j lies four bits below it.

constexpr uint32_t kMagnitudeBits = 0x77777777, kByteSigns = 0x80808080;

MOE_INLINE constexpr int sign_bit(int code) { return 8 * (code % 4) + (code < 4 ? 7 : 3); }

MOE_INLINE constexpr uint32_t trade_magnitudes(uint32_t word) {
  return (word & kMagnitudeBits) ^ (word >> 1 & ~word >> 2 & 0x11111111);
}

// Between a word and the checkpoint's.
MOE_INLINE constexpr uint32_t scatter(uint32_t codes) {
  uint32_t word = trade_magnitudes(codes);
  for (int i = 0; i < 8; ++i) word |= (codes >> (4 * i + 3) & 1) << sign_bit(i);
  return word;
}

MOE_INLINE constexpr uint32_t gather(uint32_t word) {
  uint32_t codes = trade_magnitudes(word);
  for (int i = 0; i < 8; ++i) codes |= (word >> sign_bit(i) & 1) << (4 * i + 3);
  return codes;
}

// ---- Scales ----
//
// Byte r of a word is row r's E4M3 scale. The magnitudes under a zero scale are cleared.
//
// Over kDivisor, a block's seven magnitudes are normal E4M3 numbers if its scale is 1/4 or more. A
// smaller one is *faint*, and takes extra MMAs. All threads must join in those, so in a tile that
// has a faint block, every word of scales has kFaintFlag.

constexpr float kDivisor = 8;
constexpr uint32_t kLeastBrightScale = 0x28, kFaintFlag = 0x80;

// Once all the tile's cells are stored.
MOE_INLINE void flag_if_faint(Tile& tile) {
  bool faint = false;
  for (const auto& words : tile.scales)
    for (const uint32_t word : words)
      for (int row = 0; row < 4; ++row)
        faint |= (word >> 8 * row & 0x7F) - 1 < kLeastBrightScale - 1;
  if (!faint) return;
  for (auto& words : tile.scales)
    for (uint32_t& word : words) word |= kFaintFlag;
}

// ---- Cells ----

MOE_INLINE void store_words(Tile& tile, int quad, int step, const CellWords& words) {
  for (int i = 0; i < 8; ++i) tile.codes[i / 4][4 * quad + step][i / 2 % 2][i % 2] = words.codes[i];
  tile.scales[quad][step] = words.scales;
}

MOE_INLINE CellWords load_words(const Tile& tile, int quad, int step) {
  CellWords words;
  for (int i = 0; i < 8; ++i) words.codes[i] = tile.codes[i / 4][4 * quad + step][i / 2 % 2][i % 2];
  words.scales = tile.scales[quad][step];
  return words;
}

MOE_INLINE CellWords encode_cell(Cell cell) {
  CellWords words{};
  for (int row = 0; row < 4; ++row) {
    const uint32_t scale = cell.scales[row] & 0x7F;
    if (scale == 0) cell.codes[row] &= 0x8888888888888888;
    words.scales |= scale << 8 * row;
    for (int step = 0; step < 2; ++step)
      words.codes[4 * step + row] = packed::move_bits<scatter>(cell.codes[row] >> 32 * step);
  }
  return words;
}

MOE_INLINE Cell decode_cell(const CellWords& words) {
  Cell cell{};
  for (int row = 0; row < 4; ++row) {
    cell.scales[row] = words.scales >> 8 * row & 0x7F;
    for (int step = 0; step < 2; ++step)
      cell.codes[row] |= BlockCodes{packed::move_bits<gather>(words.codes[4 * step + row])}
                         << 32 * step;
  }
  return cell;
}

}  // namespace moe::packed_fp8
