#define MOE_TARGET __attribute__((target("avx2,fma")))
#define MOE_VECTOR_BYTES 32

#include <immintrin.h>

#include "cpu/simd/kernel.h"

namespace moe::cpu {
namespace {

MOE_TARGET inline Columns load_columns(const void* first, int stride) {
  const auto* const rows = static_cast<const __m128i*>(first);
  stride /= sizeof(__m128i);
  const __m256i even = _mm256_setr_m128i(rows[0], rows[2 * stride]);
  const __m256i odd = _mm256_setr_m128i(rows[stride], rows[3 * stride]);
  return {Words(_mm256_unpacklo_epi64(even, odd)), Words(_mm256_unpackhi_epi64(even, odd))};
}

MOE_TARGET inline Floats multiply_add(Floats weights, float x, Floats sums) {
  return _mm256_fmadd_ps(weights, _mm256_set1_ps(x), sums);
}

}  // namespace

void avx2::multiply(const TileProduct& p) { multiply_tiles<3>(p); }

}  // namespace moe::cpu
