// Expert parallelism over peer memory, with every rank in this process: each on its own stream and
// its own share of the multiprocessors. A rank's graph holds two different layers, and delays them
// at random. Each result must be near that of fused_moe, rank by rank, and then repeat bit for bit.
//
//   simulated_ranks [replays of each case]
#include <cstdio>
#include <deque>

#include "cuda/comm/peer_memory.h"
#include "operands.h"

namespace moe::test {
namespace {

constexpr int kRoutings = 5, kExperts = 37, kThreads = 256;

struct Case {
  const char* name;
  int ranks;
  WeightType type;
  DType dtype;
  int shared, capacity;
  bool decode = true;
  bool extras = false;
  size_t bytes = 64 << 20;
  bool crowded = false;  // the grids are too large for all to be resident
};

struct Tally {
  unsigned replays, changed_words;
};

__global__ void delay_kernel(const Tally* tally, unsigned seed) {
  const unsigned draw = ((tally->replays + 1) * 2654435761u ^ seed) * 2246822519u >> 12;
  const long long start = clock64(), clocks = draw % 4 ? 0 : draw % 100000;
  while (clock64() - start < clocks) continue;
}

__global__ void draw_kernel(const Tally* tally, const int32_t* variants, int32_t* ids, int words) {
  for (int i = threadIdx.x; i < words; i += kThreads)
    ids[i] = variants[tally->replays % kRoutings * words + i];
}

// Keeps the first result of each routing.
__global__ void compare_kernel(Tally* tally, uint32_t* kept, uint32_t* out, int words) {
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < words; i += gridDim.x * kThreads) {
    uint32_t& first = kept[tally->replays % kRoutings * words + i];
    if (tally->replays < kRoutings) first = out[i];
    if (first != out[i]) atomicAdd(&tally->changed_words, 1);
    out[i] = ~0u;
  }
}

__global__ void count_kernel(Tally* tally) { ++tally->replays; }

// One rank's part of a layer.
struct Share {
  PeerMoeParams p{};
  int first_expert, words;
  const int32_t* variants;
  uint32_t* kept;

  int routes() const { return p.tokens * p.routes.top_k; }
};

// The second rank has no tokens, and only the first a full batch. The first routing sends all
// tokens to one expert, and the others to ever more.
Share share_of(const Case& c, Operands& o, int layer, int rank) {
  const int hidden = layer ? 528 : 1040, top_k = layer ? 3 : 6;
  const int each = kExperts / c.ranks, extra = kExperts % c.ranks, routed = each + (rank < extra);
  const int tokens = rank == 1 && c.ranks > 2 ? 0 : c.capacity - c.capacity * rank / c.ranks;
  Share s;
  o.fill(s.p, c.type, routed + c.shared, hidden, layer ? 80 : 208, c.extras);
  s.first_expert = rank * each + min(rank, extra), s.words = tokens * hidden / 2;
  s.p.all_experts = kExperts, s.p.capacity = c.capacity, s.p.decode = c.decode, s.p.layer = layer;
  s.p.dtype = c.dtype, s.p.tokens = tokens, s.p.routes = o.routes(tokens, top_k, routed);
  s.p.routes.shared = c.shared;
  s.p.x = o.values(c.dtype, 2 * s.words), s.p.out = o.blank<uint32_t>(s.words);
  std::mt19937 random(rank);
  std::vector<int32_t> ids;
  for (int routing = 0; routing < kRoutings; ++routing)
    for (int i = 0; i < s.routes(); ++i)
      ids.push_back(kExperts - 1 - int(random() % (1 + routing * kExperts / (kRoutings - 1))));
  s.variants = o.copy_of(ids), s.kept = o.blank<uint32_t>(kRoutings * s.words);
  return s;
}

// The worst relative error of a rank's first results, from the sum of a fused_moe for each rank.
double error_of(const Share& own, const std::vector<Share>& layer) {
  double worst = 0;
  for (int routing = 0; own.words && routing < kRoutings; ++routing) {
    std::vector<float> expected(2 * own.words);
    for (const Share& other : layer) {
      Operands o;
      MoeParams p = own.p;
      static_cast<Experts&>(p) = other.p;
      p.routes.ids = own.variants + routing * own.routes();
      p.routes.routed = other.p.routes.routed, p.routes.expert_offset = other.first_expert;
      if (&other != &own) p.routes.shared = 0;
      RUN_WITH_WORKSPACE(fused_moe, p, o);
      const std::vector<float> part = fetch_floats(p.out, p.dtype, expected.size());
      for (size_t i = 0; i < part.size(); ++i) expected[i] += part[i];
    }
    const std::vector<float> got =
        fetch_floats(own.kept + routing * own.words, own.p.dtype, expected.size());
    double error = 0, norm = 1e-30;
    for (size_t i = 0; i < got.size(); ++i)
      error += std::pow(got[i] - expected[i], 2), norm += std::pow(expected[i], 2);
    worst = max(worst, std::isfinite(error) ? std::sqrt(error / norm) : 1e30);
  }
  return worst;
}

class Rank {
 public:
  Rank(const Case& c, Operands& o, int rank)
      : memory(0, rank, c.ranks, c.bytes, 10), tally_(o.copy_of(std::vector<Tally>(1))) {
    check(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
  }

  ~Rank() { memory.free(), cudaGraphExecDestroy(graph_), cudaStreamDestroy(stream_); }

  // An eager call might load a kernel, which waits for the ranks that are waiting for this one.
  void capture(Operands& o, std::initializer_list<const Share*> layers) {
    std::vector<void*> workspaces;
    check(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed));
    for (const Share* s : layers) {
      int32_t* const ids = static_cast<int32_t*>(const_cast<void*>(s->p.routes.ids));
      delay_kernel<<<1, 1, 0, stream_>>>(tally_, 977 * s->first_expert + s->p.layer);
      draw_kernel<<<1, kThreads, 0, stream_>>>(tally_, s->variants, ids, s->routes());
      cuda::peer_moe(s->p, memory, [&](size_t bytes) { return o.blank<char>(bytes); },
                     {stream_, 0});
      compare_kernel<<<8, kThreads, 0, stream_>>>(tally_, s->kept, static_cast<uint32_t*>(s->p.out),
                                                  s->words);
    }
    count_kernel<<<1, 1, 0, stream_>>>(tally_);
    cudaGraph_t graph;
    check(cudaStreamEndCapture(stream_, &graph));
    check(cudaGraphGetNodes(graph, nullptr, &launches));
    launches -= 3 * layers.size() + 1;
    check(cudaGraphInstantiateWithFlags(&graph_, graph, 0));
    check(cudaGraphUpload(graph_, stream_));
    check(cudaGraphDestroy(graph));
  }

  void replay() { check(cudaGraphLaunch(graph_, stream_)); }
  Tally tally() const { return fetch(tally_, 1)[0]; }

  cuda::PeerMemory memory;
  size_t launches;  // of both layers

 private:
  Tally* tally_;
  cudaStream_t stream_;
  cudaGraphExec_t graph_ = nullptr;
};

bool passes(const Case& c, int replays) {
  int multiprocessors;
  check(cudaDeviceGetAttribute(&multiprocessors, cudaDevAttrMultiProcessorCount, 0));
  const int share = c.crowded ? multiprocessors * 3 / 4 : multiprocessors / c.ranks;
  setenv("PADDLE_MOE_OPS_FORCE_MULTIPROCESSORS", std::to_string(share).c_str(), 1);
  std::printf("%s: ", c.name), std::fflush(stdout);

  Operands o;
  std::vector<Share> layers[2];
  std::deque<Rank> ranks;
  for (int rank = 0; rank < c.ranks; ++rank) {
    ranks.emplace_back(c, o, rank);
    for (const int layer : {0, 1}) layers[layer].push_back(share_of(c, o, layer, rank));
  }
  for (int rank = 0; rank < c.ranks; ++rank) {
    for (const Rank& other : ranks) ranks[rank].memory.map_in_process(other.memory);
    ranks[rank].capture(o, {&layers[0][rank], &layers[1][rank]});
    const bool one_each = c.decode && !layers[0][rank].p.w4a4();
    require(!one_each || ranks[rank].launches == 2, "a call in decode took more than one launch");
  }
  check(cudaDeviceSynchronize());
  for (int i = 0; i < replays; ++i)
    for (Rank& rank : ranks) rank.replay();
  check(cudaDeviceSynchronize());

  double error = 0;
  unsigned changed = 0, calls = 2 * replays;
  for (const Rank& rank : ranks)
    changed += rank.tally().changed_words, calls = min(calls, 2 * rank.tally().replays);
  for (const auto& layer : layers)
    for (const Share& own : layer) error = max(error, error_of(own, layer));
  std::printf("%u calls, %u changed words, error %.4f\n", calls, changed, error);
  // Sums in another order move a few of the activations to other 8-bit or 4-bit codes.
  const double tolerance = c.type.w4a8 || c.extras ? 0.02 : 0.006;
  return calls == 2 * replays && changed == 0 && error < tolerance;
}

}  // namespace
}  // namespace moe::test

int main(int count, char** arguments) {
  using namespace moe::test;
  constexpr moe::DType kBf16 = moe::DType::kBFloat16, kF16 = moe::DType::kFloat16;
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 1);  // ranks that shared a queue would deadlock
  const int replays = moe::max(count > 1 ? std::atoi(arguments[1]) : 5000, kRoutings + 1);
  const Case cases[] = {
      {"decode, 2 ranks", 2, kNvfp4, kBf16, 0, 1},
      {"decode, 8 ranks, shared experts", 8, kNvfp4, kF16, 2, 40},
      {"decode, W4A8, 3 ranks", 3, kFaintW4a8, kBf16, 1, 70, true, true},
      {"decode, late blocks", 2, kNvfp4, kBf16, 1, 24, true, false, 64 << 20, true},
      {"decode, W4A4 in a chain", 4, kNvfp4, kBf16, 0, 9, true, true},
      {"prefill, floats in three rounds", 4, kF16, kF16, 0, 130, false, false, 1 << 20},
      {"prefill, W4A8, shared experts", 2, kW4a8, kBf16, 1, 700, false},
  };
  const bool w4a8 = has_w4a8();
  bool passed = true;
  for (const Case& c : cases)
    if (w4a8 || !c.type.w4a8) passed &= passes(c, replays);
  return !passed;
}
