#include <algorithm>
#include <mutex>

#include "cpu/parallel.h"
#include "ops/pack.h"

namespace moe::cpu {
namespace {

constexpr int kCellsPerTask = 4096;

template <typename Body>
void for_each_n_tile(const RepackParams& p, Body body) {
  const int grain = ceil_div(kCellsPerTask, kQuads * p.steps());
  parallel_for(p.matrices * p.n_tiles(), grain, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) body(index);
  });
}

// Goes quad by quad, along the checkpoint's rows. That hops from tile to tile, which no hardware
// prefetcher follows. `p` is a copy, so that no store can alias its fields.
template <typename Body>
[[gnu::flatten]] void for_each_cell(const RepackParams p, int64_t index, Body body) {
  constexpr int kCacheLine = 64;
  const int k_tiles = k_tiles_of(p.k);
  const char* bytes = reinterpret_cast<const char*>(p.tiles + index * k_tiles);
  for (size_t i = 0; i < k_tiles * sizeof(packed::Tile); i += kCacheLine)
    __builtin_prefetch(bytes + i);
  const NTile n_tile(p, index);
  for (int quad = 0; quad < kQuads; ++quad)
    for (int step = 0; step < p.steps(); ++step) body(n_tile, quad, step);
}

ScaleId pack_n_tile(const RepackParams& p, int64_t index) {
  ScaleId invalid = kNoScale;
  for_each_cell(p, index, [&](const NTile& n_tile, int quad, int step) {
    invalid = std::min(invalid, n_tile.pack(quad, step));
  });
  if (p.w4a8)
    std::for_each_n(p.tiles + index * k_tiles_of(p.k), k_tiles_of(p.k), packed_fp8::flag_if_faint);
  return invalid;
}

}  // namespace

ScaleId pack(const RepackParams& p) {
  ScaleId first_invalid = kNoScale;
  std::mutex mutex;
  for_each_n_tile(p, [&](int64_t index) {
    const ScaleId invalid = pack_n_tile(p, index);
    const std::lock_guard lock(mutex);
    first_invalid = std::min(first_invalid, invalid);
  });
  return first_invalid;
}

void unpack(const RepackParams& p) {
  for_each_n_tile(p, [&](int64_t index) {
    for_each_cell(p, index,
                  [](const NTile& n_tile, int quad, int step) { n_tile.unpack(quad, step); });
  });
}

void refresh(const RepackParams& p, const Groups& groups) {
  for_each_n_tile(p, [&](int64_t index) {
    const NTile n_tile(p, index);
    if (groups.count(n_tile.matrix()) == 0) return;
    bool is_stale = false;
    for (int quad = 0; quad < kQuads; ++quad) is_stale |= n_tile.is_stale(quad);
    if (is_stale) pack_n_tile(p, index);
  });
}

void refresh_all(const RepackParams& p, const Groups& groups) {
  for_each_n_tile(p, [&](int64_t index) {
    if (groups.count(NTile(p, index).matrix()) == 0) return;
    for_each_cell(p, index,
                  [](const NTile& n_tile, int quad, int step) { n_tile.refresh(quad, step); });
  });
}

}  // namespace moe::cpu
