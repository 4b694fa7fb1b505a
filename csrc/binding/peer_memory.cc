// Expert parallelism over peer memory. It has direct entries alone, since it cannot be traced.
#include "binding/peer_memory.h"

#ifdef MOE_WITH_CUDA
#include "binding/moe_operands.h"
#include "binding/stream.h"
#include "cuda/comm/peer_memory.h"

namespace moe::binding {
namespace {

using cuda::PeerMemory;

// What the ranks must agree on, beside their operands.
struct PeerCall {
  PeerMemory* memory;
  uint32_t layer;
  int all_experts;
  int64_t capacity;  // or 0, to do no more than check the operands
  bool decode, weigh_inputs, batch_invariant;
};

std::vector<Tensor> run(Call& call, PeerMoeParams& p, const Tensor& x, const PeerCall& terms) {
  if (terms.capacity == 0) return {};
  require(p.tokens <= terms.capacity, "x has more tokens than the capacity");
  Tensor out = call.output(x.shape(), x.dtype());
  p.out = data_of(out), p.batch_invariant = terms.batch_invariant;
  p.all_experts = terms.all_experts, p.capacity = terms.capacity;
  p.decode = terms.decode, p.layer = terms.layer;
  call.run(
      [] { fail("ValueError", "experts must be on a GPU for peer memory, but are on the CPU"); },
      [&](cuda::Stream stream) {
        cuda::peer_moe(
            p, *terms.memory, [&](size_t bytes) { return call.workspace(bytes); }, stream);
      });
  return {out};
}

std::vector<Tensor> peer_moe(const PeerCall& terms, const Tensor& x, const Tensor& ids,
                             const Tensor& weights, const OptionalTensor& shared_weights,
                             MOE_EXPERTS_PARAMETERS, bool w4a8) {
  Call call(gate_up, "experts");
  PeerMoeParams p{};
  const int routed = describe_packed(p, call, MOE_EXPERTS_ARGUMENTS, w4a8);
  describe_tokens(p, call, x, ids, weights, terms.weigh_inputs);
  p.routes.routed = routed;
  describe_shared(p, call, x, shared, shared_weights, paddle::none);
  return run(call, p, x, terms);
}

std::vector<Tensor> peer_float_moe(const PeerCall& terms, const Tensor& x, const Tensor& ids,
                                   const Tensor& weights, const OptionalTensor& shared_weights,
                                   const OptionalTensor& gate, const Tensor& up, const Tensor& down,
                                   const OptionalTensor& gate_bias, const OptionalTensor& up_bias,
                                   const OptionalTensor& down_bias, const std::string& activation,
                                   float limit) {
  Call call(up, "experts");
  PeerMoeParams p{};
  const int routed = describe_floats(p, call, gate, up, down, activation, limit);
  describe_biases(p, call, routed, gate_bias, up_bias, down_bias);
  describe_tokens(p, call, x, ids, weights, terms.weigh_inputs);
  p.routes.routed = routed;
  describe_shared(p, call, x, 0, shared_weights, paddle::none);
  return run(call, p, x, terms);
}

cuda::Stream stream_beside(const Tensor& tensor) {
  if (!is_in_cuda_memory(tensor)) throw std::runtime_error("the current device is not a CUDA GPU");
  return current_stream(tensor);
}

}  // namespace

void define_peer_memory(pybind11::module_& module) {
  namespace py = pybind11;
  const py::call_guard<py::gil_scoped_release> waits;
  py::class_<PeerMemory>(module, "PeerMemory", py::module_local())
      .def(py::init([](const Tensor& beside, int rank, int ranks, size_t bytes, double timeout) {
        return new PeerMemory(stream_beside(beside).device, rank, ranks, bytes, timeout);
      }))
      .def("handle", [](const PeerMemory& memory) { return py::bytes(memory.handle()); })
      .def("gpu", &PeerMemory::gpu)
      .def("map", &PeerMemory::map)
      .def("map_in_process", &PeerMemory::map_in_process)
      .def("unmap", &PeerMemory::unmap, waits)
      .def("require_usable", &PeerMemory::require_usable)
      .def("free", &PeerMemory::free)
      .def("start_gather",
           [](PeerMemory& memory, const std::vector<int32_t>& words, const Tensor& beside) {
             memory.start_gather(words, stream_beside(beside));
           })
      .def("await_gather", &PeerMemory::await_gather, waits);
  py::class_<PeerCall>(module, "PeerCall", py::module_local())
      .def(py::init<PeerMemory*, uint32_t, int, int64_t, bool, bool, bool>(),
           py::keep_alive<1, 2>());
  module.def("peer_moe", entry(peer_moe));
  module.def("peer_float_moe", entry(peer_float_moe));
}

}  // namespace moe::binding
#else
void moe::binding::define_peer_memory(pybind11::module_&) {}
#endif
