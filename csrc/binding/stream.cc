// The only file that knows which kind of Paddle wheel it is built for.
//
// Tensor::stream() is declared under PADDLE_WITH_CUDA in a GPU wheel, and PADDLE_WITH_CUSTOM_DEVICE
// in a CPU wheel. Under the first, most of Paddle's other headers want cuBLAS's and cuDNN's too.
#ifdef MOE_GPU_WHEEL
#define PADDLE_WITH_CUDA
#else
#define PADDLE_WITH_CUSTOM_DEVICE
#endif

#include "binding/stream.h"

#include "paddle/phi/api/include/tensor.h"

namespace moe::binding {

// "cudart" is a device plugin that gives Paddle's CPU wheel a place in CUDA memory. Other custom
// devices are other vendors' chips.
bool is_in_cuda_memory(const paddle::Tensor& t) {
  return t.is_gpu() || (t.is_custom_device() && t.place().GetDeviceType() == "cudart");
}

#ifdef MOE_WITH_CUDA
cuda::Stream current_stream(const paddle::Tensor& t) {
  // However many devices the plugin shows, they are all the first GPU.
  const int device = t.is_gpu() ? t.place().GetDeviceId() : 0;
  const cuda::DeviceScope scope(device);  // stream() goes by the current device, not the tensor's
  return {t.stream(), device};
}
#endif

}  // namespace moe::binding
