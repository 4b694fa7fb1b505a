// Reaches every kernel, for a sanitizer to watch. Sizes are tiny, and end inside a tile.
// The argument "core" leaves out all but the GEMM core, and "full" adds one large case.
// "nvfp4" runs only the cases that cover the CPU's NVFP4 kernel.
#include <cstdio>
#include <set>

#include "operands.h"
#include "ops/dispatch.h"
#include "ops/elementwise.h"
#include "ops/gemm.h"
#include "ops/hash_route.h"
#include "ops/quantize.h"
#include "ops/rope.h"
#include "ops/route.h"
#include "ops/rows.h"

namespace moe::test {
namespace {

// Says what is about to run, so that a report or a hang can be placed.
template <typename... Args>
void run(const char* name, void (*body)(Operands&, DType, Args...), DType dtype,
         std::common_type_t<Args>... args) {
  const char* const type = dtype == DType::kFloat32    ? "float32"
                           : dtype == DType::kBFloat16 ? "bfloat16"
                                                       : "float16";
  std::printf("%s, %s\n", name, type);
  std::fflush(stdout);
  Operands operands;
  body(operands, dtype, args...);
}

void require_groups_finite(const void* out, DType dtype, const Groups& groups,
                           const std::vector<int32_t>& counts, int width) {
  if (groups.layout != Groups::kMasked) return require_finite(out, dtype, groups.capacity * width);
  const size_t slab = groups.capacity * width * size_of(dtype);
  for (int group = 0; group < groups.size; ++group)
    if (const int64_t rows = min<int64_t>(counts[group], groups.capacity); rows > 0)
      require_finite(static_cast<const char*>(out) + group * slab, dtype, rows * width);
}

void routed_moe(Operands& o, DType dtype, WeightType type, int tokens, int hidden, bool extras) {
  constexpr int kRouted = 3;
  MoeParams p{};
  o.fill(p, type, kRouted + extras, hidden, 80, extras);
  p.routes = o.routes(tokens, 4, kRouted), p.routes.shared = extras;
  p.dtype = dtype, p.tokens = tokens;
  p.x = o.values(dtype, tokens * hidden), p.out = o.output(dtype, tokens * hidden);
  if (!extras) p.shared_output = o.values(dtype, tokens * hidden);
  RUN_WITH_WORKSPACE(fused_moe, p, o);
  require_finite(p.out, dtype, tokens * hidden);
}

#ifdef __CUDACC__
void whole_block(Operands& o, DType dtype, WeightType shared_type, int tokens, int experts) {
  constexpr int kHidden = 144;
  BlockParams p = o.block(dtype, tokens, experts, kHidden, shared_type);
  p.moe.out = o.output(dtype, tokens * kHidden);
  RUN_WITH_WORKSPACE(block, p, o);
  require_finite(p.moe.out, dtype, tokens * kHidden);
}
#endif

void grouped_moe(Operands& o, DType dtype, WeightType type, Groups::Layout layout,
                 std::vector<int32_t> counts, int capacity, int hidden, bool extras) {
  GroupedMoeParams p{};
  o.fill(p, type, counts.size(), hidden, 144, extras);
  p.groups = o.groups(layout, counts, capacity), p.dtype = dtype;
  const size_t size = p.groups.total_rows() * hidden;
  p.x = o.values(dtype, size), p.out = o.output(dtype, size);
  if (layout == Groups::kDense && !extras) p.row_weights = o.floats(capacity);
  RUN_WITH_WORKSPACE(grouped_moe, p, o);
  require_groups_finite(p.out, dtype, p.groups, counts, hidden);
}

void product(Operands& o, DType dtype, WeightType type, Groups::Layout layout,
             std::vector<int32_t> counts, int capacity, int k) {
  constexpr int kN = 144;
  GemmParams p{};
  p.groups = o.groups(layout, counts, capacity), p.dtype = dtype;
  p.weights = o.weights(type, p.groups.size, kN, k);
  const int64_t rows = p.groups.total_rows();
  if (layout == Groups::kContiguous) {
    p.bias = o.values(dtype, p.groups.size * kN), p.bias_dtype = dtype;
    if (!type.w4a8) p.x_scale = o.floats(rows);
  }
  p.x = o.values(dtype, rows * k), p.out = o.output(dtype, rows * kN);
  RUN_WITH_WORKSPACE(gemm, p, o);
  require_groups_finite(p.out, dtype, p.groups, counts, kN);
}

void repack(Operands& o, DType, WeightType type) {
  const RepackParams source = o.packed(type, 2, 2, 80, 48);
  const size_t blocks = 2 * 80 * 3;
  RepackParams p = o.packed(type, 2, 2, 80, 48);
  RepackParams stale = source;
  stale.tiles = p.tiles;
  RUN(refresh, stale, o.groups(Groups::kMasked, {1, 7}, 4));
  RUN(unpack, p);
  for (int part = 0; part < 2; ++part)
    require(fetch(p.codes[part], blocks) == fetch(source.codes[part], blocks), "codes changed");
}

void quantize_weights(Operands& o, DType dtype, bool search) {
  constexpr int kMatrices = 3, kRows = 5, kK = 48, kSize = kMatrices * kRows * kK;
  void* const x = o.values(dtype, kSize);
  const GlobalScaleParams scale{x, dtype, kMatrices, kRows * kK, 0, o.blank<float>(kMatrices)};
  RUN_WITH_WORKSPACE(global_scale, scale, o);
  QuantizeParams p{};
  p.x = x, p.dtype = dtype, p.global = {scale.scales, 0};
  p.matrices = kMatrices, p.rows = kRows, p.k = kK;
  p.codes = o.blank<BlockCodes>(p.blocks()), p.scales = o.blank<uint8_t>(p.blocks());
  search ? RUN(quantize_search, p) : RUN(quantize, p);
  p.x = o.output(dtype, kSize);
  RUN(dequantize, p);
  require_finite(p.x, dtype, kSize);
}

void quantize_activations(Operands& o, DType dtype) {
  constexpr int kMatrices = 3, kRows = 5, kColumns = 3, kBlocks = kMatrices * kRows * kColumns;
  const std::vector<int32_t> counts{2, 0, 9};
  QuantizeRowsParams p{};
  p.x = o.values(dtype, 2 * kBlocks * kBlockSize), p.dtype = dtype, p.silu_and_mul = true;
  p.layout = {kRows, kColumns, true}, p.global = {o.floats(kMatrices, 0.01f, 0.02f), 0};
  p.groups = o.groups(Groups::kMasked, counts, kRows), p.codes = o.blank<BlockCodes>(kBlocks);
  p.scales = o.blank<uint8_t>(kMatrices * p.layout.padded_rows() * p.layout.padded_columns());
  RUN(quantize_rows, p);

  const SwizzleParams plain{
      p.scales, o.blank<uint8_t>(kBlocks), kMatrices, p.layout, {kRows, kColumns, false}};
  RUN(swizzle, plain);
  DequantizeRowsParams back{p, o.blank<float>(kMatrices * kRows)};
  back.scales = plain.to, back.layout = plain.target;
  back.x = o.output(dtype, kBlocks * kBlockSize);
  RUN(dequantize_rows, back);
  require_groups_finite(back.x, dtype, p.groups, counts, kColumns * kBlockSize);
}

const float* logits_of(Operands& o, DType dtype, DType weight_dtype, int tokens, int experts,
                       int hidden) {
  RouterLogitsParams p{};
  p.tokens = tokens, p.experts = experts, p.hidden = hidden;
  p.x = o.values(dtype, tokens * hidden), p.x_dtype = dtype;
  p.weight = o.values(weight_dtype, experts * hidden), p.weight_dtype = weight_dtype;
  p.bias = o.floats(experts), p.logits = o.blank<float>(tokens * experts);
  RUN(router_logits, p);
  require_finite(p.logits, DType::kFloat32, tokens * experts);
  return p.logits;
}

void router(Operands& o, DType dtype, DType weight_dtype, int tokens, int experts, int hidden) {
  logits_of(o, dtype, weight_dtype, tokens, experts, hidden);
}

void routing(Operands& o, DType dtype, int tokens, int experts) {
  RouteParams p{};
  p.logits = logits_of(o, dtype, dtype, tokens, experts, 48);
  p.dtype = DType::kFloat32, p.bias = o.floats(experts);
  p.tokens = min(tokens, 9), p.experts = experts, p.top_k = 5, p.groups = 3, p.kept_groups = 2;
  p.renormalize = true, p.scaling = 1;
  p.ids = o.blank<int32_t>(p.tokens * p.top_k), p.weights = o.blank<float>(p.tokens * p.top_k);
  RUN(route, p);
  require_finite(p.weights, DType::kFloat32, p.tokens * p.top_k);
  p.logits = o.values(dtype, p.tokens * experts), p.dtype = dtype;
  RUN(route, p);
  require_finite(p.weights, DType::kFloat32, p.tokens * p.top_k);
  const HashRouteParams hashed{p, o.integers<int32_t>(p.tokens, -1, 3), false,
                               o.integers<int32_t>(3 * p.top_k, -1, experts), 3};
  RUN(hash_route, hashed);
  require_finite(p.weights, DType::kFloat32, p.tokens * p.top_k);
}

void elementwise(Operands& o, DType dtype) {
  constexpr int kBlocks = 7, kSize = kBlocks * kBlockSize;
  const AddParams sum{o.values(dtype, kSize), o.values(dtype, kSize), o.output(dtype, kSize), dtype,
                      kBlocks};
  RUN(add, sum);
  const RoundParams p{sum.out, o.floats(1, 0.01f, 0.02f), o.output(dtype, kSize), dtype, kBlocks};
  RUN(round_activations, p);
  require_finite(p.out, dtype, kSize);
}

void rotate(Operands& o, DType dtype, int rotary) {
  constexpr int kTokens = 5, kHeads = 3, kPositions = 4;
  for (const RopeForm form : {RopeForm::kForward, RopeForm::kBackward, RopeForm::kNeox,
                              RopeForm::kInterleaved, RopeForm::kInterleavedToHalves}) {
    const bool in_place = form >= RopeForm::kNeox;
    RopeParams p{};
    p.form = form, p.dtype = p.table_dtype = dtype, p.tokens = kTokens;
    p.copied = in_place ? 0 : 16, p.rotary = rotary, p.table_rows = kPositions;
    const int head = p.copied + rotary, size = kTokens * kHeads * head;
    void* const x = o.values(dtype, size);
    p.x = {x, in_place ? x : o.output(dtype, size), kHeads * head, head, kHeads};
    p.cos = o.values(dtype, kPositions * rotary);
    p.sin = in_place ? static_cast<const char*>(p.cos) + rotary / 2 * size_of(dtype)
                     : o.values(dtype, kPositions * rotary);
    if (in_place) p.positions = o.integers<int32_t>(kTokens, -1, kPositions);
    RUN(partial_rope, p);
    require_finite(p.x.to, dtype, size);
  }
}

// Tokens to two ranks' messages, those to experts' slabs, and the slabs' rows summed.
void dispatch(Operands& o, DType dtype) {
  constexpr int kTokens = 9, kTopK = 3, kRanks = 2, kEach = 3, kChunks = 6;
  constexpr int kMessages = kRanks * kTokens, kStride = kChunks + route_chunks(kTopK);
  const int hidden = kChunks * sizeof(Chunk) / size_of(dtype);
  const auto sort = [&](const Choices& choices, int rows) {
    const SortTokensParams p{choices, rows, o.blank<int32_t>(rows * kTopK),
                             o.blank<int32_t>(choices.bins)};
    RUN(sort_tokens, p);
    return p;
  };

  const Routes routes = o.routes(kTokens, kTopK, kRanks * kEach);
  PackTokensParams out{};
  out.choices = {routes.ids, routes.weights, kTopK, false, kTopK, routes.routed, kRanks};
  const SortTokensParams by_rank = sort(out.choices, kTokens);
  out.positions = by_rank.positions, out.counts = by_rank.counts;
  out.from = static_cast<Chunk*>(o.values(dtype, kTokens * hidden));
  out.to = o.blank<Chunk>(kMessages * kStride), out.slots = o.blank<int32_t>(kTokens * kTopK);
  out.chunks = out.from_stride = kChunks, out.to_stride = kStride;
  out.tokens = kTokens, out.rows = kTokens + kRanks, out.top_k = kTopK;
  out.starts[1] = kTokens, out.starts[2] = kMessages;
  RUN(pack_tokens, out);

  const auto* ids = reinterpret_cast<const int32_t*>(out.to + kChunks);
  UnpackTokensParams in{};
  in.choices = {ids,  reinterpret_cast<const float*>(ids + kTopK), 4 * kStride, false, kTopK, kEach,
                kEach};
  in.positions = sort(in.choices, kMessages).positions;
  in.from = out.to, in.to = o.blank<Chunk>(kEach * kMessages * kChunks);
  in.from_stride = kStride, in.chunks = in.to_stride = kChunks;
  in.rows = kMessages, in.top_k = kTopK;
  in.indices = o.blank<int32_t>(kMessages * kTopK), in.weights = o.blank<float>(kMessages * kTopK);
  RUN(unpack_tokens, in);

  SumTokensParams sum{};
  sum.parts = in.to, sum.slots = in.indices, sum.weights = in.weights, sum.dtype = dtype;
  sum.capacity = kEach * kMessages, sum.rows = kMessages, sum.chunks = kChunks, sum.top_k = kTopK;
  sum.out = o.blank<Chunk>(kMessages * kChunks);
  RUN(sum_tokens, sum);
  require_finite(sum.out, dtype, kMessages * hidden);
}

void run_core(DType dtype) {
  // Between them, the two 16-bit types take each MoE with and without the extras.
  const bool extras = dtype == DType::kFloat16;
  run("MoE of a lone token", routed_moe, dtype, kNvfp4, 1, 1040, extras);
  run("MoE", routed_moe, dtype, kNvfp4, 45, 144, !extras);
  run("masked MoE", grouped_moe, dtype, kNvfp4, Groups::kMasked, {5, -1, 99}, 33, 144, extras);
  run("masked GEMM", product, dtype, kNvfp4, Groups::kMasked, {1, 0, 33}, 35, 80);
  run("linear with a long k", product, dtype, kNvfp4, Groups::kDense, {3}, 3, 2064);
  run("contiguous GEMM", product, dtype, kNvfp4, Groups::kContiguous, {0, 5, -1, 160, 0}, 170, 80);
  run("MoE of 16-bit weights", routed_moe, dtype, dtype, 45, 144, extras);
  run("MoE of float32 weights", routed_moe, dtype, DType::kFloat32, 9, 144, !extras);
  run("linear of 16-bit weights", product, dtype, dtype, Groups::kDense, {37}, 37, 208);
}

// A GPU reads the packed tiles in pairs, so k makes an odd number of them, except in the masked
// GEMM and in the routed MoEs' second product.
void run_w4a8(DType dtype) {
  const bool extras = dtype == DType::kFloat16;
  run("W4A8 MoE of a lone token", routed_moe, dtype, kW4a8, 1, 1040, extras);
  run("W4A8 MoE, faint", routed_moe, dtype, kFaintW4a8, 45, 144, !extras);
  run("W4A8 masked MoE", grouped_moe, dtype, extras ? kW4a8 : kFaintW4a8, Groups::kMasked,
      {5, -1, 99}, 33, 144, extras);
  run("W4A8 masked GEMM", product, dtype, kW4a8, Groups::kMasked, {1, 0, 33}, 35, 80);
  run("W4A8 contiguous GEMM, faint", product, dtype, kFaintW4a8, Groups::kContiguous,
      {0, 5, -1, 161, 0}, 170, 48);
}

// A forced kernel would keep these from the GEMV kernel.
void run_few_tokens(DType dtype) {
  const bool extras = dtype == DType::kFloat16;
  run("GEMV of a lone token", routed_moe, dtype, kNvfp4, 1, 1040, extras);
  run("GEMV of four tokens", routed_moe, dtype, kNvfp4, 4, 144, !extras);
#ifdef __CUDACC__
  run("block in one launch, of 36 experts", whole_block, dtype, dtype, 1, 36);
  run("block in one launch, of 132 experts", whole_block, dtype, kNvfp4, 4, 132);
  run("block in one launch, of 300 experts", whole_block, dtype, dtype, 3, 300);
  run("block as a chain", whole_block, dtype, extras ? kNvfp4 : dtype, 9, 36);
#endif
}

// With these sizes an H100 takes each of the three block shapes, with a split k and without.
void run_dense(DType dtype) {
  const bool extras = dtype == DType::kFloat16;
  run("shared MLP", grouped_moe, dtype, dtype, Groups::kDense, {21}, 21, 1040, extras);
  run("router, small blocks", router, dtype, dtype, 300, 132, 2064);
  if (!kOnGpu || extras) return;
  run("router, medium blocks", router, dtype, dtype, 501, 132, 7184);
  run("shared MLP, large blocks", grouped_moe, dtype, dtype, Groups::kDense, {6001}, 6001, 1040,
      extras);
  run("router, multicast", router, dtype, dtype, 701, 12, 1040);
  run("router, multicast to two consumers", router, dtype, dtype, 4100, 260, 1040);
}

void run_others(DType dtype) {
  run("quantizing weights", quantize_weights, dtype, false);
  run("quantizing weights by search", quantize_weights, dtype, true);
  run("quantizing activations", quantize_activations, dtype);
  for (const int experts : {36, 99, 201, 402, 1023}) run("routing", routing, dtype, 5, experts);
  run("add and round", elementwise, dtype);
  run("router of float32 weights", router, dtype, DType::kFloat32, 5, 36, 80);
  run("RoPE in vectors", rotate, dtype, 32);
  run("RoPE in elements", rotate, dtype, 6);
  run("dispatch and combine", dispatch, dtype);
}

// The groups have every number of rows that the CPU's kernel takes at a time.
void run_nvfp4(DType dtype) {
  run("masked GEMM", product, dtype, kNvfp4, Groups::kMasked, {1, 2, 3, 4, 5, 13}, 13, 80);
  run("W4A8 masked GEMM", product, dtype, kFaintW4a8, Groups::kMasked, {1, 13}, 13, 80);
}

void run_all(bool core_only, bool with_full_groups) {
  std::vector<DType> dtypes{DType::kBFloat16, DType::kFloat16};
  if (!kOnGpu) dtypes.push_back(DType::kFloat32);
  if (!core_only) {
    run("repacking", repack, dtypes[0], kNvfp4);
    run("repacking for W4A8", repack, dtypes[0], kW4a8);
    run("routing in large tiles", routing, dtypes[0], 200, 1023);
    for (const DType dtype : dtypes) run_others(dtype);
  }
  // With so much room, the decode kernel decides: it runs a few rows itself, and plans for the
  // prefill one if the groups are full.
  constexpr int kRoom = 1 << 16;
  if (kOnGpu)
    run("roomy masked GEMM", product, dtypes[0], kNvfp4, Groups::kMasked, {0, 70}, kRoom, 256);
  if (with_full_groups)
    run("full masked GEMM", product, dtypes[0], kNvfp4, Groups::kMasked, {kRoom, kRoom}, kRoom,
        256);
  for (const DType dtype : dtypes) run_dense(dtype), run_few_tokens(dtype);
  const bool w4a8 = has_w4a8();
  if (!w4a8) std::printf("W4A8 is left out: this GPU lacks it\n");
#ifdef __CUDACC__
  if (w4a8) {
    run("W4A8 block", whole_block, dtypes[1], kW4a8, 3, 36);
    run("W4A8 roomy masked GEMM", product, dtypes[0], kW4a8, Groups::kMasked, {0, 70}, kRoom, 256);
  }
#endif
  for (const char* kernel : {"prefill", "decode"}) {
    if (kOnGpu) std::printf("the %s kernel:\n", kernel);
    setenv("PADDLE_MOE_OPS_FORCE_KERNEL", kernel, 1);
    for (const DType dtype : dtypes) {
      run_core(dtype);
      if (w4a8) run_w4a8(dtype);
    }
    if (!kOnGpu) break;
  }
}

}  // namespace
}  // namespace moe::test

int main(int count, char** arguments) {
  const std::set<std::string> given(arguments + 1, arguments + count);
  if (!moe::test::kOnGpu) moe::test::run_nvfp4(moe::DType::kFloat32);
  if (!given.count("nvfp4")) moe::test::run_all(given.count("core"), given.count("full"));
}
