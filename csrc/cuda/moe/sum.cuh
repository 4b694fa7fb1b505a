// The weighted sum of a token's expert outputs, in float32 and in the order of its routes.
#pragma once

#include "cuda/gemm/problem.h"
#include "cuda/ptx.cuh"

namespace moe::cuda {

using gemm::kStripColumns;
constexpr int kSumVector = kStripColumns / kWarpSize;  // columns a thread

// One warp's part in the sum: every `sum_parts`-th strip of one token's columns.
class TokenSum {
 public:
  TokenSum() = default;

  // Needs slot_of(token, choice), which is -1 for an expert elsewhere, but not yet the products.
  template <typename SlotOf>
  MOE_DEVICE TokenSum(const gemm::Routing& routing, uint32_t task, SlotOf slot_of)
      : token_(task / routing.sum_parts), part_(task % routing.sum_parts) {
    static_assert(kMaxTopK + kMaxSharedExperts <= 2 * kWarpSize);
    const int fan_out = routing.routes.fan_out();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (token_ >= routing.tokens || i * kWarpSize >= fan_out) break;
      const int choice = lesser(i * kWarpSize + lane_id(), fan_out - 1);
      const float weight = routing.routes.weigh_inputs
                               ? 1
                               : routing.routes.weight(routing.first_token + token_, choice);
      const int slot = slot_of(token_, choice);
      // The weight of a route that leads nowhere may be anything, NaN too.
      if (slot >= 0 && i * kWarpSize + lane_id() < fan_out) slots_[i] = slot, weights_[i] = weight;
    }
  }

  // kPoll waits for products that are still blank.
  template <bool kPoll, typename T>
  MOE_DEVICE void run(const gemm::Routing& routing, const T* products, int hidden) const {
    constexpr int kInFlight = 8;
    struct alignas(16) Vector {
      T values[kSumVector];
    };
    if (token_ >= routing.tokens) return;
    T* const out = static_cast<T*>(routing.out) + (routing.first_token + token_) * hidden;
#pragma unroll 1
    for (int strip = part_; strip * kStripColumns < hidden; strip += routing.sum_parts) {
      const int column = strip * kStripColumns + lane_id() * kSumVector;
      const char* const from = reinterpret_cast<const char*>(products + column);
      float total[kSumVector] = {};
#pragma unroll 1
      for (int choice = 0; choice < routing.routes.fan_out(); choice += kInFlight) {
        const int slots = choice < kWarpSize ? slots_[0] : slots_[1];
        const float weights = choice < kWarpSize ? weights_[0] : weights_[1];
        uint4 loaded[kInFlight];
        do {
#pragma unroll
          for (int i = 0; i < kInFlight; ++i) {
            const int slot = __shfl_sync(kAllLanes, slots, choice + i);
            const uint4* const at =
                reinterpret_cast<const uint4*>(ptx::row_at(from, slot, hidden * sizeof(T)));
            const bool wanted = slot >= 0 && column < hidden;
            loaded[i] = kPoll ? ptx::load_relaxed_if(wanted, at) : wanted ? __ldcs(at) : uint4{};
          }
        } while (kPoll && any_blank_in_warp(loaded));
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const float weight = __shfl_sync(kAllLanes, weights, choice + i);
          const Vector product = bit_cast<Vector>(loaded[i]);
#pragma unroll
          for (int j = 0; j < kSumVector; ++j) total[j] += weight * to_float(product.values[j]);
        }
      }
      if (column < hidden)
        *reinterpret_cast<uint4*>(out + column) = {
            ptx::round_pair<T>(total[0], total[1]), ptx::round_pair<T>(total[2], total[3]),
            ptx::round_pair<T>(total[4], total[5]), ptx::round_pair<T>(total[6], total[7])};
    }
  }

 private:
  int token_, part_;
  int slots_[2] = {-1, -1};  // lane l holds choices l and l + 32
  float weights_[2] = {};
};

}  // namespace moe::cuda
