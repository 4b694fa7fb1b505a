#include <algorithm>
#include <vector>

#include "cpu/floats.h"
#include "cpu/parallel.h"
#include "cpu/scores.h"
#include "ops/route.h"

namespace moe::cpu {
namespace {

// Takes the best key out of the choice, the first of equals.
int take_best(std::vector<uint32_t>& keys) {
  const auto best = std::max_element(keys.begin(), keys.end());
  *best = kExcluded;
  return best - keys.begin();
}

void route_token(const RouteParams& p, int64_t token) {
  const std::vector<float> scores = scores_of(p, token);
  const auto biased = [&](int expert) { return scores[expert] + (p.bias ? p.bias[expert] : 0); };

  const int size = p.experts / p.groups;
  std::vector<uint32_t> group_keys(p.groups), keys(p.experts, kExcluded);
  for (int group = 0; group < p.groups; ++group) {
    BestTwo best;
    for (int i = 0; i < size; ++i) best.add(biased(group * size + i));
    group_keys[group] = rank_key(best.score(size));
  }
  for (int kept = 0; kept < p.kept_groups; ++kept) {
    const int first = take_best(group_keys) * size;
    for (int expert = first; expert < first + size; ++expert)
      keys[expert] = rank_key(biased(expert));
  }

  int32_t* const ids = p.ids + token * p.top_k;
  float sum = 0;
  for (int i = 0; i < p.top_k; ++i) sum += scores[ids[i] = take_best(keys)];
  for (int i = 0; i < p.top_k; ++i) p.weights[token * p.top_k + i] = p.weight(scores[ids[i]], sum);
}

}  // namespace

void router_logits(const RouterLogitsParams& p) {
  const std::vector<float> weight = widen(p.weight, p.weight_dtype, 0, p.experts * p.hidden);
  parallel_for(p.tokens, 8, [&](int64_t begin, int64_t end) {
    const std::vector<float> x = widen(p.x, p.x_dtype, begin * p.hidden, (end - begin) * p.hidden);
    for (int expert = 0; expert < p.experts; ++expert)
      for (int64_t token = begin; token < end; ++token)
        p.logits[token * p.experts + expert] =
            dot(&x[(token - begin) * p.hidden], &weight[expert * p.hidden], p.hidden) +
            (p.bias ? p.bias[expert] : 0);
  });
}

void route(const RouteParams& p) {
  parallel_for(p.tokens, 256, [&](int64_t begin, int64_t end) {
    for (int64_t token = begin; token < end; ++token) route_token(p, token);
  });
}

}  // namespace moe::cpu
