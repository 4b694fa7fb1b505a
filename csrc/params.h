// What the binding hands to an operator's CPU or CUDA kernels. It has checked all of it: arrays are
// dense and 16-byte aligned, sizes are within the limits below, and there is work to do.
#pragma once

#include "format/repack.h"
#include "format/rows.h"

#define MOE_EXPORT __attribute__((visibility("default")))

namespace moe {

constexpr int kMaxExperts = 1024;  // routed ones
constexpr int kMaxSharedExperts = 32;
constexpr int kMaxTopK = 32;
constexpr int kMaxExpertGroups = 32;
constexpr int kMaxWidth = 1 << 20;  // H, I, N and K
constexpr int kMaxRows = 1 << 30;   // in a buffer of groups, of which there are kMaxExperts at most

struct GlobalScaleParams {
  const void* x;  // [matrices, size]
  DType dtype;
  int64_t matrices, size;
  float given;    // if positive, the result, whatever x holds
  float* scales;  // [matrices]
};

// Serves both directions.
struct QuantizeParams {
  void* x;  // [matrices, rows, k]
  DType dtype;
  BlockCodes* codes;  // [matrices, rows, k / 16]
  uint8_t* scales;    // the same
  GlobalScale global;
  int64_t matrices, rows, k;

  MOE_INLINE int64_t blocks() const { return matrices * rows * (k / kBlockSize); }
  MOE_INLINE float global_of(int64_t block) const {
    const int64_t row = block / (k / kBlockSize);
    return global.at(row / rows, row % rows);
  }
};

struct RouterLogitsParams {
  const void* x;       // [tokens, hidden]
  const void* weight;  // [experts, hidden]
  DType x_dtype, weight_dtype;
  const float* bias;  // [experts], or null
  float* logits;      // [tokens, experts]
  int64_t tokens;
  int experts, hidden;
};

enum class Scoring { kSoftmax, kSigmoid, kSqrtSoftplus };

struct RouteParams {
  const void* logits;  // [tokens, experts]
  DType dtype;
  const float* bias;  // [experts], or null
  int32_t* ids;       // [tokens, top_k]
  float* weights;     // the same
  int64_t tokens;
  int experts, top_k, groups, kept_groups;
  Scoring scoring;
  bool renormalize;
  float scaling;

  // The weight of a chosen expert, given the sum of the chosen scores.
  MOE_INLINE float weight(float score, float sum) const {
    return (renormalize ? score / (sum + 1e-20f) : score) * scaling;
  }
};

// Beyond 20, softplus(x) is x in float32, long before exp overflows.
MOE_INLINE float sqrt_softplus(float x) { return sqrtf(x > 20 ? x : log1pf(expf(x))); }

// Orders scores as unsigned integers. NaN ranks last, yet above kOutOfRace, so a row of NaN still
// gets distinct ids.
constexpr uint32_t kOutOfRace = 0;
MOE_INLINE uint32_t rank_key(float score) {
  if (score != score) return kOutOfRace + 1;
  const uint32_t bits = bit_cast<uint32_t>(score + 0.f);  // -0 becomes 0
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

// A group of experts is ranked by the sum of its two best scores. NaN is passed over.
struct BestTwo {
  float first = -INFINITY, second = -INFINITY;

  MOE_INLINE void add(float score) {
    second = greater(second, lesser(score, first));
    first = greater(first, score);
  }
  MOE_INLINE float score(int group_size) const { return group_size > 1 ? first + second : first; }
};

// A token has `fan_out` routes: its top-k choices, then every shared expert.
struct Routes {
  const void* ids;       // [tokens, top_k]
  const float* weights;  // the same
  bool wide_ids;         // int64 rather than int32
  int top_k;
  int routed, shared;  // how many experts of each kind; the shared ones come last in the pack
  int64_t expert_offset;
  const float* shared_weights;  // [tokens], or null for 1
  // weight() multiplies the expert's input and not its output: so before the biases are added, and
  // in float32 before W4A4 rounds that input.
  bool weigh_inputs;

  MOE_INLINE int fan_out() const { return top_k + shared; }
  MOE_INLINE int experts() const { return routed + shared; }

  MOE_INLINE int64_t id(int64_t at) const {
    return wide_ids ? static_cast<const int64_t*>(ids)[at] : static_cast<const int32_t*>(ids)[at];
  }

  // The index in the pack, or -1 if the expert is not here.
  MOE_INLINE int local(int64_t id) const {
    const uint64_t index = static_cast<uint64_t>(id) - expert_offset;
    return index < static_cast<uint64_t>(routed) ? static_cast<int>(index) : -1;
  }

  MOE_INLINE int expert(int64_t token, int choice) const {
    return choice < top_k ? local(id(token * top_k + choice)) : routed + choice - top_k;
  }

  MOE_INLINE float weight(int64_t token, int choice) const {
    if (choice < top_k) return weights[token * top_k + choice];
    return shared_weights ? shared_weights[token] : 1;
  }
};

// A layer's experts. Each of the three projections is, in float32,
//
//   (input . weights) * global scale * input scale + bias
//
// Under W4A4 the input is first replaced by its BlockRounding::value()s, with 1 / input scale.
struct Experts {
  int hidden, intermediate;
  bool gated;
  const packed::Unit* gate_up;  // up alone, if not gated
  const packed::Unit* down;
  GlobalScale gate_scale, up_scale, down_scale;
  Activation activation;
  const float *gate_bias, *up_bias;  // [experts, intermediate]; each may be null
  const float* down_bias;            // [experts, hidden], or null
  // [experts] each, or both null for W4A16. They and their reciprocals are positive and normal.
  const float *up_input_scale, *down_input_scale;
  // All of a token's routes round it alike: up_input_scale holds one value throughout, and
  // Routes::weigh_inputs is off.
  bool same_input;

  MOE_INLINE int gate_up_rows() const { return gated ? 2 * intermediate : intermediate; }
  MOE_INLINE bool w4a4() const { return up_input_scale != nullptr; }
};

struct MoeParams : Experts {
  const void* x;  // [tokens, hidden]
  void* out;      // the same
  DType dtype;
  int64_t tokens;
  Routes routes;
};

// Group g goes through expert g, unweighted. Rows past a mask are neither used nor written.
struct MaskedMoeParams : Experts {
  const void* x;  // [groups.size, groups.capacity, hidden]
  void* out;      // the same
  DType dtype;
  Groups groups;  // masked
};

// out[row] = (x[row] . weight[group of the row]) * scale * x_scale[row] + bias, in float32.
//
// Rows past a mask are neither used nor written. Those left over by contiguous groups become zeros.
struct GroupedGemmParams {
  const void* x;  // [groups.total_rows(), k]
  void* out;      // [groups.total_rows(), n]
  DType dtype;
  Groups groups;
  int n, k;
  const packed::Unit* weight;  // [groups.size, panels, units]
  GlobalScale scale;
  const void* bias;  // [groups.size, n], or null
  DType bias_dtype;
  // [groups.total_rows()], or null: the global scale of an x that came as NVFP4, row by row. Like
  // x, the previous kernel may have written it.
  const float* x_scale;

  MOE_INLINE float bias_at(int64_t group, int column) const {
    return bias ? load_float(bias, bias_dtype, group * n + column) : 0;
  }
};

}  // namespace moe
