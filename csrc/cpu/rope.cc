#include <vector>

#include "cpu/parallel.h"
#include "ops/rope.h"
#include "ops/rope_piece.h"

namespace moe::cpu {
namespace {

constexpr int kGrain = 1 << 16;  // elements

}  // namespace

void partial_rope(const RopeParams& p) {
  const int grain = ceil_div(kGrain, rope::kGroupHeads * (p.copied + p.rotary));
  rope::with_piece(p, [&](auto type) {
    using Piece = decltype(type);
    parallel_for(rope::groups_of(p), grain, [&](int64_t begin, int64_t end) {
      std::vector<Piece> pieces(Piece::pieces_of_head(p));
      for (int64_t group = begin; group < end; ++group) {
        for (size_t i = 0; i < pieces.size(); ++i) pieces[i].load(p, group, i);
        for (const Piece& piece : pieces) piece.store();
      }
    });
  });
}

}  // namespace moe::cpu
