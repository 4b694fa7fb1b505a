// Times and checks builds of the kernel library side by side, with neither Paddle nor PyTorch.
//
// The cells, the routing and the timing method are those of fused_moe.py. Each build is loaded with
// dlopen and packs the weights itself, so builds may differ in all but the structs of csrc/ops and
// the size of a packed matrix.
#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <numeric>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "cuda/runtime/gpu.h"
#include "ops/fused_moe.h"
#include "ops/pack.h"

namespace {

constexpr char kUsage[] =
    "usage: driver LIBRARY[:w4a8]... [--shapes NAME|E,k,H,I...] [--tokens T...] [--skew S]";
constexpr int kReplays = 21, kWarmUp = 2, kPoisonedReplays = 4, kCheckedRows = 32;
constexpr double kTolerance = 0.006, kW4a8Tolerance = 0.08;

using bf16 = __nv_bfloat16;

struct Shape {
  std::string name;
  int experts, top_k, hidden, intermediate;
};

const std::vector<Shape> kShapes = {{"qwen3-30b", 128, 8, 2048, 768},
                                    {"dsv3-tp8", 256, 8, 7168, 256},
                                    {"dsv3-ep8", 32, 8, 7168, 2048},
                                    {"ernie-21b", 64, 6, 2560, 1536}};
const std::vector<int> kTokens = {1, 8, 32, 128, 512, 2048, 8192};

void require(bool condition, const std::string& message) {
  if (!condition) throw std::runtime_error(message);
}

// ---- The device ----

void check(cudaError_t error) {
  if (error != cudaSuccess) throw std::runtime_error(cudaGetErrorString(error));
}

// A blocking stream, so that cudaMemcpy is ordered with it.
cudaStream_t stream;

template <typename Body>
__global__ void for_each_kernel(int64_t count, Body body) {
  const int64_t stride = int64_t{gridDim.x} * blockDim.x;
  for (int64_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride) body(i);
}

template <typename Body>
void for_each(int64_t count, Body body) {
  const int blocks = std::min<int64_t>(moe::ceil_div(count, 256), 1 << 16);
  for_each_kernel<<<blocks, 256, 0, stream>>>(count, body);
  check(cudaGetLastError());
}

template <typename T>
struct Array {
  int64_t size;
  T* data;

  explicit Array(int64_t count) : size(count) { check(cudaMalloc(&data, bytes())); }
  explicit Array(const std::vector<T>& host) : Array(host.size()) {
    check(cudaMemcpy(data, host.data(), bytes(), cudaMemcpyHostToDevice));
  }
  Array(Array&& other) noexcept : size(other.size), data(other.data) { other.data = nullptr; }
  ~Array() { cudaFree(data); }

  size_t bytes() const { return size * sizeof(T); }
  void fill(int byte) const { check(cudaMemsetAsync(data, byte, bytes(), stream)); }
  void poison() const { fill(0xFF); }  // NaN in every float format
  std::vector<T> to_host() const {
    std::vector<T> host(size);
    check(cudaMemcpy(host.data(), data, bytes(), cudaMemcpyDeviceToHost));
    return host;
  }
};

template <typename T, typename Element>
Array<T> tabulate(int64_t count, Element element) {
  Array<T> array(count);
  T* const data = array.data;
  for_each(count, [=] __device__(int64_t i) { data[i] = element(i); });
  return array;
}

template <typename Predicate>
bool any(int64_t count, Predicate predicate) {
  const Array<int> found(std::vector{0});
  int* const flag = found.data;
  for_each(count, [=] __device__(int64_t i) {
    if (predicate(i)) *flag = 1;
  });
  return found.to_host()[0];
}

// ---- Timing ----

using Graph = std::shared_ptr<CUgraphExec_st>;

template <typename Work>
Graph capture(Work work) {
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  work();
  check(cudaStreamEndCapture(stream, &graph));
  check(cudaGraphInstantiate(&executable, graph, 0));
  check(cudaGraphDestroy(graph));
  return Graph(executable, cudaGraphExecDestroy);
}

// 192 KB of straight code. Without it a kernel that ran last time would still be in the instruction
// caches, which in a model it never is.
__global__ void evict_code(float* never, float a) {
  float x = threadIdx.x;
#pragma unroll
  for (int i = 0; i < 48; ++i)
#pragma unroll
    for (int j = 0; j < 256; ++j) x = fmaf(x, a, a);
  if (x < 0) *never = x;
}

// The median microseconds of each graph. They take turns, so a drifting clock treats all alike.
std::vector<double> time_replays(const std::vector<Graph>& graphs) {
  // Evict by reading: writing would leave dirty lines for the timed kernels to pay for.
  const Array<int4> evict(32 << 20);
  evict.fill(0);
  int4* const zeros = evict.data;
  const size_t turns = (kWarmUp + kReplays) * graphs.size();
  std::vector<cudaEvent_t> events(2 * turns);
  for (cudaEvent_t& event : events) check(cudaEventCreate(&event));
  for (size_t turn = 0; turn < turns; ++turn) {
    evict_code<<<moe::cuda::kMaxMultiprocessors, 32, 0, stream>>>(nullptr, 1);
    for_each(evict.size, [=] __device__(int64_t i) {
      const int4 v = zeros[i];
      if (v.x | v.y | v.z | v.w) zeros[0] = v;  // never, but the compiler must keep the load
    });
    check(cudaEventRecord(events[2 * turn], stream));
    check(cudaGraphLaunch(graphs[turn % graphs.size()].get(), stream));
    check(cudaEventRecord(events[2 * turn + 1], stream));
  }
  check(cudaStreamSynchronize(stream));

  std::vector<double> medians;
  for (size_t graph = 0; graph < graphs.size(); ++graph) {
    float ms[kReplays];
    for (int i = 0; i < kReplays; ++i) {
      const size_t turn = (kWarmUp + i) * graphs.size() + graph;
      check(cudaEventElapsedTime(&ms[i], events[2 * turn], events[2 * turn + 1]));
    }
    std::sort(ms, ms + kReplays);
    medians.push_back(1e3 * ms[kReplays / 2]);
  }
  for (cudaEvent_t event : events) check(cudaEventDestroy(event));
  return medians;
}

double time_tiny_graph() {
  const auto work = [] { for_each(1, [] __device__(int64_t) {}); };
  work();
  return time_replays({capture(work)})[0];
}

// ---- The problem, drawn as problem.py draws it ----

// SplitMix64.
__device__ uint64_t random_bits(int seed, int64_t i) {
  uint64_t z = ((uint64_t(seed) << 48) + i + 1) * 0x9E3779B97F4A7C15;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9;
  z = (z ^ z >> 27) * 0x94D049BB133111EB;
  return z ^ z >> 31;
}

__device__ float uniform(int seed, int64_t i, float low, float high) {
  return low + (high - low) * (random_bits(seed, i) >> 40) * 0x1p-24f;
}

// [experts, rows, k] as checkpoints store it.
struct Weight {
  int experts, rows, k;
  Array<uint64_t> codes;  // a block of 16 in each
  Array<__nv_fp8_e4m3> scales;
  Array<float> global;
};

Weight random_weight(int seed, int experts, int rows, int k) {
  const int64_t blocks = int64_t{experts} * rows * (k / 16);
  const float gain = 1 / (800 * sqrtf(k));
  const auto code = [=] __device__(int64_t i) { return random_bits(seed, i); };
  const auto scale = [=] __device__(int64_t i) {
    return __nv_fp8_e4m3(uniform(seed + 1, i, 64, 448));
  };
  const auto global = [=] __device__(int64_t i) { return gain * uniform(seed + 2, i, .75, 1.25); };
  return {experts,
          rows,
          k,
          tabulate<uint64_t>(blocks, code),
          tabulate<__nv_fp8_e4m3>(blocks, scale),
          tabulate<float>(experts, global)};
}

// What torch.rand gives on the CPU.
std::vector<float> torch_rand(int seed, size_t count) {
  std::mt19937 generator(seed);
  std::vector<float> values(count);
  for (float& value : values) value = (generator() & 0xFFFFFF) * 0x1p-24f;
  return values;
}

// The ids of problem.random_batch: the time of a small batch depends on how many experts it meets.
// With a skew they are the same only if E is a multiple of 16, as torch.randn works in sixteens.
std::vector<int> random_ids(const Shape& s, int tokens, float skew) {
  const std::vector<float> u = torch_rand(4, moe::round_up(s.experts, 16));
  std::vector<float> popularity(s.experts);
  for (int e = 0; e < s.experts; ++e) {
    const float radius = sqrtf(-2 * logf(1 - u[e & ~8])), angle = 2 * M_PI * u[e | 8];
    popularity[e] = expf(skew * radius * (e & 8 ? sinf(angle) : cosf(angle)));
  }
  std::vector<float> keys = torch_rand(1, size_t(tokens) * s.experts);
  std::vector<int> ids, order(s.experts);
  for (int token = 0; token < tokens; ++token) {
    float* const key = &keys[size_t(token) * s.experts];
    for (int e = 0; e < s.experts; ++e) key[e] = logf(key[e]) / popularity[e];
    std::iota(order.begin(), order.end(), 0);
    const auto last = order.begin() + s.top_k;
    std::partial_sort(order.begin(), last, order.end(),
                      [&](int a, int b) { return key[a] > key[b]; });
    ids.insert(ids.end(), order.begin(), last);
  }
  return ids;
}

// A cell takes the first rows of the batch.
struct Problem {
  Shape shape;
  Weight gate, up, down;
  Array<bf16> x;
  Array<int> ids;
  Array<float> weights;
};

Problem random_problem(const Shape& s, int64_t tokens, float skew) {
  const int top_k = s.top_k;
  const auto normal = [] __device__(int64_t i) {
    return bf16(sqrtf(-2 * logf(1 - uniform(0, i, 0, 1))) * cosf(uniform(1, i, 0, 2 * M_PI)));
  };
  const auto weight = [=] __device__(int64_t i) { return uniform(2, i, .5, 1.5) / top_k; };
  return {s,
          random_weight(10, s.experts, s.intermediate, s.hidden),
          random_weight(20, s.experts, s.intermediate, s.hidden),
          random_weight(30, s.experts, s.hidden, s.intermediate),
          tabulate<bf16>(tokens * s.hidden, normal),
          Array(random_ids(s, tokens, skew)),
          tabulate<float>(tokens * top_k, weight)};
}

// ---- The float32 reference, which shares no code with the library ----

struct Matrices {
  const uint64_t* codes;
  const __nv_fp8_e4m3* scales;
  const float* global;
  int64_t rows, blocks;

  explicit Matrices(const Weight& w)
      : codes(w.codes.data),
        scales(w.scales.data),
        global(w.global.data),
        rows(w.rows),
        blocks(w.k / 16) {}

  template <typename T>
  __device__ float dot(int expert, int row, const T* x) const {
    constexpr uint32_t kHalves = 0xC8643210;  // a nibble for each of 0, 0.5, 1, 1.5, 2, 3, 4, 6
    float sum = 0;
    for (int64_t block = 0, at = (expert * rows + row) * blocks; block < blocks; ++block, ++at) {
      const float half = float(scales[at]) * global[expert] / 2;
      for (int i = 0; i < 16; ++i) {
        const int code = codes[at] >> 4 * i & 15;
        sum += (kHalves >> 4 * (code & 7) & 15) * (code & 8 ? -half : half) * float(*x++);
      }
    }
    return sum;
  }
};

// Rows spread over the batch, its last one included.
struct Sample {
  int64_t tokens;

  __host__ __device__ int64_t rows() const { return tokens < kCheckedRows ? tokens : kCheckedRows; }
  __device__ int64_t token(int row) const { return row ? row * (tokens - 1) / (rows() - 1) : 0; }
};

std::vector<float> reference(const Problem& p, Sample sample) {
  const int top_k = p.shape.top_k, hidden = p.shape.hidden, width = p.shape.intermediate;
  const Matrices gate(p.gate), up(p.up), down(p.down);
  const bf16* const x = p.x.data;
  const int* const ids = p.ids.data;
  const float* const weights = p.weights.data;

  const auto activate = [=] __device__(int64_t i) {
    const int64_t token = sample.token(i / width / top_k);
    const int expert = ids[token * top_k + i / width % top_k];
    const float g = gate.dot(expert, i % width, x + token * hidden);
    return g / (1 + expf(-g)) * up.dot(expert, i % width, x + token * hidden);
  };
  const Array<float> activations = tabulate<float>(sample.rows() * top_k * width, activate);
  const float* const activation = activations.data;

  const auto combine = [=] __device__(int64_t i) {
    float sum = 0;
    for (int64_t row = i / hidden, choice = 0; choice < top_k; ++choice) {
      const int64_t route = sample.token(row) * top_k + choice;
      const float* const in = activation + (row * top_k + choice) * width;
      sum += weights[route] * down.dot(ids[route], i % hidden, in);
    }
    return sum;
  };
  return tabulate<float>(sample.rows() * hidden, combine).to_host();
}

// NaN unless all of `out` is finite.
double relative_error(const Array<bf16>& out, Sample sample, const std::vector<float>& expected) {
  const bf16* const data = out.data;
  if (any(out.size, [=] __device__(int64_t i) { return !isfinite(float(data[i])); })) return NAN;
  const int hidden = out.size / sample.tokens;
  const auto pick = [=] __device__(int64_t i) {
    return float(data[sample.token(i / hidden) * hidden + i % hidden]);
  };
  const std::vector<float> actual = tabulate<float>(expected.size(), pick).to_host();
  double error = 0, norm = 0;
  for (size_t i = 0; i < actual.size(); ++i)
    error += std::pow(actual[i] - expected[i], 2), norm += std::pow(expected[i], 2);
  return std::sqrt(error / norm);
}

bool same_bits(const Array<bf16>& first, const Array<bf16>& second) {
  const auto *a = reinterpret_cast<uint32_t*>(first.data),
             *b = reinterpret_cast<uint32_t*>(second.data);
  return !any(first.size / 2, [=] __device__(int64_t i) { return a[i] != b[i]; });
}

// ---- The builds ----

struct Library {
  decltype(&moe::cuda::pack) pack;
  decltype(&moe::cuda::fused_moe_workspace_bytes) workspace_bytes;
  decltype(&moe::cuda::fused_moe) fused_moe;
  bool w4a8;

  explicit Library(const std::string& word) {
    const std::string path = word.substr(0, word.rfind(":w4a8"));
    w4a8 = path != word;
    void* const handle = dlopen(std::filesystem::absolute(path).c_str(), RTLD_NOW | RTLD_LOCAL);
    if (!handle) throw std::runtime_error(dlerror());
    const auto find = [&](auto& function, const char* name) {
      function = reinterpret_cast<std::decay_t<decltype(function)>>(dlsym(handle, name));
      if (!function) throw std::runtime_error(dlerror());
    };
    find(pack, "_ZN3moe4cuda4packERKNS_12RepackParamsEPyNS0_6StreamE");
    find(workspace_bytes, "_ZN3moe4cuda25fused_moe_workspace_bytesERKNS_9MoeParamsE");
    find(fused_moe, "_ZN3moe4cuda9fused_moeERKNS_9MoeParamsEPvNS0_6StreamE");
  }
};

Array<moe::packed::Tile> pack(const Library& library, const std::vector<const Weight*>& parts) {
  moe::RepackParams p{};
  p.w4a8 = library.w4a8;
  for (const Weight* part : parts) {
    p.codes[p.parts] = part->codes.data;
    p.scales[p.parts++] = reinterpret_cast<uint8_t*>(part->scales.data);
    p.matrices = part->experts, p.rows = part->rows, p.k = part->k;
  }
  Array<moe::packed::Tile> tiles(p.matrices * p.n_tiles() * moe::k_tiles_of(p.k));
  p.tiles = tiles.data;
  const Array<moe::ScaleId> workspace(1);
  require(library.pack(p, workspace.data, {stream, 0}) == moe::kNoScale, "packing refused a scale");
  return tiles;
}

// A problem's weights, as one build packed them.
struct Layer {
  const Library& kernels;
  Array<moe::packed::Tile> gate_up, down;
};

moe::MoeParams describe(const Problem& problem, const Layer& layer, int tokens) {
  moe::MoeParams p{};
  p.x = problem.x.data, p.dtype = moe::DType::kBFloat16, p.tokens = tokens;
  const Shape& s = problem.shape;
  const auto scale = [](const Weight& w) { return moe::GlobalScale{w.global.data, 0}; };
  p.routes.ids = problem.ids.data, p.routes.top_k = s.top_k, p.routes.routed = s.experts;
  p.routes.weights = problem.weights.data, p.routes.weights_dtype = moe::DType::kFloat32;
  p.gate_up = moe::Weights::nvfp4(layer.gate_up.data, s.intermediate, s.hidden, scale(problem.up),
                                  scale(problem.gate));
  p.down = moe::Weights::nvfp4(layer.down.data, s.hidden, s.intermediate, scale(problem.down));
  p.gate_up.w4a8 = p.down.w4a8 = layer.kernels.w4a8;
  return p;
}

struct Result {
  double us, error;
  bool repeats;
};

// One result for each build. They share the output and the workspace.
std::vector<Result> measure(const Problem& problem, const std::vector<Layer>& layers, int tokens) {
  size_t workspace_bytes = 1;
  for (const Layer& layer : layers)
    workspace_bytes =
        std::max(workspace_bytes, layer.kernels.workspace_bytes(describe(problem, layer, tokens)));
  const Array<char> workspace(workspace_bytes);
  const Array<bf16> eager(int64_t{tokens} * problem.shape.hidden), replayed(eager.size);
  const std::vector<float> expected = reference(problem, {tokens});

  std::vector<Result> results;
  std::vector<Graph> graphs;
  for (const Layer& layer : layers) {
    moe::MoeParams p = describe(problem, layer, tokens);
    const auto call = [&] { layer.kernels.fused_moe(p, workspace.data, {stream, 0}); };
    eager.poison(), workspace.fill(0);
    p.out = eager.data;
    call();
    p.out = replayed.data;
    graphs.push_back(capture(call));
    // What the last call left in the workspace would hide a read that comes before its write.
    bool repeats = true;
    for (int i = 0; i < kPoisonedReplays; ++i) {
      replayed.poison(), workspace.poison();
      check(cudaGraphLaunch(graphs.back().get(), stream));
      repeats &= same_bits(eager, replayed);
    }
    results.push_back({0, relative_error(eager, {tokens}, expected), repeats});
  }
  const std::vector<double> times = time_replays(graphs);
  for (size_t i = 0; i < results.size(); ++i) results[i].us = times[i];
  return results;
}

// ---- The command ----

Shape shape_named(const std::string& name) {
  for (const Shape& shape : kShapes)
    if (shape.name == name) return shape;
  Shape s{name, 0, 0, 0, 0};
  char rest;
  const int fields = sscanf(name.c_str(), "%d,%d,%d,%d%c", &s.experts, &s.top_k, &s.hidden,
                            &s.intermediate, &rest);
  require(fields == 4, "a shape is a known name or E,k,H,I, not " + name);
  require(
      s.top_k > 0 && s.top_k <= std::min(s.experts, moe::kMaxTopK) && s.experts <= moe::kMaxExperts,
      "E or k is out of range in " + name);
  for (int width : {s.hidden, s.intermediate})
    require(width > 0 && width <= moe::kMaxWidth && width % 16 == 0,
            "H or I is out of range, or no multiple of 16, in " + name);
  return s;
}

struct Options {
  std::vector<std::string> libraries;
  std::vector<Shape> shapes;
  std::vector<int> tokens;
  float skew = 0;

  explicit Options(const std::vector<std::string>& words) {
    std::string flag;
    for (const std::string& word : words) {
      char* end;
      const double number = strtod(word.c_str(), &end);
      if (word == "--shapes" || word == "--tokens" || word == "--skew") {
        flag = word;
      } else if (flag.empty() && word[0] != '-') {
        libraries.push_back(word);
      } else if (flag == "--shapes") {
        shapes.push_back(shape_named(word));
      } else if (flag == "--tokens" && !*end && number >= 1 && number < 1e9) {
        tokens.push_back(number);
      } else {
        require(flag == "--skew" && !*end, "unexpected " + word + "\n" + kUsage);
        skew = number;
      }
    }
    require(!libraries.empty(), kUsage);
    if (shapes.empty()) shapes = kShapes;
    if (tokens.empty()) tokens = kTokens;
  }
};

// Returns whether every result was right and repeated.
bool run(const Options& options) {
  const std::vector<Library> libraries(options.libraries.begin(), options.libraries.end());
  cudaDeviceProp device;
  check(cudaGetDeviceProperties(&device, 0));
  check(cudaStreamCreate(&stream));
  printf("%s, skew %g. A graph of one empty kernel takes %.1f us.\n", device.name, options.skew,
         time_tiny_graph());
  for (size_t i = 0; i < libraries.size(); ++i)
    printf("build %zu: %s\n", i + 1, options.libraries[i].c_str());
  printf("%-20s%6s", "shape", "tokens");
  for (size_t i = 0; i < libraries.size(); ++i) printf(" |       us  vs 1  error check");
  printf("\n");

  bool passed = true;
  std::vector<double> log_sums(libraries.size());
  const int most_tokens = *std::max_element(options.tokens.begin(), options.tokens.end());
  for (const Shape& shape : options.shapes) {
    const Problem p = random_problem(shape, most_tokens, options.skew);
    std::vector<Layer> layers;
    for (const Library& library : libraries)
      layers.push_back({library, pack(library, {&p.gate, &p.up}), pack(library, {&p.down})});
    for (int tokens : options.tokens) {
      printf("%-20s%6d", shape.name.c_str(), tokens);  // first, to name a cell that hangs
      const std::vector<Result> results = measure(p, layers, tokens);
      for (size_t i = 0; i < results.size(); ++i) {
        const auto [us, error, repeats] = results[i];
        const bool right = error < (libraries[i].w4a8 ? kW4a8Tolerance : kTolerance);
        printf(" | %8.1f %5.3f %6.4f %-5s", us, results[0].us / us, error,
               !right ? "WRONG" : (repeats ? "ok" : "FLAKY"));
        passed &= right && repeats;
        log_sums[i] += std::log(us);
      }
      printf("\n");
    }
  }
  const int cells = options.shapes.size() * options.tokens.size();
  printf("%-26s", "geometric mean");
  for (double sum : log_sums)
    printf(" | %8.1f %5.3f %12s", std::exp(sum / cells), std::exp((log_sums[0] - sum) / cells), "");
  printf("\n");
  return passed;
}

}  // namespace

int main(int argc, char** argv) {
  setbuf(stdout, nullptr);
  try {
    return run(Options({argv + 1, argv + argc})) ? 0 : 1;
  } catch (const std::exception& error) {
    fprintf(stderr, "driver: %s\n", error.what());
    return 2;
  }
}
