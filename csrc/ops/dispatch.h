// Expert parallelism's dispatch and combine, around its two all-to-alls. For host and device.
//
// A token travels to each rank that holds any of its experts as one message:
//
//   [ hidden values | top_k int32 ids | top_k float32 weights | up to a multiple of 16 bytes ]
//
// The ids count from that rank's first expert, and are -1 for the experts of other ranks. A message
// whose ids are all -1 is padding, and the rest of it is neither written nor read. A rank that
// has refused its own arguments sends messages whose ids are kRefusalId.
//
// Apart from the sort, a kernel takes each row in two steps: link() finds the row of the other
// buffer, the slot, that each choice stands for, and move() then carries 16 bytes across.
#pragma once

#include <cassert>
#include <stdexcept>

#include "common/arithmetic.h"
#include "common/limits.h"

namespace moe {

constexpr int kMaxRanks = 512;
constexpr int32_t kRefusalId = -2;

// The sender has raised and will make no further call, so the receiver would wait for ever. A
// device-side assert is the only error that reaches a host which does not wait for the device.
MOE_INLINE void fail_on_refusal() {
  constexpr const char* kMessage =
      "another rank of ep_group refused its arguments, such as more tokens than the decode "
      "capacity: see its error";
#ifdef __CUDA_ARCH__
  __assert_fail(kMessage, __FILE__, __LINE__, "paddle_moe_ops");
#else
  throw std::runtime_error(kMessage);
#endif
}

struct alignas(16) Chunk {
  uint32_t words[4];
};

// The chunks that follow a message's values.
MOE_INLINE constexpr int route_chunks(int top_k) { return ceil_div(2 * top_k, 4); }

// Each row's top-k experts. A bin holds consecutive experts; the first bins may hold one more.
// A bin is a rank for the sender, and a single expert for the receiver.
struct Choices {
  const void* ids;
  const void* weights;
  int64_t stride;  // of both, from row to row
  bool int64_ids;  // int64 rather than int32
  int top_k, experts, bins;
  DType weights_dtype = DType::kFloat32;

  // -1 for an id that is out of range.
  MOE_INLINE int expert(int64_t row, int choice) const {
    const int64_t at = row * stride + choice;
    const int64_t id =
        int64_ids ? static_cast<const int64_t*>(ids)[at] : static_cast<const int32_t*>(ids)[at];
    return id >= 0 && id < experts ? static_cast<int>(id) : -1;
  }
  MOE_INLINE float weight(int64_t row, int choice) const {
    return load_float(weights, weights_dtype, row * stride + choice);
  }

  struct Run {
    int begin, end;
    MOE_INLINE bool holds(int expert) const { return begin <= expert && expert < end; }
  };
  MOE_INLINE Run run(int bin) const {
    const int each = experts / bins, extra = experts % bins;
    return {bin * each + min(bin, extra), (bin + 1) * each + min(bin + 1, extra)};
  }
  MOE_INLINE int bin_of(int expert) const {
    const int each = experts / bins, extra = experts % bins;
    return expert < extra * (each + 1) ? expert / (each + 1) : (expert - extra) / each;
  }

  // Bit j says whether choice j is in the run.
  MOE_INLINE uint32_t within(int64_t row, Run run) const {
    static_assert(kMaxTopK <= 32);
    uint32_t found = 0;
    for (int j = 0; j < top_k; ++j) found |= uint32_t{run.holds(expert(row, j))} << j;
    return found;
  }

  // A row is copied once for each run: by the first of its choices there, which "leads".
  MOE_INLINE bool leads(int64_t row, int choice, Run run) const {
    const uint32_t found = within(row, run);
    return (found & (0 - found)) == 1u << choice;
  }
};

// Numbers the rows that visit each bin, in their own order.
struct SortTokensParams {
  Choices choices;
  int rows;
  int32_t* positions;  // [rows, top_k]: the row's number in that choice's bin, or -1
  int32_t* counts;     // [bins]

  // `found` is Choices::within the bin. The ids that belong to no bin are left to the first.
  MOE_INLINE void record(int64_t row, int bin, uint32_t found, int position) const {
    for (int j = 0; j < choices.top_k; ++j) {
      if (found >> j & 1)
        positions[row * choices.top_k + j] = position;
      else if (bin == 0 && choices.expert(row, j) < 0)
        positions[row * choices.top_k + j] = -1;
    }
  }
};

struct Link {
  int slot;  // or -1
  float weight;

  static MOE_INLINE Link to(int slot) { return {slot, 1}; }
  static MOE_INLINE Link none() { return to(-1); }
};

// Copies rows to their slots.
struct Scatter {
  const Chunk* from;
  Chunk* to;
  int from_stride, to_stride;
  int rows, chunks, top_k;

  MOE_INLINE void move(int64_t row, const Link* links, int chunk) const {
    const Chunk value = from[row * from_stride + chunk];
    for (int j = 0; j < top_k; ++j)
      if (const int64_t slot = links[j].slot; slot >= 0) to[slot * to_stride + chunk] = value;
  }
  MOE_INLINE bool writes_unlinked() const { return false; }
};

// Tokens to messages, rank by rank. After the tokens comes one more row of work for each rank,
// which marks its padding.
struct PackTokensParams : Scatter {
  Choices choices;
  int tokens;
  const int32_t *positions, *counts;  // from the sort
  int32_t* slots;                     // [tokens, top_k]: the message of a leading choice, else -1
  int starts[kMaxRanks + 1];          // each rank's first message

  MOE_INLINE int32_t* ids_of(int64_t message) const {
    return reinterpret_cast<int32_t*>(to + message * to_stride + chunks);
  }

  MOE_INLINE Link link(int64_t row, int choice) const {
    if (row < tokens) return Link::to(slots[row * top_k + choice] = address(row, choice));
    const int rank = row - tokens;
    for (int64_t i = int64_t{starts[rank]} + max(counts[rank], 0); i < starts[rank + 1]; ++i)
      ids_of(i)[choice] = -1;
    return Link::none();
  }

  // Writes the routes of the message that this choice leads, if it leads one.
  MOE_INLINE int address(int64_t token, int choice) const {
    const int chosen = choices.expert(token, choice);
    if (chosen < 0) return -1;
    const int rank = choices.bin_of(chosen), position = positions[token * top_k + choice];
    const Choices::Run run = choices.run(rank);
    const bool fits = position >= 0 && position < starts[rank + 1] - starts[rank];
    if (!fits || !choices.leads(token, choice, run)) return -1;
    int32_t* const ids = ids_of(starts[rank] + position);
    for (int j = 0; j < top_k; ++j) {
      const int expert = choices.expert(token, j);
      ids[j] = run.holds(expert) ? expert - run.begin : -1;
      reinterpret_cast<float*>(ids + top_k)[j] = choices.weight(token, j);
    }
    return starts[rank] + position;
  }
};

// Messages to the operands of an MoE. With `positions` it is the masked one: there is a slab of
// `rows` slots for each expert, and a repeated id takes a single slot, so no slab can overflow.
struct UnpackTokensParams : Scatter {
  Choices choices;           // in the messages
  const int32_t* positions;  // from a sort by expert, or null
  int32_t* indices;          // [rows, top_k]: slots if there are slabs, else ids; -1 for neither
  float* weights;            // the same

  MOE_INLINE Link link(int64_t row, int choice) const {
    const int64_t at = row * top_k + choice;
    const int expert = choices.expert(row, choice);
    indices[at] = expert;
    weights[at] = expert < 0 ? 0 : choices.weight(row, choice);
    if (choice == 0 && static_cast<const int32_t*>(choices.ids)[row * choices.stride] == kRefusalId)
      fail_on_refusal();
    if (expert < 0) return Link::none();
    if (!positions) return Link::to(choices.leads(row, choice, {0, choices.experts}) ? row : -1);
    const int slot = indices[at] = expert * rows + positions[at];
    return Link::to(choices.leads(row, choice, {expert, expert + 1}) ? slot : -1);
  }
};

// out[row] = addend[row] + the sum of weight * parts[slot], in float32 and in the order of the
// choices. Host and device give the same bits.
struct SumTokensParams {
  const Chunk* parts;    // [capacity, chunks]
  const int32_t* slots;  // [rows, top_k]; one that is out of range adds nothing
  const float* weights;  // the same, or null for 1
  const Chunk* addend;   // [rows, chunks], or null
  Chunk* out;            // the same
  DType dtype;
  int capacity, rows, chunks, top_k;
  bool skip_padding;  // leave a row unwritten if it has no slot

  MOE_INLINE Link link(int64_t row, int choice) const {
    const int slot = slots[row * top_k + choice];
    if (slot < 0 || slot >= capacity) return Link::none();
    return {slot, weights ? weights[row * top_k + choice] : 1};
  }
  MOE_INLINE bool writes_unlinked() const { return !skip_padding; }
};

template <typename T>
struct SumTokens : SumTokensParams {
  static constexpr int kValues = sizeof(Chunk) / sizeof(T);
  static constexpr int kInFlight = 8;  // loads, before the first of them is needed
  static_assert(kMaxTopK % kInFlight == 0);
  struct Values {
    T at[kValues];
  };

  static MOE_INLINE void add(float* total, float weight, const Chunk chunk) {
    const Values values = bit_cast<Values>(chunk);
    for (int i = 0; i < kValues; ++i)
      total[i] = arithmetic::sum(total[i], arithmetic::product(weight, to_float(values.at[i])));
  }

  // There are kMaxTopK links, and those past top_k have no slot.
  MOE_INLINE void move(int64_t row, const Link* links, int chunk) const {
    float total[kValues] = {};
    if (addend) add(total, 1, addend[row * chunks + chunk]);
    for (const Link* batch = links; batch < links + top_k; batch += kInFlight) {
      Chunk loaded[kInFlight] = {};
      for (int j = 0; j < kInFlight; ++j)
        if (const int64_t slot = batch[j].slot; slot >= 0) loaded[j] = parts[slot * chunks + chunk];
      for (int j = 0; j < kInFlight; ++j)
        if (batch[j].slot >= 0) add(total, batch[j].weight, loaded[j]);
    }
    Values values;
    for (int i = 0; i < kValues; ++i) values.at[i] = arithmetic::rounded<T>(total[i]);
    out[row * chunks + chunk] = bit_cast<Chunk>(values);
  }
};

namespace cpu {
MOE_EXPORT void sort_tokens(const SortTokensParams& p);
MOE_EXPORT void pack_tokens(const PackTokensParams& p);
MOE_EXPORT void unpack_tokens(const UnpackTokensParams& p);
MOE_EXPORT void sum_tokens(const SumTokensParams& p);
}  // namespace cpu

namespace cuda {
MOE_EXPORT void sort_tokens(const SortTokensParams& p, Stream stream);
MOE_EXPORT void pack_tokens(const PackTokensParams& p, Stream stream);
MOE_EXPORT void unpack_tokens(const UnpackTokensParams& p, Stream stream);
MOE_EXPORT void sum_tokens(const SumTokensParams& p, Stream stream);
}  // namespace cuda

}  // namespace moe
