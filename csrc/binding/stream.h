#pragma once

#include "cuda/runtime/device.h"

namespace paddle {
class Tensor;
}

namespace moe::binding {

bool is_in_cuda_memory(const paddle::Tensor& tensor);

// Paddle's current stream on the device of a tensor in CUDA memory.
cuda::Stream current_stream(const paddle::Tensor& tensor);

}  // namespace moe::binding
