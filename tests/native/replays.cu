// Replays graphs of an MoE or a block 125,000 times or more on each kernel, with routing that
// changes every time, and counts the results that differ from the eager call's. All of that is in
// the graph, so the host only launches, and each replay meets the workspace that the one before
// left.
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

__global__ void draw_kernel(Tally* tally, const int32_t* variants, int32_t* input, int words) {
  const unsigned routing = (tally->replays * 2654435761u >> 8) % kRoutings;
  __syncthreads();
  for (int i = threadIdx.x; i < words; i += kThreads) input[i] = variants[routing * words + i];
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

// `input` takes each of the kRoutings `variants` in turn. launch(out, stream) writes `words`.
template <typename Launch>
bool replays_agree(const std::string& name, Operands& o, DType dtype, const int32_t* variants,
                   int32_t* input, int input_words, int words, Launch launch) {
  uint32_t* const eager = o.blank<uint32_t>(kRoutings * words);
  for (int routing = 0; routing < kRoutings; ++routing) {
    transfer(input, variants + routing * input_words, input_words * sizeof(*input));
    launch(eager + routing * words, kDefaultStream);
  }
  require_finite(eager, dtype, kRoutings * 2 * words);

  uint32_t* const out = o.blank<uint32_t>(words);
  Tally* const tally = o.copy_of(std::vector<Tally>(1));
  cudaStream_t stream;
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  check(cudaDeviceSynchronize());
  check(cudaStreamCreate(&stream));
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  draw_kernel<<<1, kThreads, 0, stream>>>(tally, variants, input, input_words);
  launch(out, cuda::Stream{stream, 0});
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
  std::printf("%s: %u replays, %llu changed words\n", name.c_str(), result.replays,
              result.changed_words);
  std::fflush(stdout);
  return result.replays == kReplays && result.changed_words == 0;
}

bool moe_agrees(const std::string& kernel, int tokens, DType dtype, WeightType type) {
  const int routes = tokens * kTopK, words = tokens * kHidden / 2;
  Operands o;
  MoeParams p{};
  o.fill(p, type, kExperts, kHidden, kWidth, false);
  p.routes = o.routes(tokens, kTopK, kExperts), p.tokens = tokens;
  p.x = o.values(dtype, 2 * words), p.dtype = dtype;
  int32_t* const ids = o.blank<int32_t>(routes);
  p.routes.ids = ids;
  void* const workspace = o.blank<char>(cuda::fused_moe_workspace_bytes(p));
  const std::string name = kernel + " kernel, " +
                           (type.floats ? "floats, "
                            : type.w4a8 ? "W4A8, "
                                        : "NVFP4, ") +
                           std::to_string(tokens) + " tokens";
  return replays_agree(name, o, dtype, o.copy_of(random_routings(routes)), ids, routes, words,
                       [&](void* out, cuda::Stream stream) {
                         p.out = out;
                         cuda::fused_moe(p, workspace, stream);
                       });
}

// Its routing changes with its tokens.
bool block_agrees(int tokens, DType dtype, WeightType shared_type) {
  const int words = tokens * kHidden / 2;
  Operands o;
  BlockParams p = o.block(dtype, tokens, kExperts, kHidden, shared_type);
  int32_t* const x = o.blank<int32_t>(words);
  p.router.x = p.moe.x = x;
  void* const workspace = o.blank<char>(cuda::block_workspace_bytes(p));
  const auto* const variants = static_cast<int32_t*>(o.values(dtype, kRoutings * 2 * words));
  return replays_agree("block, " + std::to_string(tokens) + " tokens", o, dtype, variants, x, words,
                       words, [&](void* out, cuda::Stream stream) {
                         p.moe.out = out;
                         cuda::block(p, workspace, stream);
                       });
}

}  // namespace
}  // namespace moe::test

int main() {
  using namespace moe;
  bool agree = true;
  unsetenv("PADDLE_MOE_OPS_FORCE_KERNEL");
  agree &= test::moe_agrees("GEMV", 1, DType::kBFloat16, test::kNvfp4);
  agree &= test::moe_agrees("GEMV", 2, DType::kBFloat16, test::kNvfp4);
  agree &= test::moe_agrees("GEMV", 4, DType::kFloat16, test::kNvfp4);
  agree &= test::block_agrees(1, DType::kBFloat16, DType::kBFloat16);
  agree &= test::block_agrees(3, DType::kFloat16, test::kNvfp4);
  agree &= test::block_agrees(12, DType::kBFloat16, DType::kBFloat16);  // a chain of launches
  for (const char* kernel : {"decode", "prefill"}) {
    setenv("PADDLE_MOE_OPS_FORCE_KERNEL", kernel, 1);
    for (const int tokens : test::kTokenCounts) {
      const DType dtype = tokens % 3 ? DType::kBFloat16 : DType::kFloat16;
      agree &= test::moe_agrees(kernel, tokens, dtype, test::kNvfp4);
    }
    agree &= test::moe_agrees(kernel, 40, DType::kBFloat16, DType::kBFloat16);
    if (!test::has_w4a8()) continue;
    agree &= test::moe_agrees(kernel, 6, DType::kFloat16, test::kFaintW4a8);
    agree &= test::moe_agrees(kernel, 150, DType::kBFloat16, test::kW4a8);
  }
  return !agree;
}
