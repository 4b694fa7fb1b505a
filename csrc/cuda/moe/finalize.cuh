// The finalize: the weighted sum of a token's expert outputs, in float32 and in the order of its
// routes. Those outputs, the *products*, are the second GEMM's results, one row for each slot.
#pragma once

#include "cuda/gemm/gemm.h"
#include "cuda/moe/routing.h"
#include "cuda/ptx/atomic.cuh"
#include "cuda/ptx/mma.cuh"

namespace moe::cuda {

constexpr int kFinalizeColumns = kStripColumns / kWarpSize;  // of one thread

// One warp's part: every `warps`-th strip of one token's columns.
class Finalize {
 public:
  Finalize() = default;

  // Needs slot_of(token, choice), which is -1 for an expert elsewhere, but not yet the products.
  template <typename SlotOf>
  MOE_DEVICE Finalize(const Routing& routing, int warps, uint32_t task, SlotOf slot_of)
      : token_(task / warps), first_strip_(task % warps) {
    static_assert(kMaxTopK + kMaxSharedExperts <= 2 * kWarpSize);
    const int fan_out = routing.routes.fan_out();
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (token_ >= routing.tokens || i * kWarpSize >= fan_out) break;
      const int choice = min(i * kWarpSize + lane_id(), fan_out - 1);
      const float weight = routing.routes.weigh_inputs
                               ? 1
                               : routing.routes.weight(routing.first_token + token_, choice);
      const int slot = slot_of(token_, choice);
      // The weight of a route that leads nowhere may be anything, NaN too.
      if (slot >= 0 && i * kWarpSize + lane_id() < fan_out) slots_[i] = slot, weights_[i] = weight;
    }
  }

  // kPoll waits for products that are still sentinels.
  template <typename T, bool kPoll>
  MOE_DEVICE void run(const Routing& routing, int warps, const Gemm& down) const {
    if (token_ >= routing.tokens) return;
    const int hidden = down.weights.n;
    const int64_t token = routing.first_token + token_;
#pragma unroll 1
    for (int strip = first_strip_; strip * kStripColumns < hidden; strip += warps) {
      const int column = strip * kStripColumns + lane_id() * kFinalizeColumns;
      const bool inside = column < hidden;
      const int64_t at = token * hidden + column;
      Sums shared;
      if (routing.shared_output && inside)
        shared.add<T>(routing.routes.shared_weight(token),
                      __ldcs(reinterpret_cast<const uint4*>(
                          static_cast<const T*>(routing.shared_output) + at)));
      const char* const products = static_cast<const char*>(down.out) + column * sizeof(T);
      Sums sums = add_products<T, kPoll>(shared, routing, down, products, inside);
      if constexpr (std::is_same_v<T, f16>)
        if (__any_sync(kAllLanes, !sums.is_finite()))
          sums = add_with_overflows(shared, routing, down, products, inside);
      if (inside) *reinterpret_cast<uint4*>(static_cast<T*>(routing.out) + at) = sums.rounded<T>();
    }
  }

 private:
  template <typename T>
  struct alignas(16) Vector {
    T values[kFinalizeColumns];
  };

  struct Sums {
    float of[kFinalizeColumns] = {};

    template <typename T>
    MOE_DEVICE void add(float weight, uint4 bits) {
      const Vector<T> vector = bit_cast<Vector<T>>(bits);
#pragma unroll
      for (int j = 0; j < kFinalizeColumns; ++j) of[j] += weight * to_float(vector.values[j]);
    }

    MOE_DEVICE bool is_finite() const {
      float all = 0;
#pragma unroll
      for (const float sum : of) all += sum;
      return isfinite(all);
    }

    template <typename T>
    MOE_DEVICE uint4 rounded() const {
      return {ptx::round_pair<T>(of[0], of[1]), ptx::round_pair<T>(of[2], of[3]),
              ptx::round_pair<T>(of[4], of[5]), ptx::round_pair<T>(of[6], of[7])};
    }
  };

  // Of route `first + i`, where the two lie in one run of 32.
  MOE_DEVICE int slot(int first, int i) const {
    return __shfl_sync(kAllLanes, first < kWarpSize ? slots_[0] : slots_[1], first + i);
  }
  MOE_DEVICE float weight(int first, int i) const {
    return __shfl_sync(kAllLanes, first < kWarpSize ? weights_[0] : weights_[1], first + i);
  }

  template <typename T, bool kPoll>
  MOE_DEVICE Sums add_products(Sums sums, const Routing& routing, const Gemm& down,
                               const char* products, bool inside) const {
    constexpr int kInFlight = 8;
#pragma unroll 1
    for (int first = 0; first < routing.routes.fan_out(); first += kInFlight) {
      uint4 loaded[kInFlight];
      do {
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const int row = slot(first, i);
          const auto* const at =
              reinterpret_cast<const uint4*>(ptx::row_at(products, row, down.out_pitch));
          const bool wanted = row >= 0 && inside;
          loaded[i] = kPoll ? ptx::load_relaxed_if(wanted, at) : wanted ? __ldcs(at) : uint4{};
        }
      } while (kPoll && ptx::any_sentinel(loaded));
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) sums.add<T>(weight(first, i), loaded[i]);
    }
    return sums;
  }

  // The same again, where an infinite product stands for one that store_overflow has scaled down.
  MOE_DEVICE Sums add_with_overflows(Sums sums, const Routing& routing, const Gemm& down,
                                     const char* products, bool inside) const {
    __threadfence();  // pairs with store_overflow's: the infinities have been seen
#pragma unroll 1
    for (int choice = 0; choice < routing.routes.fan_out(); ++choice) {
      const int row = slot(choice, 0);
      const char* const at = ptx::row_at(products, row, down.out_pitch);
      const auto load = [&](int64_t offset) {
        return bit_cast<Vector<f16>>(
            ptx::load_relaxed_if(row >= 0 && inside, reinterpret_cast<const uint4*>(at + offset)));
      };
      const Vector<f16> product = load(0), scaled = load(down.overflow_offset);
      const float factor = weight(choice, 0);
#pragma unroll
      for (int j = 0; j < kFinalizeColumns; ++j) {
        const float value = to_float(product.values[j]);
        sums.of[j] +=
            factor * (isinf(value) ? to_float(scaled.values[j]) * kOverflowDivisor : value);
      }
    }
    return sums;
  }

  int token_, first_strip_;
  int slots_[2] = {-1, -1};  // lane l holds choices l and l + 32
  float weights_[2] = {};
};

}  // namespace moe::cuda
