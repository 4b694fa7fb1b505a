// The fused MoE on CPU. Everything between the input and the output stays float32.
#include <utility>

#include "cpu/floats.h"
#include "cpu/fp8.h"
#include "cpu/matmul.h"
#include "cpu/parallel.h"
#include "ops/fused_moe.h"

namespace moe::cpu {
namespace {

// Some rows on their way through one expert.
struct Group {
  int expert;
  std::vector<float> inputs;       // [rows, hidden]
  std::vector<float> activations;  // [rows, intermediate]
};

// From a sum to the projection's value.
struct Epilogue {
  const float *input_scale, *bias;
  int64_t columns;

  float operator()(float sum, int expert, int column) const {
    return sum * (input_scale ? input_scale[expert] : 1) +
           (bias ? bias[expert * columns + column] : 0);
  }
};

void round_blocks(std::vector<float>& x, float input_scale) {
  for (size_t i = 0; i < x.size(); i += kBlockSize) round_block(&x[i], 1 / input_scale);
}

void project_up(const Experts& e, const Matmul& multiply, Group& group, int n_tile) {
  const bool gated = e.gate_up.gated;
  const Epilogue gate{e.up_input_scale, e.gate_bias, e.intermediate()};
  const Epilogue up{e.up_input_scale, e.up_bias, e.intermediate()};
  const int parts = gated ? 2 : 1, first = n_tile * kTileN / parts;
  float* out = group.activations.data();
  for (const TileSums& sums : multiply(group.expert, n_tile, group.inputs)) {
    for (int j = 0; j < rows_in(e.gate_up, n_tile) / parts; ++j) {
      const float linear = up(sums[parts * j + parts - 1], group.expert, first + j);
      out[first + j] = gated ? e.activation(gate(sums[2 * j], group.expert, first + j), linear)
                             : e.activation(linear, 1);
    }
    out += e.intermediate();
  }
}

// Takes the groups from their inputs to those of the second projection.
void activate(const Experts& e, std::vector<Group>& groups) {
  parallel_for(groups.size(), 1, [&](int64_t i, int64_t) {
    groups[i].activations.resize(groups[i].inputs.size() / e.hidden() * e.intermediate());
    if (e.w4a4()) round_blocks(groups[i].inputs, e.up_input_scale[groups[i].expert]);
  });
  const int n_tiles = e.gate_up.n_tiles();
  const Matmul multiply(e.gate_up);
  parallel_for(groups.size() * n_tiles, 1, [&](int64_t task, int64_t) {
    project_up(e, multiply, groups[task / n_tiles], task % n_tiles);
  });
  if (e.w4a4())
    parallel_for(groups.size(), 1, [&](int64_t i, int64_t) {
      round_blocks(groups[i].activations, e.down_input_scale[groups[i].expert]);
    });
  if (e.down.w4a8)
    parallel_for(groups.size(), 1, [&](int64_t i, int64_t) {
      round_channels_to_fp8(groups[i].activations, e.intermediate());
    });
}

// Calls use(row of the group, first column, how many, their values).
template <typename Use>
void project_down(const Experts& e, const Matmul& multiply, const Group& group, int n_tile,
                  Use use) {
  const Epilogue down{e.down_input_scale, e.down_bias, e.hidden()};
  const int first = n_tile * kTileN, columns = rows_in(e.down, n_tile);
  int row = 0;
  for (TileSums& sums : multiply(group.expert, n_tile, group.activations)) {
    for (int j = 0; j < columns; ++j) sums[j] = down(sums[j], group.expert, first + j);
    use(row++, first, columns, sums.data());
  }
}

// Zeros if there is none.
std::vector<float> weighted_shared_output(const MoeParams& p, int64_t first_token, int64_t tokens) {
  if (!p.shared_output) return std::vector<float>(tokens * p.hidden());
  std::vector<float> out =
      widen(p.shared_output, p.dtype, first_token * p.hidden(), tokens * p.hidden());
  for (size_t i = 0; i < out.size(); ++i)
    out[i] *= p.routes.shared_weight(first_token + i / p.hidden());
  return out;
}

void run_tokens(const MoeParams& p, int64_t first_token, int64_t tokens) {
  struct Route {
    int64_t token;
    float weight;
  };
  std::vector<std::vector<Route>> routes(p.routes.experts());
  for (int64_t token = 0; token < tokens; ++token)
    for (int choice = 0; choice < p.routes.fan_out(); ++choice)
      if (const int expert = p.routes.expert(first_token + token, choice); expert >= 0)
        routes[expert].push_back({token, p.routes.weight(first_token + token, choice)});

  const std::vector<float> x = inputs_for(p.gate_up, p.x, p.dtype, first_token, tokens);
  std::vector<Group> groups;
  for (int expert = 0; expert < p.routes.experts(); ++expert) {
    if (routes[expert].empty()) continue;
    groups.push_back({expert, std::vector<float>(routes[expert].size() * p.hidden()), {}});
    float* to = groups.back().inputs.data();
    for (Route& route : routes[expert]) {
      const float weight = p.routes.weigh_inputs ? std::exchange(route.weight, 1) : 1;
      for (int i = 0; i < p.hidden(); ++i) *to++ = weight * x[route.token * p.hidden() + i];
    }
  }
  activate(p, groups);

  // A thread owns some columns of the output, and adds the experts to them in order.
  std::vector<float> out = weighted_shared_output(p, first_token, tokens);
  const Matmul multiply(p.down);
  parallel_for(p.down.n_tiles(), 1, [&](int64_t n_tile, int64_t) {
    for (const Group& group : groups)
      project_down(p, multiply, group, n_tile,
                   [&](int row, int first, int columns, const float* values) {
                     const Route route = routes[group.expert][row];
                     for (int j = 0; j < columns; ++j)
                       out[route.token * p.hidden() + first + j] += route.weight * values[j];
                   });
  });
  narrow(out.data(), out.size(), p.out, p.dtype, first_token * p.hidden());
}

}  // namespace

void fused_moe(const MoeParams& p) {
  const int64_t per_token =
      2 * p.hidden() + int64_t{p.routes.fan_out()} * (p.hidden() + p.intermediate());
  const int64_t batch = std::max<int64_t>(kBatchFloats / per_token, 1);
  for (int64_t first = 0; first < p.tokens; first += batch)
    run_tokens(p, first, std::min(batch, p.tokens - first));
}

void grouped_moe(const GroupedMoeParams& p) {
  const int n_tiles = p.down.n_tiles();
  const Matmul multiply(p.down);
  for_each_batch(p.groups, p.hidden() + p.intermediate(), [&](const std::vector<Tile>& tiles) {
    std::vector<Group> groups;
    for (const Tile& tile : tiles)
      groups.push_back(
          {tile.group, inputs_for(p.gate_up, p.x, p.dtype, tile.first, tile.rows), {}});
    activate(p, groups);
    parallel_for(tiles.size() * n_tiles, 1, [&](int64_t task, int64_t) {
      const int64_t first_row = tiles[task / n_tiles].first;
      project_down(p, multiply, groups[task / n_tiles], task % n_tiles,
                   [&](int row, int first, int columns, float* values) {
                     if (p.row_weights)
                       for (int j = 0; j < columns; ++j)
                         values[j] *= p.row_weights[first_row + row];
                     narrow(values, columns, p.out, p.dtype,
                            (first_row + row) * p.hidden() + first);
                   });
    });
  });
}

}  // namespace moe::cpu
