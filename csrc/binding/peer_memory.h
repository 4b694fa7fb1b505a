#pragma once

#include "binding/entry.h"

namespace moe::binding {

// The class PeerMemory and the MoEs over it. A build for the CPU alone has none of them.
void define_peer_memory(pybind11::module_& module);

}  // namespace moe::binding
