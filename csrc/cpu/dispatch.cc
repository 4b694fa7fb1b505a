#include "ops/dispatch.h"
#include "cpu/parallel.h"

namespace moe::cpu {
namespace {

constexpr int kGrain = 1 << 15;  // chunks, or ids

template <typename Params>
void move_rows(const Params& p) {
  parallel_for(p.rows, ceil_div(kGrain, p.chunks), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      Link links[kMaxTopK];
      bool moves = p.writes_unlinked();
      for (int j = 0; j < kMaxTopK; ++j) {
        links[j] = j < p.top_k ? p.link(row, j) : Link::none();
        moves |= links[j].slot >= 0;
      }
      for (int chunk = 0; moves && chunk < p.chunks; ++chunk) p.move(row, links, chunk);
    }
  });
}

}  // namespace

void sort_tokens(const SortTokensParams& p) {
  parallel_for(p.choices.bins, ceil_div(kGrain, p.rows + 1), [&](int64_t begin, int64_t end) {
    for (int bin = begin; bin < end; ++bin) {
      const Choices::Run run = p.choices.run(bin);
      int count = 0;
      for (int row = 0; row < p.rows; ++row) {
        const uint32_t found = p.choices.within(row, run);
        p.record(row, bin, found, count);
        count += found != 0;
      }
      p.counts[bin] = count;
    }
  });
}

void pack_tokens(const PackTokensParams& p) { move_rows(p); }
void unpack_tokens(const UnpackTokensParams& p) { move_rows(p); }

void sum_tokens(const SumTokensParams& p) {
  with_type(p.dtype, [&](auto type) { move_rows(SumTokens<decltype(type)>{p}); });
}

}  // namespace moe::cpu
