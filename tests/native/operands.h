// Seeded random operands, in the device's memory.
#pragma once

#include <cstring>
#include <optional>
#include <random>

#include "device.h"
#include "ops/block.h"
#include "ops/gemm.h"
#include "ops/pack.h"

namespace moe::test {

// A float type, or NVFP4.
struct WeightType {
  constexpr WeightType(DType dtype) : floats(dtype) {}
  constexpr WeightType(bool w4a8, int least_scale) : w4a8(w4a8), least_scale(least_scale) {}

  std::optional<DType> floats;
  bool w4a8 = false;
  int least_scale = 0;  // of the blocks, as a byte
};
constexpr WeightType kNvfp4{false, 0x68}, kW4a8{true, 0x68}, kFaintW4a8{true, 0};

class Operands : public Memory {
 public:
  // From `low` to `high`, both included.
  template <typename T>
  T* integers(size_t count, int low, int high) {
    std::vector<T> values(count);
    for (T& value : values) value = low + static_cast<int>(random_() % (high - low + 1));
    return copy_of(values);
  }

  void* values(DType dtype, size_t count, float low = -1, float high = 1) {
    return with_type(dtype, [&](auto type) -> void* {
      constexpr size_t kPeriod = 100003;  // drawing is slower than copying
      std::vector<decltype(type)> values(count);
      std::uniform_real_distribution<float> uniform(low, high);
      for (size_t i = 0; i < count; ++i)
        values[i] =
            i < kPeriod ? from_float<decltype(type)>(uniform(random_)) : values[i - kPeriod];
      return copy_of(values);
    });
  }

  float* floats(size_t count, float low = -1, float high = 1) {
    return static_cast<float*>(values(DType::kFloat32, count, low, high));
  }

  void* output(DType dtype, size_t count) { return blank<char>(count * size_of(dtype)); }

  // Packed, beside its sources.
  RepackParams packed(WeightType type, int matrices, int parts, int rows, int k) {
    RepackParams p{};
    p.matrices = matrices, p.parts = parts, p.rows = rows, p.k = k, p.w4a8 = type.w4a8;
    const size_t blocks = matrices * rows * (k / kBlockSize);
    for (int part = 0; part < parts; ++part) {
      p.codes[part] = reinterpret_cast<BlockCodes*>(integers<uint8_t>(8 * blocks, 0, 255));
      p.scales[part] = integers<uint8_t>(blocks, type.least_scale, 0x7E);
    }
    p.tiles = blank<moe::packed::Tile>(matrices * p.n_tiles() * k_tiles_of(k));
    require(PACK(p, (*this)) == kNoScale, "a valid scale was refused");
    return p;
  }

  // With a gain near 1.
  Weights weights(WeightType type, int matrices, int n, int k, bool gated = false) {
    const float gain = 1 / std::sqrt(static_cast<float>(k));
    if (type.floats) {
      const auto stack = [&] { return values(*type.floats, matrices * n * k, -gain, gain); };
      return Weights::floats(stack(), *type.floats, n, k, gated ? stack() : nullptr);
    }
    const auto scale = [&] { return GlobalScale{floats(matrices, gain / 1200, gain / 600), 0}; };
    Weights w = Weights::nvfp4(packed(type, matrices, 1 + gated, n, k).tiles, n, k, scale(),
                               gated ? scale() : GlobalScale{});
    w.w4a8 = type.w4a8;
    return w;
  }

  // `extras` takes their gate away, and gives them biases and, if they are kNvfp4, W4A4.
  void fill(Experts& e, WeightType type, int count, int hidden, int intermediate, bool extras) {
    e.gate_up = weights(type, count, intermediate, hidden, !extras);
    e.down = weights(type, count, hidden, intermediate);
    if (!extras) return;
    e.activation = {Activation::kSquaredRelu, 0};
    e.up_bias = floats(count * intermediate), e.down_bias = floats(count * hidden);
    if (type.floats || type.w4a8) return;
    e.up_input_scale = floats(count, 0.01f, 0.02f);
    e.down_input_scale = floats(count, 0.01f, 0.02f);
  }

  // Some ids repeat, and some are out of range on either side.
  Routes routes(int tokens, int top_k, int routed) {
    Routes r{};
    r.ids = integers<int32_t>(tokens * top_k, -1, routed), r.weights = floats(tokens * top_k, 0, 1);
    r.weights_dtype = DType::kFloat32, r.top_k = top_k, r.routed = routed;
    return r;
  }

  // With a gate on shared experts of `shared_type`, which the routed ones have too if it is NVFP4.
  // Its `out` is left to the caller.
  BlockParams block(DType dtype, int tokens, int experts, int hidden, WeightType shared_type) {
    constexpr int kTopK = 4, kWidth = 80;
    const float gain = 2 / std::sqrt(static_cast<float>(hidden));
    BlockParams p{};
    MoeParams& moe = p.moe;
    moe.routes.top_k = kTopK, moe.routes.routed = experts, moe.routes.shared = !shared_type.floats;
    fill(moe, shared_type.floats ? kNvfp4 : shared_type, moe.routes.experts(), hidden, kWidth,
         false);
    p.router.x = moe.x = values(dtype, tokens * hidden);
    p.router.weight = values(dtype, experts * hidden, -gain, gain), p.router.bias = floats(experts);
    p.shared_gate = values(dtype, hidden, -gain, gain);
    moe.dtype = p.router.x_dtype = p.router.weight_dtype = p.shared_gate_dtype = dtype;
    moe.tokens = p.router.tokens = p.route.tokens = tokens;
    p.router.experts = p.route.experts = experts, p.router.hidden = hidden;
    p.route.bias = floats(experts, 0, 0.1f), p.route.scoring = Scoring::kSigmoid;
    p.route.top_k = kTopK, p.route.groups = 4, p.route.kept_groups = 2;
    p.route.renormalize = true, p.route.scaling = 1;
    p.has_float_shared = shared_type.floats.has_value();
    if (shared_type.floats) fill(p.float_shared, shared_type, 1, hidden, 2 * kWidth, false);
    return p;
  }

  Groups groups(Groups::Layout layout, const std::vector<int32_t>& counts, int capacity) {
    const void* const given = layout == Groups::kDense ? nullptr : copy_of(counts);
    return {layout, given, false, static_cast<int>(counts.size()), capacity};
  }

 private:
  std::mt19937 random_;
};

// The kernels are asked, since the build and a forced architecture decide too.
inline bool has_w4a8() {
  Operands o;
  GemmParams p{};
  p.groups = o.groups(Groups::kDense, {1}, 1), p.dtype = DType::kBFloat16;
  p.weights = o.weights(kW4a8, 1, 16, 16);
  p.x = o.values(p.dtype, 16), p.out = o.output(p.dtype, 16);
  try {
    RUN_WITH_WORKSPACE(gemm, p, o);
  } catch (const std::exception& error) {
    if (!std::strstr(error.what(), "precision 'w4a8' needs a Hopper GPU")) throw;
    return false;
  }
  fetch(static_cast<char*>(p.out), 1);  // waits, before the memory is freed
  return true;
}

inline std::vector<float> fetch_floats(const void* from, DType dtype, size_t count) {
  const std::vector<char> bytes = fetch(static_cast<const char*>(from), count * size_of(dtype));
  std::vector<float> values(count);
  for (size_t i = 0; i < count; ++i) values[i] = load_float(bytes.data(), dtype, i);
  return values;
}

// Outputs and workspaces start as NaN, so this finds what was skipped, and what was read too soon.
inline void require_finite(const void* out, DType dtype, size_t count) {
  for (const float value : fetch_floats(out, dtype, count))
    require(std::isfinite(value), "an output is not finite");
}

}  // namespace moe::test
