// The CUDA kernels' entry points. Including this needs no CUDA header.
//
// Each queues its work on the stream and returns; failures throw std::runtime_error.
#pragma once

#include <cstddef>

#include "elementwise.h"
#include "exchange.h"
#include "params.h"
#include "rope.h"
#include "unquantized.h"

namespace moe::cuda {

struct Stream {
  void* handle;  // a cudaStream_t
  int device;
};

// Makes a device current while it lives.
class MOE_EXPORT DeviceScope {
 public:
  explicit DeviceScope(int device);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  int device_, previous_;
};

MOE_EXPORT void copy(void* to, const void* from, size_t bytes, Stream stream);

MOE_EXPORT size_t global_scale_scratch_bytes(const GlobalScaleParams& p);
MOE_EXPORT void global_scale(const GlobalScaleParams& p, void* scratch, Stream stream);
MOE_EXPORT void quantize(const QuantizeParams& p, Stream stream);
MOE_EXPORT void dequantize(const QuantizeParams& p, Stream stream);

MOE_EXPORT void quantize_rows(const QuantizeRowsParams& p, Stream stream);
MOE_EXPORT void decode_rows(const DecodeRowsParams& p, Stream stream);
MOE_EXPORT void swizzle(const SwizzleParams& p, Stream stream);

// Waits for the stream, and returns the first invalid scale or kNoScale.
MOE_EXPORT ScaleId pack(const RepackParams& p, ScaleId* scratch, Stream stream);
MOE_EXPORT void unpack(const RepackParams& p, Stream stream);
// Packs again the panels that have a stale sample, in the matrices whose groups have rows.
MOE_EXPORT void refresh(const RepackParams& p, const Groups& groups, Stream stream);

MOE_EXPORT void router_logits(const RouterLogitsParams& p, Stream stream);
MOE_EXPORT void route(const RouteParams& p, Stream stream);

MOE_EXPORT void add(const AddParams& p, Stream stream);
MOE_EXPORT void round_activations(const RoundParams& p, Stream stream);
void sum_routes(const SumRoutesParams& p, Stream stream);

// The routes must be dense.
MOE_EXPORT void float_gemm(const FloatGemmParams& p, Stream stream);
MOE_EXPORT size_t float_moe_scratch_bytes(const FloatMoeParams& p);
MOE_EXPORT void float_moe(const FloatMoeParams& p, void* scratch, Stream stream);

MOE_EXPORT void partial_rope(const RopeParams& p, Stream stream);

MOE_EXPORT void sort_tokens(const SortTokensParams& p, Stream stream);
MOE_EXPORT void pack_tokens(const PackTokensParams& p, Stream stream);
MOE_EXPORT void unpack_tokens(const UnpackTokensParams& p, Stream stream);
MOE_EXPORT void sum_tokens(const SumTokensParams& p, Stream stream);

MOE_EXPORT size_t fused_moe_scratch_bytes(const MoeParams& p);
MOE_EXPORT void fused_moe(const MoeParams& p, void* scratch, Stream stream);

MOE_EXPORT size_t fused_moe_masked_scratch_bytes(const MaskedMoeParams& p);
MOE_EXPORT void fused_moe_masked(const MaskedMoeParams& p, void* scratch, Stream stream);

MOE_EXPORT size_t grouped_gemm_scratch_bytes(const GroupedGemmParams& p);
MOE_EXPORT void grouped_gemm(const GroupedGemmParams& p, void* scratch, Stream stream);

}  // namespace moe::cuda
