#include "binding/call.h"

#include <cstring>

#include "binding/stream.h"

#if MOE_PADDLE_MAJOR < 3
#include "paddle/phi/common/memory_utils.h"
#include "paddle/phi/core/dense_tensor.h"
#endif

namespace moe::binding {

// Paddle 2.6 gives an empty tensor neither memory nor a place.
static bool has_place(const Tensor& tensor) {
#if MOE_PADDLE_MAJOR < 3
  return tensor.initialized();
#else
  return tensor.has_allocation();
#endif
}

static uintptr_t address_of(const Tensor& tensor) {
  return reinterpret_cast<uintptr_t>(tensor.data());
}

static size_t bytes_of(const Tensor& tensor) {
  return tensor.numel() * phi::SizeOf(tensor.dtype());
}

static bool overlap(const Tensor& a, const Tensor& b) {
  return a.initialized() && b.initialized() && b.numel() > 0 &&
         address_of(a) < address_of(b) + bytes_of(b) && address_of(b) < address_of(a) + bytes_of(a);
}

Call::Call(const Tensor& tensor, std::string name, const Tensor* out)
    : name_(std::move(name)), out_(out) {
  require(tensor.initialized() || (tensor.defined() && tensor.numel() == 0), name_,
          " holds no data");
  if (!has_place(tensor)) {
    place_ = phi::CPUPlace();
    return;
  }
  place_ = tensor.place();
  if (tensor.is_cpu()) return;
  require(is_in_cuda_memory(tensor), name_, " must be on the CPU or a CUDA GPU, but is on ",
          place_);
#ifdef MOE_WITH_CUDA
  is_gpu_ = true;
  run([] {}, [&](auto) { stream_ = current_stream(tensor), device_.emplace(stream_.device); });
#else
  fail("RuntimeError", name_, " is on ", place_, ", but paddle_moe_ops was built for the CPU only.",
       " Install it again with nvcc on PATH, and PADDLE_MOE_OPS_ARCHS not set to none");
#endif
}

void Call::require_here(const Tensor& tensor, const std::string& name) const {
  require(tensor.initialized(), name, " holds no data");
  require(tensor.place() == place_, name, " must be on ", place_, " like ", name_, ", but is on ",
          tensor.place());
}

void* Call::aligned_data(const Tensor& tensor, const std::string& name) {
  if (tensor.numel() == 0) return nullptr;
  require_here(tensor, name);
  require(!out_ || !overlap(tensor, *out_), "out must not overlap ", name);
  void* const data = const_cast<void*>(tensor.data());
  if (reinterpret_cast<uintptr_t>(data) % 16 == 0) return data;
  const size_t bytes = bytes_of(tensor);
  void* const aligned = workspace(bytes);
  copy(aligned, data, bytes);
  return aligned;
}

GlobalScale Call::global_scale(const Tensor& scale, const std::string& name, const Shape& rows) {
  require_dtype(scale, name, {DataType::FLOAT32});
  const Shape shape = scale.shape(), matrices = ending_in(rows, 1);
  require(shape == matrices || shape == rows, name, " must have shape ", matrices,
          " (one for each matrix) or ", rows, " (one for each row), but has ", shape);
  return {input<float>(scale, name), shape == rows ? rows.back() : 0};
}

DType Call::activation_type(const Tensor& x, const std::string& name) const {
  if (is_gpu_) require_dtype(x, name + " on a GPU", {DataType::BFLOAT16, DataType::FLOAT16});
  return float_type(x, name);
}

Tensor Call::output(const Shape& shape, DataType dtype) const {
  if (!out_) return empty(shape, dtype);
  Tensor out = *out_;
  require(out.initialized() || (out.defined() && out.numel() == 0), "out holds no data");
  require_dtype(out, "out", {dtype});
  require_shape(out, "out", shape);
  if (out.numel() == 0) return out;
  require_here(out, "out");
  const uintptr_t excess = address_of(out) % 16;
  require(excess == 0, "out must be aligned to 16 bytes, but starts ", excess, " bytes past that");
  // Autograd then refuses a backward pass that had saved the old values.
  out.bump_inplace_version();
  return out;
}

Tensor Call::empty(const Shape& shape, DataType dtype) const {
#if MOE_PADDLE_MAJOR < 3
  // Paddle 2.6 refuses an output that has no memory, and its empty() draws on the default stream's
  // pool whichever stream is current: two streams would be handed the same workspace.
  struct : phi::Allocator {
    const Call* call;
    AllocationPtr Allocate(size_t bytes) override {
      const phi::Stream stream(reinterpret_cast<phi::StreamId>(call->stream_.handle));
      return call->is_gpu_ ? phi::memory_utils::Alloc(call->place_, bytes, stream)
                           : phi::memory_utils::Alloc(call->place_, bytes);
    }
  } allocator;
  allocator.call = this;
  // Paddle must construct the DenseTensor, whose size depends on how Paddle was configured.
  Tensor tensor = paddle::empty({0}, dtype, place_);
  auto& dense = static_cast<phi::DenseTensor&>(*tensor.impl());
  dense.Resize(common::make_ddim(shape));
  dense.AllocateFrom(&allocator, dtype, std::max<size_t>(dense.numel() * phi::SizeOf(dtype), 1));
  return tensor;
#else
  return paddle::empty(shape, dtype, place_);
#endif
}

void* Call::workspace(size_t bytes) {
  if (bytes == 0) return nullptr;
  return held_.emplace_back(empty({static_cast<int64_t>(bytes)}, DataType::UINT8)).data();
}

void Call::copy(void* to, const void* from, size_t bytes) const {
  if (bytes == 0) return;
  run([&] { std::memcpy(to, from, bytes); },
      [&](auto stream) { cuda::copy(to, from, bytes, stream); });
}

}  // namespace moe::binding
