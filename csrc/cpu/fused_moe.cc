// The fused MoE on CPU. Everything between the input and the output stays float32.
#include <algorithm>
#include <vector>

#include "cpu/api.h"
#include "cpu/gemm.h"
#include "cpu/parallel.h"

namespace moe::cpu {
namespace {

constexpr int64_t kChunkFloats = 64 << 20;  // of scratch

// The routes of one chunk that go to one expert.
struct Group {
  int expert;
  std::vector<int> tokens;
  std::vector<float> weights;
  std::vector<float> activations;  // [tokens, intermediate]
};

std::vector<Group> group_routes(const MoeParams& p, int64_t first_token, int tokens) {
  std::vector<Group> all(p.routes.experts()), used;
  for (int token = 0; token < tokens; ++token) {
    for (int choice = 0; choice < p.routes.fan_out(); ++choice) {
      const int expert = p.routes.expert(first_token + token, choice);
      if (expert < 0) continue;
      all[expert].expert = expert;
      all[expert].tokens.push_back(token);
      all[expert].weights.push_back(p.routes.weight(first_token + token, choice));
    }
  }
  for (Group& group : all) {
    group.activations.resize(group.tokens.size() * p.intermediate);
    if (!group.tokens.empty()) used.push_back(std::move(group));
  }
  return used;
}

const packed::Unit* panel_of(const packed::Unit* stack, int64_t expert, int panel, int n, int k) {
  return stack + (expert * packed::panels_of(n) + panel) * packed::units_of(k);
}

void project_up(const MoeParams& p, const std::vector<float>& x, Group& group, int panel) {
  std::vector<const float*> inputs;
  for (const int64_t token : group.tokens) inputs.push_back(&x[token * p.hidden]);
  const auto sums = multiply_panel(
      panel_of(p.gate_up, group.expert, panel, p.gate_up_rows(), p.hidden), p.hidden, inputs);

  const int parts = p.gated ? 2 : 1, first = panel * packed::kPanelRows / parts;
  const int columns = std::min(packed::kPanelRows / parts, p.intermediate - first);
  for (size_t i = 0; i < sums.size(); ++i) {
    for (int j = 0; j < columns; ++j) {
      const float up = sums[i][parts * j + parts - 1] * p.up_scale.at(group.expert, first + j);
      group.activations[i * p.intermediate + first + j] =
          p.gated ? silu(sums[i][2 * j] * p.gate_scale.at(group.expert, first + j)) * up : silu(up);
    }
  }
}

void project_down(const MoeParams& p, const Group& group, int panel, std::vector<float>& out) {
  std::vector<const float*> inputs;
  for (size_t i = 0; i < group.tokens.size(); ++i)
    inputs.push_back(&group.activations[i * p.intermediate]);
  const auto sums = multiply_panel(panel_of(p.down, group.expert, panel, p.hidden, p.intermediate),
                                   p.intermediate, inputs);

  const int first = panel * packed::kPanelRows;
  const int columns = std::min(packed::kPanelRows, p.hidden - first);
  for (size_t i = 0; i < sums.size(); ++i)
    for (int j = 0; j < columns; ++j)
      out[int64_t{group.tokens[i]} * p.hidden + first + j] +=
          group.weights[i] * (sums[i][j] * p.down_scale.at(group.expert, first + j));
}

template <typename T>
void run_chunk(const MoeParams& p, int64_t first_token, int tokens) {
  std::vector<float> x(int64_t{tokens} * p.hidden), out(x.size());
  const T* const from = static_cast<const T*>(p.x) + first_token * p.hidden;
  std::transform(from, from + x.size(), x.begin(), [](T value) { return to_float(value); });

  std::vector<Group> groups = group_routes(p, first_token, tokens);
  const int panels = packed::panels_of(p.gate_up_rows());
  parallel_for(groups.size() * panels, 1, [&](int64_t task, int64_t) {
    project_up(p, x, groups[task / panels], task % panels);
  });
  // A thread owns some columns of the output, and adds the experts to them in order.
  parallel_for(packed::panels_of(p.hidden), 1, [&](int64_t panel, int64_t) {
    for (const Group& group : groups) project_down(p, group, panel, out);
  });
  std::transform(out.begin(), out.end(), static_cast<T*>(p.out) + first_token * p.hidden,
                 from_float<T>);
}

}  // namespace

void fused_moe(const MoeParams& p) {
  const int64_t per_token = 2 * p.hidden + int64_t{p.routes.fan_out()} * p.intermediate;
  const int64_t chunk = std::max<int64_t>(kChunkFloats / per_token, 1);
  with_type(p.dtype, [&](auto type) {
    for (int64_t first = 0; first < p.tokens; first += chunk)
      run_chunk<decltype(type)>(p, first, std::min(chunk, p.tokens - first));
  });
}

}  // namespace moe::cpu
