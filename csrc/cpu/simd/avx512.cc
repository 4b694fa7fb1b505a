#define MOE_TARGET __attribute__((target("avx512bw")))
#define MOE_VECTOR_BYTES 64

#include <immintrin.h>

#include "cpu/simd/kernel.h"

namespace moe::cpu {
namespace {

MOE_TARGET inline __m512i load_four(const __m128i* first, int stride) {
  __m512i all = _mm512_zextsi128_si512(first[0]);
  all = _mm512_inserti32x4(all, first[stride], 1);
  all = _mm512_inserti32x4(all, first[2 * stride], 2);
  return _mm512_inserti32x4(all, first[3 * stride], 3);
}

MOE_TARGET inline Columns load_columns(const void* first, int stride) {
  const auto* const rows = static_cast<const __m128i*>(first);
  stride /= sizeof(__m128i);
  const __m512i even = load_four(rows, 2 * stride), odd = load_four(rows + stride, 2 * stride);
  // Without a mask, these two draw a false warning from GCC 12.
  return {Words(_mm512_maskz_unpacklo_epi64(0xFF, even, odd)),
          Words(_mm512_maskz_unpackhi_epi64(0xFF, even, odd))};
}

MOE_TARGET inline Floats multiply_add(Floats weights, float x, Floats sums) {
  return _mm512_fmadd_ps(weights, _mm512_set1_ps(x), sums);
}

}  // namespace

void avx512::multiply(const TileProduct& p) { multiply_tiles<6>(p); }

}  // namespace moe::cpu
