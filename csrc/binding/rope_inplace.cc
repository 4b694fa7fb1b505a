// RoPE for serving: in place, by position ids.
#include <algorithm>
#include <optional>

#include "binding/call.h"
#include "binding/ops.h"
#include "binding/rope_checks.h"

namespace moe::binding {
namespace {

RopeForm order_named(const std::string& name) {
  if (name == "neox") return RopeForm::kNeox;
  if (name == "interleaved") return RopeForm::kInterleaved;
  if (name == "interleaved_to_halves") return RopeForm::kInterleavedToHalves;
  fail("ValueError", "order must be 'neox', 'interleaved' or 'interleaved_to_halves', but is '",
       name, "'");
}

// The heads in the rows of one tensor. A row is all that follows the axes of position_ids.
class HeadColumns {
 public:
  // `layout` is {start, num_heads, head_dim, rotary_offset}, whose names begin with `prefix`.
  // A num_heads of -1 fills the row.
  HeadColumns(const Tensor& tensor, const std::string& name, const std::string& prefix,
              const Shape& layout, const Shape& token_axes, int64_t rotary)
      : tensor_(tensor) {
    const Shape shape = tensor.shape();
    require(shape.size() > token_axes.size() &&
                std::equal(token_axes.begin(), token_axes.end(), shape.begin()),
            name, " must have a row for each of position_ids ", token_axes, ", but has shape ",
            shape);
    width_ = count_of(Shape(shape.begin() + token_axes.size(), shape.end()));
    require(layout.size() == 4, "the layout of ", name, " must have 4 numbers, but is ", layout);
    start_ = layout[0], count_ = layout[1], head_dim_ = layout[2], rotary_offset_ = layout[3];

    require(head_dim_ > 0 && head_dim_ <= kMaxWidth, prefix, "head_dim must be 1 to ", kMaxWidth,
            " (the limit), but is ", head_dim_);
    require(rotary <= head_dim_, "P, the last size of cos_sin_cache, must be at most ", prefix,
            "head_dim = ", head_dim_, ", but is ", rotary);
    require(rotary_offset_ >= 0 && rotary_offset_ <= head_dim_ - rotary, prefix,
            "rotary_offset must be 0 to ", head_dim_ - rotary, " for ", rotary,
            " rotary channels in a head of ", head_dim_, ", but is ", rotary_offset_);
    require(start_ >= 0 && start_ <= width_, prefix, "start must be 0 to ", width_,
            ", the width of ", name, ", but is ", start_);
    const int64_t columns = width_ - start_;
    if (count_ == -1) {
      require(columns % head_dim_ == 0, name, " has ", columns, " columns from ", prefix,
              "start on, which is no multiple of ", prefix, "head_dim = ", head_dim_, ": give ",
              prefix, "num_heads");
      count_ = columns / head_dim_;
    }
    require(count_ >= 0 && count_ <= columns / head_dim_, prefix, "num_heads must be 0 to ",
            columns / head_dim_, ", as many as fit in ", name, ", but is ", count_);
  }

  int64_t count() const { return count_; }

  // Not through Call::input, which would copy an unaligned tensor, and so lose the result.
  RopeHeads heads() const {
    if (count_ == 0) return {};
    char* const first = data() + (start_ + rotary_offset_) * phi::SizeOf(tensor_.dtype());
    return {first, first, width_, static_cast<int>(head_dim_), static_cast<int>(count_)};
  }

  // Two tensors may share memory only as different columns of the same rows.
  bool may_overlap(const HeadColumns& other) const {
    if (count_ == 0 || other.count_ == 0) return false;
    if (data() == other.data() && width_ == other.width_)
      return start_ < other.end() && other.start_ < end();
    return data() < other.data() + other.bytes() && other.data() < data() + bytes();
  }

 private:
  char* data() const { return static_cast<char*>(const_cast<void*>(tensor_.data())); }
  int64_t bytes() const { return tensor_.numel() * phi::SizeOf(tensor_.dtype()); }
  int64_t end() const { return start_ + count_ * head_dim_; }

  const Tensor& tensor_;
  int64_t width_, start_, count_, head_dim_, rotary_offset_;
};

}  // namespace

std::vector<Tensor> partial_rope_inplace(const Tensor& x, const OptionalTensor& key,
                                         const Tensor& positions, const Tensor& cache,
                                         const std::string& order, const Shape& x_layout,
                                         const Shape& key_layout) {
  Call call(x, "x");
  RopeParams p{};
  p.form = order_named(order), p.dtype = float_type(x, "x");
  require_dtype(positions, "position_ids", {DataType::INT32, DataType::INT64});
  if (cache.dtype() != x.dtype() && cache.dtype() != DataType::FLOAT32)
    fail("TypeError", "cos_sin_cache must be float32 or have the dtype of x, ", x.dtype(),
         ", but is ", cache.dtype());
  const Shape token_axes = positions.shape(), table = cache.shape();
  require(table.size() == 2, "cos_sin_cache must have shape [positions, P], but has ", table);
  const int64_t tokens = count_of(token_axes), rotary = table[1];
  require_rotary(rotary, "cos_sin_cache");

  const HeadColumns of_x(x, "x", "", x_layout, token_axes, rotary);
  std::optional<HeadColumns> of_key;
  if (key) {
    require_dtype(*key, "key", {x.dtype()});
    of_key.emplace(*key, "key", "key_", key_layout, token_axes, rotary);
  }
  const int64_t heads = tokens * (of_x.count() + (key ? of_key->count() : 0));
  require_head_count(heads);
#if MOE_PADDLE_MAJOR < 3
  // The registry refuses an output that has no memory. This handle is its own, not the caller's.
  if (!x.initialized()) const_cast<Tensor&>(x).set_impl(call.empty(x.shape(), x.dtype()).impl());
#endif
  if (heads == 0 || cache.numel() == 0) return {};

  p.x = of_x.heads();
  if (key && of_key->count() > 0) {
    require(key->initialized(), "key holds no data");
    require(key->place() == x.place(), "key must be on ", x.place(), " like x, but is on ",
            key->place());
    require(!of_key->may_overlap(of_x), "the heads of key must not overlap those of x");
    p.key = of_key->heads();
  }
  p.tokens = tokens, p.rotary = rotary;
  p.table_dtype = float_type(cache, "cos_sin_cache"), p.table_rows = table[0];
  const char* const entries = call.input<char>(cache, "cos_sin_cache");
  p.cos = entries, p.sin = entries + rotary / 2 * phi::SizeOf(cache.dtype());
  p.positions = call.input(positions, "position_ids");
  p.int64_positions = positions.dtype() == DataType::INT64;
  call.run(p, cpu::partial_rope, [&](auto stream) { cuda::partial_rope(p, stream); });

  // Autograd then refuses a backward pass that had saved the old values.
  Tensor(x).bump_inplace_version();
  if (key) Tensor(*key).bump_inplace_version();
  return {};
}

}  // namespace moe::binding

// Paddle gives each output the shape and dtype of the input at the same index, so x and key lead.
PD_BUILD_OP(moe_ops_partial_rope_inplace)
    .Inputs({"x", paddle::Optional("key"), "position_ids", "cos_sin_cache"})
    .Attrs({"order: std::string", "x_layout: std::vector<int64_t>",
            "key_layout: std::vector<int64_t>"})
    .Outputs({"x_out", paddle::Optional("key_out")})
    .SetInplaceMap({{"x", "x_out"}, {paddle::Optional("key"), paddle::Optional("key_out")}})
    .SetKernelFn(PD_KERNEL(moe::binding::partial_rope_inplace));
