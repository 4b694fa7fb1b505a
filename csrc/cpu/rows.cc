#include "ops/rows.h"
#include "cpu/parallel.h"

namespace moe::cpu {
namespace {

constexpr int64_t kGrain = 1 << 12;  // blocks

template <typename Params>
void convert_rows(const Params& p) {
  with_type(p.dtype, [&](auto type) {
    for (int group = 0; group < p.groups.size; ++group)
      parallel_for(p.blocks(group), kGrain, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) p.template convert<decltype(type)>(group, i);
      });
  });
}

}  // namespace

void quantize_rows(const QuantizeRowsParams& p) { convert_rows(p); }
void dequantize_rows(const DequantizeRowsParams& p) { convert_rows(p); }

void swizzle(const SwizzleParams& p) {
  parallel_for(p.size(), kGrain * kBlockSize, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) p.move(i);
  });
}

}  // namespace moe::cpu
