#pragma once

#include <optional>

#include "binding/checks.h"
#include "cuda/runtime/device.h"

namespace moe::binding {

// One call of an operator: its device, its stream, and the memory that must outlive its launches.
// Releasing that memory on return is safe, as Paddle's allocator reuses it in stream order.
class Call {
 public:
  // The operator runs where `tensor` is. `out` is the caller's own tensor for the result, which
  // must be dense and outlive this.
  Call(const Tensor& tensor, std::string name, const Tensor* out = nullptr);

  // The data of a dense tensor on this device. An unaligned view is copied first, in stream order,
  // so a graph copies it anew at each replay. One that overlaps `out` is refused.
  template <typename T = void>
  T* input(const Tensor& tensor, const std::string& name) {
    return static_cast<T*>(aligned_data(tensor, name));
  }

  // Checks a global scale against `rows`, the shape [..., N] of the rows that it scales.
  GlobalScale global_scale(const Tensor& scale, const std::string& name, const Shape& rows);

  // The type of an input that goes to the tensor cores, which take no float32.
  DType activation_type(const Tensor& x, const std::string& name) const;

  // The caller's `out`, checked, or else a new tensor.
  Tensor output(const Shape& shape, DataType dtype) const;

  Tensor empty(const Shape& shape, DataType dtype) const;
  void* workspace(size_t bytes);
  void copy(void* to, const void* from, size_t bytes) const;

  // `on_gpu` is a generic lambda, so that a build without CUDA never names its kernels.
  template <typename OnCpu, typename OnGpu>
  void run(OnCpu on_cpu, [[maybe_unused]] OnGpu on_gpu) const {
    try {
#ifdef MOE_WITH_CUDA
      if (is_gpu_) return on_gpu(stream_);
#endif
      on_cpu();
    } catch (const std::runtime_error& error) {
      fail("RuntimeError", error.what());
    } catch (const std::bad_alloc&) {  // which would abort the process inside the op registry
      fail("MemoryError", "the host is out of memory");
    }
  }

  template <typename Params, typename OnGpu>
  void run(const Params& p, void (*on_cpu)(const Params&), OnGpu on_gpu) const {
    run([&] { on_cpu(p); }, on_gpu);
  }

 private:
  void* aligned_data(const Tensor& tensor, const std::string& name);
  void require_here(const Tensor& tensor, const std::string& name) const;

  std::string name_;
  const Tensor* out_;
  phi::Place place_;
  bool is_gpu_ = false;
  cuda::Stream stream_{};
#ifdef MOE_WITH_CUDA
  // paddle::empty ignores a GPU place's id, and allocates on CUDA's current device.
  std::optional<cuda::DeviceScope> device_;
#endif
  std::vector<Tensor> held_;
};

template <typename T = void>
T* data_of(Tensor& output) {
  return output.numel() ? static_cast<T*>(output.data()) : nullptr;
}

}  // namespace moe::binding
