#include "cpu/fp8.h"

#include "cpu/parallel.h"
#include "formats/fp8.h"

namespace moe::cpu {
namespace {

MOE_VECTORIZED void round_together(float* x, int count, Fp8Rounding (*rounding_of)(uint32_t)) {
  uint32_t largest = 0;
  for (int i = 0; i < count; ++i) largest = max(largest, magnitude_bits(x[i]));
  const Fp8Rounding rounding = rounding_of(largest);
  for (int i = 0; i < count; ++i) x[i] = rounding.value(x[i]);
}

}  // namespace

void round_tokens_to_fp8(std::vector<float>& rows, int width) {
  for (size_t row = 0; row < rows.size(); row += width)
    round_together(&rows[row], width, Fp8Rounding::of_token);
}

void round_channels_to_fp8(std::vector<float>& rows, int width) {
  for (size_t row = 0; row < rows.size(); row += width)
    for (int i = 0; i < width; i += kFp8Channels)
      round_together(&rows[row + i], min(kFp8Channels, width - i), Fp8Rounding::of_channels);
}

}  // namespace moe::cpu
