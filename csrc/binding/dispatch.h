// Expert parallelism's operators. The dispatcher calls them in this order.
#pragma once

#include "binding/checks.h"

namespace moe::binding {

// Positions and counts, by rank. They are made where `beside` is: an empty `ids` has no place.
std::vector<Tensor> sort_tokens(const Tensor& ids, const Tensor& beside, int64_t experts,
                                int64_t ranks);

// The messages, of which rank r gets sizes[r], and each token's slots among them.
std::vector<Tensor> pack_tokens(const Tensor& x, const Tensor& ids, const Tensor& weights,
                                const Tensor& positions, const Tensor& counts, int64_t experts,
                                const Shape& sizes);

// x, ids and weights for fused_moe.
std::vector<Tensor> unpack_tokens(const Tensor& messages, int64_t experts, int64_t top_k);

// x for fused_moe_masked, the slots and weights with which to sum its result, and masked_m.
std::vector<Tensor> spread_tokens(const Tensor& messages, int64_t experts, int64_t top_k);

// A row for each row of `slots`, which index the rows of `parts`.
std::vector<Tensor> sum_tokens(const Tensor& parts, const Tensor& slots,
                               const OptionalTensor& weights, const OptionalTensor& addend,
                               bool skip_padding);

// Room for a collective to fill: `like`, with another first size.
std::vector<Tensor> empty_rows(const Tensor& like, int64_t rows);

// Whether a graph is being captured on the current stream of the device of `beside`.
bool is_capturing(const Tensor& beside);

}  // namespace moe::binding
