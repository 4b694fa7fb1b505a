// The CPU kernels' entry points. Results do not depend on the number of threads.
#pragma once

#include "elementwise.h"
#include "exchange.h"
#include "params.h"
#include "rope.h"
#include "unquantized.h"

namespace moe::cpu {

MOE_EXPORT void global_scale(const GlobalScaleParams& p);
MOE_EXPORT void quantize(const QuantizeParams& p);
MOE_EXPORT void dequantize(const QuantizeParams& p);

MOE_EXPORT void quantize_rows(const QuantizeRowsParams& p);
MOE_EXPORT void decode_rows(const DecodeRowsParams& p);
MOE_EXPORT void swizzle(const SwizzleParams& p);

// Returns the first invalid scale, or kNoScale.
MOE_EXPORT ScaleId pack(const RepackParams& p);
MOE_EXPORT void unpack(const RepackParams& p);
// Packs again the panels that have a stale sample, in the matrices whose groups have rows.
MOE_EXPORT void refresh(const RepackParams& p, const Groups& groups);

MOE_EXPORT void router_logits(const RouterLogitsParams& p);
MOE_EXPORT void route(const RouteParams& p);

MOE_EXPORT void add(const AddParams& p);
MOE_EXPORT void round_activations(const RoundParams& p);
void sum_routes(const SumRoutesParams& p);

MOE_EXPORT void float_gemm(const FloatGemmParams& p);
MOE_EXPORT void float_moe(const FloatMoeParams& p);

MOE_EXPORT void partial_rope(const RopeParams& p);

MOE_EXPORT void sort_tokens(const SortTokensParams& p);
MOE_EXPORT void pack_tokens(const PackTokensParams& p);
MOE_EXPORT void unpack_tokens(const UnpackTokensParams& p);
MOE_EXPORT void sum_tokens(const SumTokensParams& p);

MOE_EXPORT void fused_moe(const MoeParams& p);
MOE_EXPORT void fused_moe_masked(const MaskedMoeParams& p);
MOE_EXPORT void grouped_gemm(const GroupedGemmParams& p);

}  // namespace moe::cpu
