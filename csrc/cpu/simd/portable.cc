// No intrinsics. On x86-64 this is SSE2, which has no FMA, so its last bits differ from the
// others'.
#define MOE_TARGET
#define MOE_VECTOR_BYTES 16

#include "cpu/simd/kernel.h"

namespace moe::cpu {
namespace {

inline Columns load_columns(const void* first, int stride) {
  Doublewords even, odd;
  memcpy(&even, first, sizeof(even));
  memcpy(&odd, static_cast<const char*>(first) + stride, sizeof(odd));
  return {Words(Doublewords{even[0], odd[0]}), Words(Doublewords{even[1], odd[1]})};
}

inline Floats multiply_add(Floats weights, float x, Floats sums) { return weights * x + sums; }

}  // namespace

void portable::multiply(const TileProduct& p) { multiply_tiles<2>(p); }

}  // namespace moe::cpu
