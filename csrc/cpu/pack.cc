#include <algorithm>
#include <mutex>

#include "cpu/api.h"
#include "cpu/parallel.h"

namespace moe::cpu {

constexpr int64_t kCellsPerTask = 4096;

ScaleId pack(const RepackParams& p) {
  ScaleId first_invalid = kNoScale;
  std::mutex mutex;
  parallel_for(p.cells(), kCellsPerTask, [&](int64_t begin, int64_t end) {
    ScaleId invalid = kNoScale;
    for (int64_t cell = begin; cell < end; ++cell) invalid = std::min(invalid, pack_cell(p, cell));
    const std::lock_guard lock(mutex);
    first_invalid = std::min(first_invalid, invalid);
  });
  return first_invalid;
}

void unpack(const RepackParams& p) {
  parallel_for(p.cells(), kCellsPerTask, [&](int64_t begin, int64_t end) {
    for (int64_t cell = begin; cell < end; ++cell) unpack_cell(p, cell);
  });
}

}  // namespace moe::cpu
