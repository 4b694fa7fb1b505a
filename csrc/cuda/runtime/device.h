// What the binding needs of CUDA's runtime. Including this needs no CUDA header.
#pragma once

#include "common/base.h"

namespace moe::cuda {

// Makes a device current while it lives.
class MOE_EXPORT DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int device_, previous_;
};

MOE_EXPORT void copy(void* to, const void* from, size_t bytes, Stream stream);

// Whether work on the stream now goes into a graph.
MOE_EXPORT bool is_capturing(Stream stream);

}  // namespace moe::cuda
