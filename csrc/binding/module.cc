// Direct entries for the operators of a forward pass. The op registry, which static graphs and
// strided inputs need, costs an eager call more than 10 microseconds.
#include "binding/compat.h"
#include "binding/dispatch.h"
#include "binding/entry.h"
#include "binding/ops.h"
#include "binding/peer_memory.h"
#include "formats/packed.h"
#include "ops/dispatch.h"

namespace moe::binding {
namespace {

// Two entries: `name` takes the registered op's arguments, and `name`_into takes `out` before them.
template <auto op>
void define_with_out(pybind11::module_& module, const std::string& name) {
  module.def(name.c_str(), entry(Allocating<op>::run));
  module.def((name + "_into").c_str(), entry(op));
}

}  // namespace
}  // namespace moe::binding

PYBIND11_MODULE(paddle_moe_binding, module) {
  using namespace moe::binding;
  module.attr("LAYOUT_VERSION") = moe::packed::kVersion;
  module.def("partial_rope_grad", entry(partial_rope_grad));
  module.def("partial_rope_inplace", entry(partial_rope_inplace));
  module.def("router_logits_v2", entry(router_logits));
  module.def("route", entry(route));
  module.def("hash_route", entry(hash_route));
  module.def("router", entry(router));
  define_with_out<fused_moe>(module, "fused_moe_v2");
  define_with_out<fused_moe_masked>(module, "fused_moe_masked_v2");
  module.def("moe_block", entry(moe_block));
  define_with_out<gemm>(module, "gemm_v2");
  module.def("quantize_rows", entry(quantize_rows));
  module.def("add", entry(add));
  module.def("round_activations", entry(round_activations));
  module.def("float_linear_v2", entry(float_linear));
  module.def("float_moe_v2", entry(float_moe));

  module.def("sort_tokens", entry(sort_tokens));
  module.def("pack_tokens", entry(pack_tokens));
  module.def("unpack_tokens", entry(unpack_tokens));
  module.def("spread_tokens", entry(spread_tokens));
  module.def("sum_tokens", entry(sum_tokens));
  module.def("empty_rows", entry(empty_rows));
  module.def("is_capturing", is_capturing);
  module.attr("REFUSAL_ID") = moe::kRefusalId;
  define_peer_memory(module);

  module.def("overwrite", entry(overwrite));
  module.def("empty_like", entry(empty_like));

  module.def("view", entry(view));
  module.def("pack_swizzled", entry(pack_swizzled));
  module.def("refresh_swizzled", entry(refresh_swizzled));
  module.def("multiply_swizzled", entry(multiply_swizzled));
  pybind11::class_<Memory>(module, "Memory", pybind11::module_local())
      .def(pybind11::init<const Tensor&>())
      .def("holds", &Memory::holds)
      .def("is_freed", &Memory::is_freed)
      .def("has_one_owner", &Memory::has_one_owner);
}
