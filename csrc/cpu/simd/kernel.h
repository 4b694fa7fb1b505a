// NVFP4 weights times float32 rows, in vectors of any width.
//
// A lane holds a row of the weights, which is a column of the result. So nothing is summed across
// lanes, and each sum runs along k in one order, whatever the batch and the width of the vectors.
// A k-tile is dequantized a strip of four vectors at a time, which stays in L1 while every input
// row passes by.
//
// A file that includes this first defines MOE_VECTOR_BYTES, and MOE_TARGET as the attribute of its
// instruction set. A compiler flag would also reach the inline functions that it shares with other
// files, of which the linker keeps any one copy. It then defines load_columns and multiply_add.
#pragma once

#include "cpu/simd/isa.h"
#include "formats/packed_fp8.h"

namespace moe::cpu {
namespace {

using Floats = float __attribute__((vector_size(MOE_VECTOR_BYTES), may_alias));
using Words = uint32_t __attribute__((vector_size(MOE_VECTOR_BYTES)));
using Doublewords = uint64_t __attribute__((vector_size(MOE_VECTOR_BYTES)));
using Halves = uint16_t __attribute__((vector_size(MOE_VECTOR_BYTES)));
using Shorts = int16_t __attribute__((vector_size(MOE_VECTOR_BYTES)));  // SSE2's only minimum

// Of 16 bytes at each `first + i * stride`: the first 8 of each, and the last 8 of each.
struct Columns {
  Words column[2];
};
MOE_TARGET Columns load_columns(const void* first, int stride);

MOE_TARGET Floats multiply_add(Floats weights, float x, Floats sums);

// Lane i of a vector of words belongs to half i % 2 of quad i / 2. So it has the codes of rows 2i
// and 2i + 1, which go to a vector of even rows and one of odd rows.
constexpr int kLanes = sizeof(Floats) / sizeof(float);
constexpr int kVectors = 4;  // even, odd, even, odd
using Strip = Floats[kTileK][kVectors];

// Codes are widened to this power of two below their values, and scales to as far above theirs.
constexpr int kExponentShift = 94;

MOE_TARGET inline Words rotate_right(Words x, int bits) { return x >> bits | x << (32 - bits); }

// Given a constant, GCC would spend several instructions on a product or a minimum that takes one.
MOE_TARGET inline Shorts opaque(int16_t value) {
  asm("" : "+r"(value));
  return Shorts{} + value;
}

// packed::pair_of makes the code 0.5 a subnormal, which can take a CPU a hundred cycles to
// multiply. So this adds 32 to the exponents: 0x1000 to a normal number, 0x0FC0 to that
// subnormal, whose bits are 0x40, and nothing to zero.
MOE_TARGET inline Words raise_pair(Words words) {
  const Shorts raise = Shorts(words & 0x01C001C0) * opaque(0x3F), most = opaque(0x1000);
  return (words & packed::kPairBits) + Words(raise < most ? raise : most);
}

MOE_TARGET inline Words pair_of(Words words, int pair) {
  if (pair == 3)
    words = Words(Halves(words & 0x001B001B) * Halves(opaque(0x1084)));
  else if (pair > 0)
    words = rotate_right(words, 3 * pair);
  return raise_pair(words);
}

// From the words of two steps, the scales of the even and the odd rows in one of them.
MOE_TARGET inline void scales_of(Doublewords steps, int step, Floats (&scales)[2]) {
  constexpr uint32_t kBits = 0xFF << packed::E5M3::kShift;
  constexpr uint32_t kRebias =
      (packed::E5M3::kRebias << packed::E5M3::kShift) + (kExponentShift << 23);
  const Doublewords word = steps >> 32 * step & 0xFFFFFFFF;
  const Words halves = Words(word | Doublewords(rotate_right(Words(word), 8)) << 32);
  scales[0] = Floats((halves << 16 & kBits) + kRebias);
  scales[1] = Floats((halves & kBits) + kRebias);
}

// Fills the vectors `column` and `column + 1` of the strip, from the quads that start at `quad`.
MOE_TARGET inline void dequantize(const packed::Tile& tile, int quad, Strip& strip, int column) {
  const auto scale_words = load_columns(tile.scales[quad], sizeof(tile.scales[0]));
  for (int two_steps = 0; two_steps < kSteps / 2; ++two_steps) {
    Floats scales[2][2];
    for (int step = 0; step < 2; ++step)
      scales_of(Doublewords(scale_words.column[two_steps]), step, scales[step]);
    for (int thread = 0; thread < 4; ++thread) {
      const auto& first = tile.codes[two_steps][4 * quad + thread];
      const auto words = load_columns(first, 4 * sizeof(first));
#pragma GCC unroll 8
      for (int i = 0; i < 8; ++i) {
        const int step = i / 4, pair = i % 4, odd = pair % 2;
        const int k = (2 * two_steps + step) * kBlockSize + 2 * thread + 8 * (pair / 2);
        const Words both = pair_of(words.column[step], pair);
        strip[k][column + odd] = Floats(both << 16) * scales[step][odd];
        strip[k + 1][column + odd] = Floats(both & 0xFFFF0000) * scales[step][odd];
      }
    }
  }
}

// To three bits of mantissa, with ties to even.
MOE_TARGET inline Words round_to_e4m3(Floats weights) {
  const Words bits = Words(weights);
  return (bits + 0x7FFFF + (bits >> 20 & 1)) & 0xFFF00000;
}

// From the E4M3 scale in the lowest byte of each word. A subnormal is the number in the first
// binade that has its mantissa, less that binade's start.
MOE_TARGET inline Floats fp8_scales_of(Words bytes) {
  using packed::E4M3;
  constexpr uint32_t kRebias = E4M3::kRebias + kExponentShift * E4M3::kFirstNormal;
  const Words start = Words((bytes & 0x78) == 0) & (kRebias + E4M3::kFirstNormal);
  const Words scales = (bytes & 0x7F) + (start ? start : Words{} + kRebias);
  return Floats(scales << E4M3::kShift) - Floats(start << E4M3::kShift);
}

// Eight neighbours along k, from a word of packed_fp8.h in each lane.
MOE_TARGET inline void dequantize_fp8_words(Words words, Floats scales, Floats (*strip)[kVectors],
                                            int column) {
  words ^= words >> 1 & ~words >> 2 & 0x11111111;  // as trade_magnitudes
#pragma GCC unroll 8
  for (int code = 0; code < 8; ++code) {
    const Words both = raise_pair((words >> 4 * (code % 4) & 0x00070007) << 6);
    const Floats magnitudes = Floats(code < 4 ? both << 16 : both & 0xFFFF0000);
    const Words signs = words << (31 - packed_fp8::sign_bit(code)) & 0x80000000;
    strip[code][column] = Floats(round_to_e4m3(magnitudes * scales) | signs);
  }
}

// As dequantize, for W4A8.
MOE_TARGET inline void dequantize_fp8(const packed::Tile& tile, int quad, Strip& strip,
                                      int column) {
  const auto scale_words = load_columns(tile.scales[quad], sizeof(tile.scales[0]));
  for (int step = 0; step < kSteps; ++step) {
    const Doublewords word =
        Doublewords(scale_words.column[step / 2]) >> 32 * (step % 2) & 0xFFFFFFFF;
    const Words bytes = Words(word | word >> 16 << 32);
    const Floats scales[2] = {fp8_scales_of(bytes), fp8_scales_of(bytes >> 8)};
    for (int half = 0; half < 2; ++half) {
      const auto& first = tile.codes[half][4 * quad + step];
      const auto words = load_columns(first, 4 * sizeof(first));
      // A quad's rows 0 and 1, and its rows 2 and 3.
      const auto low = Doublewords(words.column[0]), high = Doublewords(words.column[1]);
      const Words even = Words((low & 0xFFFFFFFF) | high << 32);
      const Words odd = Words(low >> 32 | (high & 0xFFFFFFFF00000000));
      dequantize_fp8_words(even, scales[0], &strip[step * kBlockSize + 8 * half], column);
      dequantize_fp8_words(odd, scales[1], &strip[step * kBlockSize + 8 * half], column + 1);
    }
  }
}

// Adds the strip's products with the rows from `row` on, kRows at a time and then fewer.
template <int kRows>
MOE_TARGET inline void accumulate(const TileProduct& p, const Strip& strip, int quad, int first_k,
                                  int64_t row) {
  const int depth = min(kTileK, p.k - first_k);
  for (; row + kRows <= p.rows; row += kRows) {
    const float* const x = p.inputs + row * p.k + first_k;
    Floats part[kRows][kVectors] = {};
    for (int k = 0; k < depth; ++k)
      for (int r = 0; r < kRows; ++r)
        for (int v = 0; v < kVectors; ++v)
          part[r][v] = multiply_add(strip[k][v], x[int64_t{r} * p.k + k], part[r][v]);
    for (int r = 0; r < kRows; ++r)
      for (int v = 0; v < kVectors; ++v) {
        float* const sums = &p.sums[row + r][v % 2 * kTileN / 2 + 2 * quad + v / 2 * kLanes];
        *reinterpret_cast<Floats*>(sums) += part[r][v];
      }
  }
  if constexpr (kRows > 1) accumulate<kRows - 1>(p, strip, quad, first_k, row);
}

// Each strip fetches its share of the tile after next, whose lines would be read out of order.
// That may lie past the last one: a prefetch never faults.
inline void prefetch(const packed::Tile* tile, int strip) {
  constexpr int kLine = 64, kShare = sizeof(packed::Tile) / (kQuads / kLanes);
  const uintptr_t first = reinterpret_cast<uintptr_t>(tile) + 2 * sizeof(*tile) + strip * kShare;
  for (int i = 0; i < kShare; i += kLine)
    __builtin_prefetch(reinterpret_cast<const void*>(first + i), 0, 2);
}

// The sums of kRows input rows must fit the registers, with four to spare.
template <int kRows>
MOE_TARGET void multiply_tiles(const TileProduct& p) {
  Strip strip;
  const packed::Tile* tile = p.tiles;
  for (int first_k = 0; first_k < p.k; first_k += kTileK, ++tile) {
    for (int quad = 0; quad < kQuads; quad += kLanes) {
      prefetch(tile, quad / kLanes);
      if (p.w4a8) {
        dequantize_fp8(*tile, quad, strip, 0);
        dequantize_fp8(*tile, quad + kLanes / 2, strip, 2);
      } else {
        dequantize(*tile, quad, strip, 0);
        dequantize(*tile, quad + kLanes / 2, strip, 2);
      }
      accumulate<kRows>(p, strip, quad, first_k, 0);
    }
  }
}

}  // namespace
}  // namespace moe::cpu
