#include "cpu/simd/isa.h"

#include <cstdlib>
#include <stdexcept>
#include <string>

namespace moe::cpu {

TileKernel choose_kernel() {
  const struct {
    const char* name;
    TileKernel multiply;
    bool supported;
  } kernels[] = {
      {"avx512", avx512::multiply, __builtin_cpu_supports("avx512bw") != 0},
      {"avx2", avx2::multiply, __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")},
      {"portable", portable::multiply, true},
  };
  const char* const forced = std::getenv("PADDLE_MOE_OPS_FORCE_ISA");
  std::string names;
  for (const auto& kernel : kernels) {
    if (!kernel.supported) continue;
    if (!forced || !*forced || std::strcmp(forced, kernel.name) == 0) return kernel.multiply;
    names += (names.empty() ? "" : " or ") + std::string(kernel.name);
  }
  throw std::runtime_error("on this CPU, PADDLE_MOE_OPS_FORCE_ISA must be " + names + ", but is " +
                           forced);
}

}  // namespace moe::cpu
