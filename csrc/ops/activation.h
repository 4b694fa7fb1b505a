// What an expert does between its two projections, in float32.
#pragma once

#include "common/numbers.h"

namespace moe {

// x * sigmoid(z)
MOE_INLINE float times_sigmoid(float x, float z) {
#ifdef __CUDA_ARCH__
  float power, sigmoid;  // flushing subnormals saves three instructions on each
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(z * -1.44269504f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(sigmoid) : "f"(1 + power));
  return x * sigmoid;
#else
  return x / (1 + std::exp(-z));
#endif
}

MOE_INLINE float silu(float x) { return times_sigmoid(x, x); }

struct Activation {
  enum Kind { kSilu, kGelu, kGeluTanh, kClampedSwiglu, kSwigluOai, kSquaredRelu };

  Kind kind;
  float limit;  // of the two kinds that clamp, which always have a gate

  // An expert without a gate passes (up, 1). NaN comes out as NaN. In an unrolled loop, call this
  // on an Activation whose kind is a constant: the switch then folds away.
  MOE_INLINE float operator()(float gate, float up) const {
    switch (kind) {
      case kGelu:
        return 0.5f * gate * (1 + erff(0.70710678f * gate)) * up;
      case kGeluTanh:  // (1 + tanh(z)) / 2 is sigmoid(2z)
        return times_sigmoid(gate, gate * (1.59576912f + 0.07135482f * gate * gate)) * up;
      case kClampedSwiglu:
        return silu(min(gate, limit)) * clamp(up, -limit, limit);
      case kSwigluOai:
        gate = min(gate, limit);
        return times_sigmoid(gate, 1.702f * gate) * (clamp(up, -limit, limit) + 1);
      case kSquaredRelu:
        gate = max(gate, 0.f);
        return gate * gate * up;
      default:
        return silu(gate) * up;
    }
  }
};

}  // namespace moe
