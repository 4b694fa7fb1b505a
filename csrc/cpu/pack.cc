#include <algorithm>
#include <mutex>

#include "cpu/api.h"
#include "cpu/parallel.h"

namespace moe::cpu {
namespace {

constexpr int kCellsPerTask = 4096;

template <typename Body>
void for_each_panel(const RepackParams& p, Body body) {
  const int grain = ceil_div(kCellsPerTask, packed::kQuads * p.steps());
  parallel_for(p.matrices * p.panels(), grain, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) body(index);
  });
}

// Goes quad by quad, along the checkpoint's rows. That hops from unit to unit, which no hardware
// prefetcher follows. `p` is a copy, so that no store can alias its fields.
template <typename Body>
[[gnu::flatten]] void for_each_cell(const RepackParams p, int64_t index, Body body) {
  constexpr int kCacheLine = 64;
  const int units = packed::units_of(p.k);
  const char* bytes = reinterpret_cast<const char*>(p.units + index * units);
  for (size_t i = 0; i < units * sizeof(packed::Unit); i += kCacheLine)
    __builtin_prefetch(bytes + i);
  const Panel panel(p, index);
  for (int quad = 0; quad < packed::kQuads; ++quad)
    for (int step = 0; step < p.steps(); ++step) body(panel, quad, step);
}

ScaleId pack_panel(const RepackParams& p, int64_t index) {
  ScaleId invalid = kNoScale;
  for_each_cell(p, index, [&](const Panel& panel, int quad, int step) {
    invalid = std::min(invalid, panel.pack(quad, step));
  });
  return invalid;
}

}  // namespace

ScaleId pack(const RepackParams& p) {
  ScaleId first_invalid = kNoScale;
  std::mutex mutex;
  for_each_panel(p, [&](int64_t index) {
    const ScaleId invalid = pack_panel(p, index);
    const std::lock_guard lock(mutex);
    first_invalid = std::min(first_invalid, invalid);
  });
  return first_invalid;
}

void unpack(const RepackParams& p) {
  for_each_panel(p, [&](int64_t index) {
    for_each_cell(p, index,
                  [](const Panel& panel, int quad, int step) { panel.unpack(quad, step); });
  });
}

void refresh(const RepackParams& p, const Groups& groups) {
  for_each_panel(p, [&](int64_t index) {
    const Panel panel(p, index);
    if (groups.count(panel.matrix()) == 0) return;
    bool is_stale = false;
    for (int quad = 0; quad < packed::kQuads; ++quad) is_stale |= panel.is_stale(quad);
    if (is_stale) pack_panel(p, index);
  });
}

}  // namespace moe::cpu
