// Products with weights that a checkpoint left as floats, for host and device.
//
// Each route of each token is a row: token * fan_out + choice. Rows stay where they are in memory,
// and a kernel visits them expert by expert. So no result depends on the order of that visit.
#pragma once

#include "params.h"

namespace moe {

MOE_INLINE int size_of(DType dtype) { return dtype == DType::kFloat32 ? 4 : 2; }

// Routes that take every token to the one expert there is.
inline Routes dense_routes(const float* weights = nullptr) {
  Routes routes{};
  routes.shared = 1, routes.shared_weights = weights;
  return routes;
}

struct FloatMatrices {
  const void* values;  // [experts, n, k]
  const float* bias;   // [experts, n], or null
};

// Rows whose expert is not here are neither read nor written.
struct FloatGemmParams {
  enum Weighing { kNeither, kInput, kOutput };

  const void* x;  // [rows / rows_per_input, k]
  void* out;      // [rows, n]
  DType dtype, weight_dtype;
  int rows, rows_per_input, n, k;
  FloatMatrices gate, linear;  // the gate's values may be null
  bool activates;
  Activation activation;
  Routes routes;
  Weighing weighing;  // what a route's weight multiplies

  // With a gate, a column of the result takes two sums: the gate's, then the linear one.
  MOE_INLINE int parts() const { return gate.values ? 2 : 1; }
  MOE_INLINE int sums() const { return parts() * n; }

  MOE_INLINE int expert_of(int row) const {
    return routes.expert(row / routes.fan_out(), row % routes.fan_out());
  }

  template <typename X>
  MOE_INLINE const X* input(int row) const {
    return static_cast<const X*>(x) + int64_t{row / rows_per_input} * k;
  }

  template <typename W>
  MOE_INLINE const W* weights(int expert, int sum) const {
    const void* values = sum % parts() == parts() - 1 ? linear.values : gate.values;
    return static_cast<const W*>(values) + (int64_t{expert} * n + sum / parts()) * k;
  }

  // `first` and `last` are the column's sums, the same one if there is no gate.
  template <typename X>
  MOE_INLINE void finish(int row, int expert, int column, float first, float last) const {
    const float weight =
        weighing == kNeither ? 1 : routes.weight(row / routes.fan_out(), row % routes.fan_out());
    const auto biased = [&](float sum, const float* bias) {
      return (weighing == kInput ? weight * sum : sum) +
             (bias ? bias[int64_t{expert} * n + column] : 0);
    };
    float value = biased(last, linear.bias);
    if (activates)
      value = gate.values ? activation(biased(first, gate.bias), value) : activation(value, 1);
    static_cast<X*>(out)[int64_t{row} * n + column] =
        from_float<X>(weighing == kOutput ? weight * value : value);
  }
};

// Adds up each token's rows, in the order of its choices.
struct SumRoutesParams {
  const void* rows;  // [tokens * fan_out, hidden]
  void* out;         // [tokens, hidden]
  DType dtype;
  int tokens, hidden;
  Routes routes;

  MOE_INLINE int64_t size() const { return int64_t{tokens} * hidden; }

  template <typename T>
  MOE_INLINE void compute(int64_t i) const {
    const int64_t token = i / hidden;
    const T* column = static_cast<const T*>(rows) + token * routes.fan_out() * hidden + i % hidden;
    float total = 0;
    for (int choice = 0; choice < routes.fan_out(); ++choice)
      if (routes.expert(token, choice) >= 0) total += to_float(column[choice * hidden]);
    static_cast<T*>(out)[i] = from_float<T>(total);
  }
};

// `routes` are either dense or have no shared expert.
struct FloatMoeParams {
  const void* x;  // [tokens, hidden]
  void* out;      // the same
  DType dtype, weight_dtype;
  int tokens, hidden, intermediate;
  FloatMatrices gate, up, down;
  Activation activation;
  Routes routes;
  void* activations;  // scratch, [rows(), intermediate]
  void* results;      // scratch, [rows(), hidden]; if dense, `out` itself

  bool is_dense() const { return routes.top_k == 0; }
  int rows() const { return tokens * routes.fan_out(); }

  FloatGemmParams up_gemm() const {
    FloatGemmParams p = gemm(x, activations, intermediate, hidden, up);
    p.rows_per_input = routes.fan_out();
    p.gate = gate, p.activates = true, p.activation = activation;
    if (routes.weigh_inputs) p.weighing = FloatGemmParams::kInput;
    return p;
  }

  FloatGemmParams down_gemm() const {
    FloatGemmParams p = gemm(activations, results, hidden, intermediate, down);
    if (!routes.weigh_inputs) p.weighing = FloatGemmParams::kOutput;
    return p;
  }

  SumRoutesParams sum() const { return {results, out, dtype, tokens, hidden, routes}; }

 private:
  FloatGemmParams gemm(const void* from, void* to, int n, int k, FloatMatrices linear) const {
    FloatGemmParams p{};
    p.x = from, p.out = to, p.dtype = dtype, p.weight_dtype = weight_dtype;
    p.rows = rows(), p.rows_per_input = 1, p.n = n, p.k = k;
    p.linear = linear, p.routes = routes;
    return p;
  }
};

}  // namespace moe
