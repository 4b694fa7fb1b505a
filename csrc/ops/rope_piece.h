// The unit of RoPE's work, written once for host and device.
//
// A token's heads form groups of four, and a head is cut into pieces of 16 bytes. One thread takes
// the same piece of each head of a group: it has four loads in flight, and reads the table once.
// DeepSeek-V3's query, in 16 bits:
//
//   piece      0 ... 15 | 16       17       ... 23
//   adjacent   copied   | abababab abababab ... abababab
//   halves     copied   | aaaa aaaa ... aaaa | bbbb bbbb ... bbbb
//
// A piece is two runs of channels, side by side or half the rotary part apart. Either way,
// neighbouring threads touch neighbouring bytes, so each access of a warp covers whole sectors.
// Heads that are not aligned for this are cut into pieces of a single pair.
#pragma once

#include <initializer_list>

#include "common/arithmetic.h"
#include "ops/rope.h"

namespace moe::rope {

constexpr int kGroupHeads = 4;
constexpr int kPieceBytes = 16;

// Those of x come first. No group has heads of both tensors.
MOE_INLINE uint32_t groups_of(const RopeHeads& heads) {
  return ceil_div<uint32_t>(heads.count, kGroupHeads);
}
MOE_INLINE uint32_t groups_of(const RopeParams& p) {
  return p.tokens * (groups_of(p.x) + groups_of(p.key));
}

template <typename T, int kCount>
struct Values {
  T at[kCount];
};

// Values in transit. Held as 16-bit fields, they would each take a register, and to unpack one load
// would hold up the next.
template <typename T, int kCount>
struct alignas(kCount * sizeof(T)) Bits {
  using Word = std::conditional_t<kCount == 1, T, uint32_t>;
  Word words[kCount * sizeof(T) / sizeof(Word)];

  static MOE_INLINE Bits load(const T* from) {
#ifdef __CUDA_ARCH__
    return *reinterpret_cast<const Bits*>(from);
#else
    Bits bits;
    memcpy(&bits, from, sizeof(bits));
    return bits;
#endif
  }

  MOE_INLINE void store(T* to) const {
#ifdef __CUDA_ARCH__
    *reinterpret_cast<Bits*>(to) = *this;
#else
    memcpy(to, this, sizeof(*this));
#endif
  }

  MOE_INLINE T operator[](int i) const { return bit_cast<Values<T, kCount>>(*this).at[i]; }
};

template <RopeForm kForm, typename T, typename Table, int kPairs>
class Piece {
 public:
  static constexpr bool kInPlace = kForm != RopeForm::kForward && kForm != RopeForm::kBackward;
  static constexpr bool kReadsHalves = kForm == RopeForm::kBackward || kForm == RopeForm::kNeox;
  static constexpr bool kWritesHalves =
      kForm != RopeForm::kBackward && kForm != RopeForm::kInterleaved;
  // If so, all the pieces of a head must be loaded before any is stored.
  static constexpr bool kOverwritesOthers = kInPlace && kReadsHalves != kWritesHalves;

  static MOE_INLINE int pieces_of_head(const RopeParams& p) {
    return copied_pieces(p) + p.rotary / (2 * kPairs);
  }

  // Copied and rotary pieces differ here in their addresses alone. Were they loaded in two
  // branches, a warp with both kinds would wait for memory twice.
  MOE_INLINE void load(const RopeParams& p, uint32_t group, int piece) {
    const uint32_t x_groups = groups_of(p.x), token_groups = x_groups + groups_of(p.key);
    const uint32_t token = group / token_groups, in_token = group % token_groups;
    const bool of_key = kInPlace && in_token >= x_groups;
    const RopeHeads heads = of_key ? RopeHeads(p.key) : RopeHeads(p.x);
    const int head = (in_token - (of_key ? x_groups : 0)) * kGroupHeads;
    const int64_t start = token * heads.token_stride + int64_t{head} * heads.head_stride;
    const int64_t position = position_of(p, token);
    to_ = static_cast<T*>(heads.to) + start;
    head_stride_ = heads.head_stride;
    heads_ = heads.count - head;

    const int pair = (piece - copied_pieces(p)) * kPairs;
    is_copied_ = !kInPlace && pair < 0;
    // Of an odd number of copied channels, the last is both runs of its piece.
    const Runs copied{2 * kPairs * piece, min(2 * kPairs * piece + kPairs, p.copied - 1)};
    const Runs source = is_copied_ ? copied : rotary_runs<kReadsHalves>(p, pair);
    target_ = is_copied_ ? copied : rotary_runs<kWritesHalves>(p, pair);

    const T* from = static_cast<const T*>(heads.from) + start;
    for (int i = 0; i < kGroupHeads; ++i)
      if (i < heads_) data_[i] = read<kReadsHalves>(from + i * head_stride_, source);

    if (position < 0 || position >= p.table_rows) heads_ = 0;
    if (is_copied_ || heads_ == 0) return;
    const int64_t entry = position * p.rotary + pair;
    for (int half = 0; half < 2; ++half) {
      const int offset = kInPlace ? 0 : half * (p.rotary / 2);
      cos_[half] = Entries::load(static_cast<const Table*>(p.cos) + entry + offset);
      sin_[half] = Entries::load(static_cast<const Table*>(p.sin) + entry + offset);
    }
  }

  // Does nothing unless `load` came first.
  MOE_INLINE void store() const {
    if (is_copied_) {
      for (int i = 0; i < kGroupHeads; ++i)
        if (i < heads_) write<false>(to_ + i * head_stride_, data_[i]);
    } else {
      for (int i = 0; i < kGroupHeads; ++i)
        if (i < heads_) write<kWritesHalves>(to_ + i * head_stride_, rotated(data_[i]));
    }
  }

 private:
  using Run = Bits<T, kPairs>;
  using Data = Bits<T, 2 * kPairs>;
  using Entries = Bits<Table, kPairs>;
  // Paddle's operator rounds each product and each sum. Serving rounds once, at the end.
  using Math = std::conditional_t<kInPlace, float, T>;

  struct Runs {
    int first, second;  // the channels where they begin
  };

  static MOE_INLINE int copied_pieces(const RopeParams& p) {
    return kInPlace ? 0 : ceil_div(p.copied, 2 * kPairs);
  }

  static MOE_INLINE int64_t position_of(const RopeParams& p, uint32_t token) {
    if constexpr (!kInPlace) return token % static_cast<uint32_t>(p.table_rows);
    return p.int64_positions ? static_cast<const int64_t*>(p.positions)[token]
                             : static_cast<const int32_t*>(p.positions)[token];
  }

  template <bool kHalves>
  static MOE_INLINE Runs rotary_runs(const RopeParams& p, int pair) {
    const int first = p.copied + (kHalves ? pair : 2 * pair);
    return {first, first + (kHalves ? p.rotary / 2 : kPairs)};
  }

  // Where a pair's first (0) or second (1) value lies in a piece's data.
  static MOE_INLINE int slot(bool halves, int pair, int member) {
    return halves ? member * kPairs + pair : 2 * pair + member;
  }

  template <bool kHalves>
  static MOE_INLINE Data read(const T* head, Runs runs) {
    if constexpr (!kHalves && kPairs > 1) return Data::load(head + runs.first);
    const Values<Run, 2> both{{Run::load(head + runs.first), Run::load(head + runs.second)}};
    return bit_cast<Data>(both);
  }

  template <bool kHalves>
  MOE_INLINE void write(T* head, Data data) const {
    if constexpr (!kHalves && kPairs > 1) return data.store(head + target_.first);
    const auto both = bit_cast<Values<Run, 2>>(data);
    both.at[0].store(head + target_.first);
    both.at[1].store(head + target_.second);
  }

  MOE_INLINE Data rotated(Data data) const {
    using namespace arithmetic;
    Values<T, 2 * kPairs> result;
    for (int i = 0; i < kPairs; ++i) {
      const Math minus_sin = negated(convert<Math>(sin_[0][i])), sin = convert<Math>(sin_[1][i]);
      for (int member = 0; member < 2; ++member) {
        const Math own = convert<Math>(data[slot(kReadsHalves, i, member)]);
        const Math other = convert<Math>(data[slot(kReadsHalves, i, 1 - member)]);
        // The matrix is [cos0, -sin0; sin1, cos1], and the backward pass takes its transpose.
        const Math diagonal = convert<Math>(cos_[member][i]);
        const Math across = (member == 0) != (kForm == RopeForm::kBackward) ? minus_sin : sin;
        result.at[slot(kWritesHalves, i, member)] =
            convert<T>(sum(product(own, diagonal), product(other, across)));
      }
    }
    return bit_cast<Data>(result);
  }

  Data data_[kGroupHeads];
  Entries cos_[2], sin_[2];  // for the first and the second value of each pair
  T* to_;
  Runs target_;
  int head_stride_;
  int heads_ = 0;  // from the group's first to the tensor's last
  bool is_copied_ = false;
};

template <typename T>
bool has_whole_pieces(const RopeParams& p) {
  uint64_t bytes = (p.copied | p.rotary) * sizeof(T);
  for (const RopeHeads& heads : {p.x, p.key}) {
    bytes |= reinterpret_cast<uintptr_t>(heads.from) | reinterpret_cast<uintptr_t>(heads.to);
    bytes |= (heads.token_stride | heads.head_stride) * sizeof(T);
  }
  return bytes % kPieceBytes == 0;
}

template <RopeForm kForm, typename Body>
void with_piece_of(const RopeParams& p, Body body) {
  with_type(p.dtype, [&](auto type) {
    using T = decltype(type);
    const auto with_table = [&](auto table) {
      if (has_whole_pieces<T>(p))
        return body(Piece<kForm, T, decltype(table), kPieceBytes / 2 / sizeof(T)>{});
      body(Piece<kForm, T, decltype(table), 1>{});
    };
    if constexpr (Piece<kForm, T, T, 1>::kInPlace)
      if (p.table_dtype == DType::kFloat32) return with_table(float{});
    with_table(type);
  });
}

// Calls `body` with a value of the Piece type that serves `p`.
template <typename Body>
void with_piece(const RopeParams& p, Body body) {
  switch (p.form) {
    case RopeForm::kForward:
      return with_piece_of<RopeForm::kForward>(p, body);
    case RopeForm::kBackward:
      return with_piece_of<RopeForm::kBackward>(p, body);
    case RopeForm::kNeox:
      return with_piece_of<RopeForm::kNeox>(p, body);
    case RopeForm::kInterleaved:
      return with_piece_of<RopeForm::kInterleaved>(p, body);
    case RopeForm::kInterleavedToHalves:
      return with_piece_of<RopeForm::kInterleavedToHalves>(p, body);
  }
}

}  // namespace moe::rope
