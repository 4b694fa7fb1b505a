// Replays graphs of an MoE 125,000 times on each kernel, with routing that changes every time, and
// counts the results that differ from the eager call's. All of that is in the graph, so the host
// only launches, and each replay meets the workspace that the one before left.
#include <cstdio>

#include "operands.h"

namespace moe::test {
namespace {

constexpr int kTokenCounts[] = {1, 6, 40, 150};
constexpr int kReplays = 25000;  // of each case
constexpr int kExperts = 36, kTopK = 4, kHidden = 1040, kWidth = 208;
constexpr int kRoutings = 61, kThreads = 256;

struct Tally {
  unsigned replays, routing;
  unsigned long long changed_words;
};

__global__ void draw_kernel(Tally* tally, const int32_t* routings, int32_t* ids, int routes) {
  const unsigned routing = (tally->replays * 2654435761u >> 8) % kRoutings;
  __syncthreads();
  for (int i = threadIdx.x; i < routes; i += kThreads) ids[i] = routings[routing * routes + i];
  if (threadIdx.x == 0) ++tally->replays, tally->routing = routing;
}

__global__ void compare_kernel(Tally* tally, const uint32_t* eager, uint32_t* out, int words) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i >= words) return;
  if (out[i] != eager[tally->routing * words + i]) atomicAdd(&tally->changed_words, 1);
  out[i] = ~0u;
}

// From even ones to those that leave most experts idle.
std::vector<int32_t> random_routings(int routes) {
  std::mt19937 random;
  std::vector<int32_t> ids;
  for (int routing = 0; routing < kRoutings; ++routing) {
    const int first = random() % kExperts, busy = 1 + random() % kExperts;
    for (int i = 0; i < routes; ++i)
      ids.push_back(random() % 8 ? static_cast<int>((first + random() % busy) % kExperts) : -1);
  }
  return ids;
}

bool replays_agree(const char* kernel, int tokens, DType dtype, WeightType type) {
  const int routes = tokens * kTopK, words = tokens * kHidden / 2;
  Operands o;
  MoeParams p{};
  o.fill(p, type, kExperts, kHidden, kWidth, false);
  p.routes = o.routes(tokens, kTopK, kExperts), p.tokens = tokens;
  p.x = o.values(dtype, 2 * words), p.dtype = dtype;
  void* const workspace = o.blank<char>(cuda::fused_moe_workspace_bytes(p));

  const int32_t* const routings = o.copy_of(random_routings(routes));
  uint32_t* const eager = o.blank<uint32_t>(kRoutings * words);
  int32_t* const ids = o.blank<int32_t>(routes);
  p.routes.ids = ids;
  for (int routing = 0; routing < kRoutings; ++routing) {
    transfer(ids, routings + routing * routes, routes * sizeof(*ids));
    p.out = eager + routing * words;
    RUN(fused_moe, p, workspace);
  }
  require_finite(eager, dtype, kRoutings * 2 * words);

  uint32_t* const out = o.blank<uint32_t>(words);
  Tally* const tally = o.copy_of(std::vector<Tally>(1));
  p.out = out;
  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  check(cudaDeviceSynchronize());
  check(cudaStreamCreate(&stream));
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  draw_kernel<<<1, kThreads, 0, stream>>>(tally, routings, ids, routes);
  cuda::fused_moe(p, workspace, {stream, 0});
  compare_kernel<<<ceil_div(words, kThreads), kThreads, 0, stream>>>(tally, eager, out, words);
  check(cudaGetLastError());
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiateWithFlags(&executable, graph, 0));
  for (int i = 0; i < kReplays; ++i) check(cudaGraphLaunch(executable, stream));
  check(cudaStreamSynchronize(stream));
  check(cudaGraphExecDestroy(executable));
  check(cudaGraphDestroy(graph));
  check(cudaStreamDestroy(stream));

  const Tally result = fetch(tally, 1)[0];
  std::printf("%s kernel, %s, %d tokens: %u replays, %llu changed words\n", kernel,
              type ? "floats" : "NVFP4", tokens, result.replays, result.changed_words);
  std::fflush(stdout);
  return result.replays == kReplays && result.changed_words == 0;
}

}  // namespace
}  // namespace moe::test

int main() {
  using namespace moe;
  bool agree = true;
  for (const char* kernel : {"decode", "prefill"}) {
    setenv("PADDLE_MOE_OPS_FORCE_KERNEL", kernel, 1);
    for (const int tokens : test::kTokenCounts) {
      const DType dtype = tokens % 3 ? DType::kBFloat16 : DType::kFloat16;
      agree &= test::replays_agree(kernel, tokens, dtype, test::kNvfp4);
    }
    agree &= test::replays_agree(kernel, 40, DType::kBFloat16, DType::kBFloat16);
  }
  return !agree;
}
