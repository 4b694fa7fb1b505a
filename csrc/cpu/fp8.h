// W4A8's rounding of float32 rows, in place.
#pragma once

#include <vector>

namespace moe::cpu {

// The input of a first or a lone GEMM: a scale for each row.
void round_tokens_to_fp8(std::vector<float>& rows, int width);

// The input of a second GEMM: a power of two for each kFp8Channels of a row.
void round_channels_to_fp8(std::vector<float>& rows, int width);

}  // namespace moe::cpu
