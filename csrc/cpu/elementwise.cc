#include "ops/elementwise.h"
#include "cpu/parallel.h"

namespace moe::cpu {
namespace {

template <typename Params>
void compute_all(const Params& p) {
  with_type(p.dtype, [&](auto type) {
    parallel_for(p.size(), 1 << 14, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) p.template compute<decltype(type)>(i);
    });
  });
}

}  // namespace

void add(const AddParams& p) { compute_all(p); }
void round_activations(const RoundParams& p) { compute_all(p); }

}  // namespace moe::cpu
