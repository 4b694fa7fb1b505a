#pragma once

#include <array>
#include <vector>

#include "format/packed.h"

namespace moe::cpu {

using PanelSums = std::array<float, packed::kPanelRows>;

// One panel of packed weights times each of `inputs`, which are k long. The global scale is left to
// the caller.
std::vector<PanelSums> multiply_panel(const packed::Unit* panel, int k,
                                      const std::vector<const float*>& inputs);

}  // namespace moe::cpu
