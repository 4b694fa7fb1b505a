#include <algorithm>
#include <vector>

#include "cpu/parallel.h"
#include "ops/quantize.h"

namespace moe::cpu {
namespace {

constexpr int64_t kGrain = 1 << 16;  // elements

template <typename T>
void find_global_scales(const GlobalScaleParams& p) {
  const int64_t slices = ceil_div(p.size, kGrain);
  std::vector<uint32_t> maxima(p.matrices * slices);
  parallel_for(maxima.size(), 1, [&](int64_t slice, int64_t) {
    const T* matrix = static_cast<const T*>(p.x) + slice / slices * p.size;
    const int64_t begin = slice % slices * kGrain, end = std::min(begin + kGrain, p.size);
    uint32_t largest = 0;
    for (int64_t i = begin; i < end; ++i)
      largest = std::max(largest, magnitude_bits(to_float(matrix[i])));
    maxima[slice] = largest;
  });
  for (int64_t matrix = 0; matrix < p.matrices; ++matrix) {
    uint32_t largest = 0;
    for (int64_t i = 0; i < slices; ++i) largest = std::max(largest, maxima[matrix * slices + i]);
    p.scales[matrix] = global_scale_for(bit_cast<float>(largest));
  }
}

// Calls body(index of a block, its elements).
template <typename Body>
void for_each_block(const QuantizeParams& p, Body body) {
  with_type(p.dtype, [&](auto type) {
    parallel_for(p.blocks(), kGrain / kBlockSize, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i)
        body(i, static_cast<decltype(type)*>(p.x) + i * kBlockSize);
    });
  });
}

}  // namespace

void global_scale(const GlobalScaleParams& p) {
  if (p.given > 0)
    std::fill_n(p.scales, p.matrices, p.given);
  else
    with_type(p.dtype, [&](auto type) { find_global_scales<decltype(type)>(p); });
}

void quantize(const QuantizeParams& p) {
  for_each_block(
      p, [&](int64_t i, auto* x) { quantize_block(x, p.global_of(i), p.codes[i], p.scales[i]); });
}

void quantize_search(const QuantizeParams& p) {
  for_each_block(
      p, [&](int64_t i, auto* x) { search_block(x, p.global_of(i), p.codes[i], p.scales[i]); });
}

void dequantize(const QuantizeParams& p) {
  for_each_block(
      p, [&](int64_t i, auto* x) { dequantize_block(p.codes[i], p.scales[i], p.global_of(i), x); });
}

}  // namespace moe::cpu
