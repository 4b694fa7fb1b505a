// A router's scores, from its logits.
#pragma once

#include "cpu/floats.h"
#include "ops/route.h"

namespace moe::cpu {

inline std::vector<float> scores_of(const RouteParams& p, int64_t token) {
  std::vector<float> x = widen(p.logits, p.dtype, token * p.experts, p.experts);
  if (p.scoring == Scoring::kSigmoid) {
    for (float& value : x) value = 1 / (1 + std::exp(-value));
  } else if (p.scoring == Scoring::kSqrtSoftplus) {
    for (float& value : x) value = sqrt_softplus(value);
  } else {
    const float largest = *std::max_element(x.begin(), x.end());
    double sum = 0;
    for (float& value : x) sum += value = std::exp(value - largest);
    for (float& value : x) value /= sum;
  }
  return x;
}

}  // namespace moe::cpu
