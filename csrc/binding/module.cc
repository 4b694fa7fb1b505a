// Direct entries for the operators of a forward pass. The op registry, which static graphs and
// strided inputs need, costs an eager call more than 10 microseconds.

// With this defined, pybind.h wants the headers of cuBLAS and cuDNN. Its Tensor caster does not.
#undef PADDLE_WITH_CUDA
#include "binding/ops.h"
#include "paddle/utils/pybind.h"

PYBIND11_MODULE(paddle_moe_binding, module) {
  using namespace moe;
  module.attr("LAYOUT_VERSION") = packed::kVersion;
  module.def("router_logits", &binding::router_logits);
  module.def("route", &binding::route);
  module.def("fused_moe", &binding::fused_moe);
}
