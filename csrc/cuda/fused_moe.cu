// The fused MoE: sort, both GEMMs, weighted sum. Each kernel starts while the one before it runs.
#include "cuda/gemm/launch.h"
#include "cuda/moe/config.h"
#include "cuda/moe/sort.cuh"
#include "cuda/moe/sum.cuh"

namespace moe::cuda {
namespace {

template <typename T>
T* at(void* scratch, size_t offset) {
  return reinterpret_cast<T*>(static_cast<char*>(scratch) + offset);
}

gemm::Params describe_gemms(const MoeParams& p, void* scratch, const MoeScratch& layout) {
  gemm::Params g{};
  gemm::Gemm &up = g.gemms[0], &down = g.gemms[1];
  up.weights = p.gate_up;
  up.extent = {packed::panels_of(p.gate_up_rows()), packed::units_of(p.hidden)};
  up.scales[0] = p.gated ? p.gate_scale : p.up_scale;
  up.scales[1] = p.up_scale;
  up.row_of_slot = at<int>(scratch, layout.token_of_slot);
  up.out = at<char>(scratch, layout.activations);
  up.k = p.hidden, up.n = p.intermediate;
  up.epilogue = p.gated ? gemm::Epilogue::kGatedSilu : gemm::Epilogue::kSilu;

  down.weights = p.down;
  down.extent = {packed::panels_of(p.hidden), packed::units_of(p.intermediate)};
  down.scales[0] = down.scales[1] = p.down_scale;
  down.in = up.out;
  down.out = at<char>(scratch, layout.products);
  down.k = p.intermediate, down.n = p.hidden;
  down.epilogue = gemm::Epilogue::kLinear;

  for (int i = 0; i < gemm::kChain; ++i) {
    g.gemms[i].partials = at<float>(scratch, layout.partials[i]);
    g.gemms[i].arrivals = at<int>(scratch, layout.arrivals[i]);
  }
  g.plan = at<gemm::Plan>(scratch, layout.plan);
  g.tiles = at<gemm::Tile>(scratch, layout.tiles);
  g.next_ticket = at<int>(scratch, layout.next_ticket);
  g.finished_warps = at<int>(scratch, layout.finished_warps);
  return g;
}

template <typename T>
void run(const Launcher& on, const MoeParams& p, void* scratch) {
  const int chunk = chunk_tokens(p), tile = tile_tokens(p, chunk);
  const MoeScratch layout(p, chunk);
  gemm::Params gemms = describe_gemms(p, scratch, layout);
  int* const slot_of_route = at<int>(scratch, layout.slot_of_route);

  for (int64_t first = 0; first < p.tokens; first += chunk) {
    const int tokens = lesser<int64_t>(chunk, p.tokens - first);
    gemms.gemms[0].in = static_cast<const T*>(p.x) + first * p.hidden;

    const int ids = tokens * p.routes.top_k, threads = sort_threads(ids, p.routes.experts());
    const SortParams sort{p.routes,
                          first,
                          tokens,
                          tile,
                          on.multiprocessors(),
                          at<int>(scratch, layout.token_of_slot),
                          slot_of_route,
                          gemms};
    on.launch_early(p.routes.wide_ids ? sort_kernel<int64_t> : sort_kernel<int32_t>,
                    ceil_div(ids, threads * kSortedPerThread), threads, 0, sort);

    gemm::launch<T>(on, gemms, tile);

    const SumParams sum{p.routes, first, slot_of_route, gemms.gemms[1].out, p.out, p.hidden};
    on.launch_early(sum_kernel<T>, dim3(ceil_div(p.hidden, kSumThreads * kSumVector), tokens),
                    kSumThreads, 0, sum);
  }
}

}  // namespace

size_t fused_moe_scratch_bytes(const MoeParams& p) { return MoeScratch(p, chunk_tokens(p)).bytes; }

void fused_moe(const MoeParams& p, void* scratch, Stream stream) {
  const Launcher on(stream);
  p.dtype == DType::kBFloat16 ? run<bf16>(on, p, scratch) : run<f16>(on, p, scratch);
}

}  // namespace moe::cuda
