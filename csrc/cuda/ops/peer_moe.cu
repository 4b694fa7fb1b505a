// An MoE over peer memory, in as many rounds as the buffers need. Each is one launch of the Mega
// MoE kernel, or else fused_moe inside a chain.
#include <stdexcept>
#include <string>

#include "cuda/comm/chain.cuh"
#include "cuda/comm/peer_memory.h"
#include "cuda/kernels/launch.h"
#include "cuda/ops/fused_moe.h"

namespace moe::cuda {
namespace {

// FNV-1a, by words.
uint32_t signature_of(std::initializer_list<int64_t> terms) {
  uint64_t hash = 0xCBF29CE484222325;
  for (const int64_t term : terms) hash = (hash ^ term) * 0x100000001B3;
  return (hash ^ hash >> 32) | 1u << 31;
}

// Up to `count` of the tokens, from `first` on.
MoeParams slice(MoeParams p, int64_t first, int count) {
  first = min(first, p.tokens), p.tokens = min<int64_t>(p.tokens - first, count);
  const auto skip = [&](auto& array, int64_t pitch) {
    using Pointer = std::remove_reference_t<decltype(array)>;
    if (array)
      array = reinterpret_cast<Pointer>(reinterpret_cast<uintptr_t>(array) + first * pitch);
  };
  Routes& routes = p.routes;
  skip(p.x, p.hidden() * size_of(p.dtype)), skip(p.out, p.hidden() * size_of(p.dtype));
  skip(routes.ids, routes.top_k * sizeof(int32_t) << routes.int64_ids);
  skip(routes.weights, routes.top_k * size_of(routes.weights_dtype));
  skip(routes.shared_weights, sizeof(float));
  return p;
}

class Rounds {
 public:
  Rounds(const PeerMoeParams& p, const Peers& peers, const Launcher& on) : p_(p), on_(on) {
    const int64_t most = Round::most_tokens(peers, p.hidden(), p.routes.top_k);
    if (most == 0)
      throw std::runtime_error(
          "one token of each rank does not fit the peer memory: raise "
          "PADDLE_MOE_OPS_PEER_MEMORY_MIB");
    round_.peers = peers, round_.capacity = ceil_div(p.capacity, ceil_div(p.capacity, most));
    // A weighted input is rounded once for each route, so its receiver does that.
    round_.hidden = p.hidden(), round_.fp8 = p.down.w4a8 && !p.routes.weigh_inputs;
    round_.pitch = round_.fp8 ? round_up(p.hidden(), kRowBytes) : p.hidden() * size_of(p.dtype);
    aim(p);
    one_launch_ = takes_one_launch();
  }

  size_t workspace_bytes() const {
    Arena arena;
    if (one_launch_) return mega_workspace(mega_problem(p_, arena), arena), arena.bytes();
    size_t bytes = fused_moe_workspace_bytes(of_inbox());
    // Fewer tokens may need more, if they go through in fewer chunks.
    for (int64_t first = 0; p_.routes.shared && first < p_.tokens; first += round_.capacity)
      bytes = max(bytes,
                  fused_moe_workspace_bytes(of_shared_experts(slice(p_, first, round_.capacity))));
    return bytes;
  }

  void run(void* workspace) {
    const Routes& routes = p_.routes;
    for (int64_t first = 0; first < p_.capacity; first += round_.capacity) {
      const MoeParams own = slice(p_, first, round_.capacity);
      aim(own);
      round_.signature = signature_of({p_.layer, p_.decode, p_.capacity, first, one_launch_,
                                       p_.all_experts, routes.shared, routes.top_k, p_.hidden(),
                                       p_.intermediate(), static_cast<int>(p_.dtype), p_.down.w4a8,
                                       p_.w4a4(), routes.weigh_inputs, p_.batch_invariant});
      if (one_launch_)
        launch_one(own, workspace);
      else if (p_.dtype == DType::kBFloat16)
        launch_chain<bf16>(own, workspace);
      else
        launch_chain<f16>(own, workspace);
    }
  }

 private:
  int rank() const { return round_.peers.rank; }

  void aim(const MoeParams& own) {
    const Routes& r = own.routes;
    round_.x = own.x, round_.tokens = min<int64_t>(own.tokens, round_.capacity);
    round_.choices = {r.ids,          r.weights,          r.top_k,        r.int64_ids, r.top_k,
                      p_.all_experts, round_.peers.ranks, r.weights_dtype};
  }

  // ---- One launch ----

  int64_t products_bytes() const {
    return int64_t{round_.capacity} * p_.routes.fan_out() * p_.hidden() * size_of(p_.dtype);
  }

  // Every rank must come to the same answer, so each asks for the one with the most experts.
  bool takes_one_launch() const {
    const bool overflows = p_.dtype == DType::kFloat16;
    if (p_.down.format != Weights::kNvfp4 || p_.w4a4() || p_.routes.weigh_inputs ||
        p_.batch_invariant || products_bytes() << overflows > round_.peers.region_bytes)
      return false;
    MoeParams largest = p_;
    largest.routes.routed = round_.choices.run(0).end;
    Arena arena;
    return suits_mega(on_, mega_problem(largest, arena), p_.decode);
  }

  // Its routing has `own`'s routes and output, but as many tokens as the inbox has rows.
  Problem mega_problem(const MoeParams& own, Arena& arena) const {
    const int64_t slots = int64_t{round_.inbox_rows()} * own.routes.fan_out();
    const Groups groups{Groups::kContiguous, nullptr, false, own.routes.experts(), slots};
    Problem problem = mlp_problem(own, groups, slots, own.dtype, round_.rows(rank()),
                                  round_.peers.results(rank()), arena);
    problem.routing = {own.routes, 0, round_.inbox_rows(), false, own.out};
    problem.other_ranks = round_.peers.ranks - 1;
    Gemm &up = problem.gemms[0], &down = problem.gemms[1];
    up.gathered = true;
    if (round_.fp8) up.read_fp8_inputs(up.in, round_.scales(rank()), arena);
    if (own.dtype == DType::kFloat16) down.overflow_offset = products_bytes();
    return problem;
  }

  static Workspace mega_workspace(const Problem& problem, Arena& arena) {
    return Workspace::of(problem, arena, problem.routing.routes.shared > 0 ? 2 : 1);
  }

  void launch_one(const MoeParams& own, void* workspace) const {
    Arena arena(workspace);
    const Problem problem = mega_problem(own, arena);
    launch_mega(on_, problem, mega_workspace(problem, arena), round_);
  }

  // ---- The chain ----

  MoeParams of_inbox() const {
    MoeParams p = p_;
    p.x = round_.rows(rank()), p.out = round_.peers.results(rank()), p.tokens = round_.inbox_rows();
    if (round_.fp8) p.x_scales = round_.scales(rank());
    p.routes = {round_.ids(rank()), round_.weights(rank()), DType::kFloat32, false,
                p_.routes.top_k,    p_.routes.routed};
    p.routes.weigh_inputs = p_.routes.weigh_inputs, p.other_ranks = round_.peers.ranks - 1;
    return p;
  }

  // Under a map of no entries, no id leads to a routed expert.
  static MoeParams of_shared_experts(MoeParams own) {
    own.routes.expert_map = static_cast<const int32_t*>(own.routes.ids), own.routes.mapped_ids = 0;
    return own;
  }

  template <typename T>
  void launch_chain(const MoeParams& own, void* workspace) const {
    const Stream stream{on_.stream(), on_.device()};
    const bool has_shared = own.routes.shared && own.tokens;
    const auto meet = [&](int steps) { on_.launch(meet_kernel, 1, kWarpSize, round_, steps); };
    on_.launch(round_.fp8 ? send_kernel<T, true> : send_kernel<T, false>,
               ceil_div(round_.capacity, kChainWarps), kChainThreads, round_);
    if (has_shared) {  // while slower ranks catch up
      meet(kAnnounce);
      fused_moe(of_shared_experts(own), workspace, stream);
      meet(kAwaitAnnouncements);
    } else {
      meet(kAnnounce | kAwaitAnnouncements);
    }
    fused_moe(of_inbox(), workspace, stream);
    meet(kFinish);
    if (own.tokens)
      on_.launch(combine_kernel<T>,
                 dim3(ceil_div(own.tokens, kChainWarps), ceil_div(own.hidden(), kCombineColumns)),
                 kChainThreads, round_, own.out, has_shared);
  }

  const PeerMoeParams& p_;
  const Launcher& on_;
  Round round_{};
  bool one_launch_;
};

}  // namespace

void peer_moe(const PeerMoeParams& p, PeerMemory& memory,
              const std::function<void*(size_t)>& allocate, Stream stream) {
  const Launcher on(stream);
  if (p.down.w4a8) require_fp8_kernels(on.gpu(), max(p.hidden(), p.intermediate()));
  Rounds rounds(p, memory.peers(), on);
  void* const workspace = allocate(rounds.workspace_bytes());
  memory.begin(stream);
  rounds.run(workspace);
  memory.end(stream);
}

}  // namespace moe::cuda
