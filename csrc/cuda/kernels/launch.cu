// Chooses the kernels. The GEMV and the decode kernel do everything themselves, the prefill kernel
// runs in a chain, and the split-K and multicast kernels take one GEMM each.
#include <cstdlib>
#include <iostream>
#include <optional>
#include <stdexcept>
#include <string>

#include "cuda/kernels/gemv/heuristics.h"
#include "cuda/kernels/heuristics.h"
#include "cuda/kernels/launch.h"
#include "cuda/kernels/multicast_heuristics.h"
#include "cuda/kernels/prefill_chain.cuh"
#include "cuda/kernels/split_k_heuristics.h"

namespace moe::cuda {
namespace {

// Lets tests and tuning overrule the heuristics. "narrow" and "wide" are release 1's names.
std::optional<Schedule> forced_schedule() {
  const char* const setting = std::getenv("PADDLE_MOE_OPS_FORCE_KERNEL");
  const std::string_view name = setting ? setting : "";
  if (name.empty()) return std::nullopt;
  if (name == "decode" || name == "narrow") return Schedule::kDecode;
  if (name == "prefill" || name == "wide") return Schedule::kPrefill;
  throw std::runtime_error("PADDLE_MOE_OPS_FORCE_KERNEL must be decode or prefill, but is " +
                           std::string(name));
}

template <typename AnyConfig>
void print_if_asked(const char* kernel, const AnyConfig& config) {
  const char* const setting = std::getenv("PADDLE_MOE_OPS_PRINT_CONFIGS");
  if (setting && std::string_view(setting) == "1")
    std::cerr << "paddle_moe_ops: " << kernel << ' ' << config << '\n';
}

// Returns whether it has launched.
template <typename Decode, typename Prefill>
bool try_decode(const Launcher& on, const Problem& problem, const Workspace& workspace,
                bool device_chooses) {
  const Heuristics heuristics(problem, KernelPair::of<Decode, Prefill>(), on.gpu());
  if (!heuristics.fits_decode()) return false;
  const KernelParams p{heuristics.decode_config(device_chooses), workspace, problem};
  print_if_asked("decode", p.config);
  launch_decode<Decode>(on, p);
  return true;
}

template <typename Decode, typename Prefill, typename Small = Decode, typename Saturating = Small>
void launch_pair(const Launcher& on, const Problem& problem, const Workspace& workspace) {
  const Heuristics heuristics(problem, KernelPair::of<Decode, Prefill>(), on.gpu());
  const Schedule schedule = forced_schedule().value_or(heuristics.choose());
  const bool device_chooses = schedule == Schedule::kDeviceChooses;
  if (schedule == Schedule::kDecode && heuristics.has_few_routes()) {
    const auto try_small = heuristics.saturates_memory() ? try_decode<Saturating, Prefill>
                                                         : try_decode<Small, Prefill>;
    if (try_small(on, problem, workspace, false)) return;
  }
  if (schedule != Schedule::kPrefill &&
      try_decode<Decode, Prefill>(on, problem, workspace, device_chooses) && !device_chooses)
    return;
  const KernelParams p{heuristics.prefill_config(device_chooses), workspace, problem};
  print_if_asked("prefill", p.config);
  launch_prefill_chain<Prefill>(on, p);
}

template <typename In, typename Out>
void launch_dense(const Launcher& on, const Gemm& gemm, int rows, const SplitKConfig& config,
                  Overlap overlap) {
  print_if_asked("split-K", config);
  if constexpr (std::is_same_v<Out, float>)
    if (!on.gpu().hopper)
      return launch_split_k<SplitKSm80<In, Out>>(on, gemm, rows, config, overlap);
  const auto launch = config.consumers == 2 ? launch_split_k<SplitKLargeSm90<In, Out>>
                      : config.tile_tokens > SplitKSmallSm90<In, Out>::kTileTokens
                          ? launch_split_k<SplitKMediumSm90<In, Out>>
                          : launch_split_k<SplitKSmallSm90<In, Out>>;
  launch(on, gemm, rows, config, overlap);
}

template <typename In>
void launch_router(const Launcher& on, const Gemm& gemm, int rows, bool next_is_ours,
                   bool batch_invariant) {
  if (batch_invariant || !prefers_multicast(gemm, rows, on.gpu()))
    return launch_dense<In, float>(
        on, gemm, rows, split_k_config(gemm, rows, on.gpu(), batch_invariant), {next_is_ours});
  const MulticastConfig config = multicast_config(rows, gemm.weights.n, on.gpu());
  print_if_asked("multicast", config);
  launch_multicast<In>(on, gemm, rows, config, next_is_ours);
}

// Returns whether it has launched.
template <int kRouted>
bool try_gemv(const Launcher& on, const Problem& problem, const void* workspace,
              const GemvBlock& block = {}) {
  const auto config = gemv_config(problem, block.shared_up.n, on.gpu());
  if (!config || !prefers_gemv(problem, block.shared_up.n, kRouted > 0, on.gpu()) ||
      forced_schedule())
    return false;
  print_if_asked(kRouted ? "GEMV block" : "GEMV", *config);
  const auto launch =
      problem.dtype == DType::kBFloat16 ? launch_gemv<bf16, kRouted> : launch_gemv<f16, kRouted>;
  launch(on, {LaunchState<Mailbox>::of(on, workspace), *config, problem, block});
  return true;
}

template <typename T>
void launch_fp8(const Launcher& on, const Problem& problem, const Workspace& workspace) {
  if constexpr (kIsBf16<T>)
    if (problem.is_plain())
      return launch_pair<DecodeFp8Sm90<T>, PrefillFp8Sm90<T>, DecodeFp8SmallSm90>(on, problem,
                                                                                  workspace);
  launch_pair<DecodeFp8Sm90<T>, PrefillFp8Sm90<T>>(on, problem, workspace);
}

template <typename T>
void launch_nvfp4(const Launcher& on, const Problem& problem, const Workspace& workspace) {
  if (problem.gemms[0].weights.w4a8) return launch_fp8<T>(on, problem, workspace);
  if (try_gemv<0>(on, problem, workspace.plan)) return;
  if (!on.gpu().hopper)
    return launch_pair<DecodeNvfp4Sm80<T>, PrefillNvfp4Sm80<T>>(on, problem, workspace);
  if constexpr (kIsBf16<T>)  // float16 needs the general epilogue for a result that overflows
    if (problem.is_plain())
      return launch_pair<DecodeNvfp4PlainSm90, PrefillNvfp4Sm90<T>, DecodeNvfp4SmallSm90,
                         DecodeNvfp4SaturatingSm90>(on, problem, workspace);
  launch_pair<DecodeNvfp4Sm90<T>, PrefillNvfp4Sm90<T>>(on, problem, workspace);
}

template <typename T>
void launch_floats(const Launcher& on, const Problem& problem, const Workspace& workspace) {
  if (problem.gemms[0].weights.dtype != problem.dtype)
    return launch_pair<DecodeWidened<T>, PrefillWidened<T>>(on, problem, workspace);
  if (!on.gpu().hopper)
    return launch_pair<DecodeFloat16Sm80<T>, PrefillFloat16Sm80<T>>(on, problem, workspace);

  const int rows = problem.groups.capacity;
  if (problem.groups.layout != Groups::kDense || problem.batch_invariant || forced_schedule() ||
      !prefers_split_k(problem.gemms[0], rows, on.gpu()))
    return launch_pair<DecodeFloat16Sm90<T>, PrefillFloat16Sm90<T>>(on, problem, workspace);
  for (int g = 0; g < problem.num_gemms; ++g)
    launch_dense<T, T>(on, problem.gemms[g], rows, split_k_config(problem.gemms[g], rows, on.gpu()),
                       {g + 1 < problem.num_gemms || problem.overlap.next_is_ours,
                        g == 0 && problem.overlap.independent});
}

template <typename T>
void launch_as(const Launcher& on, const Problem& problem, const Workspace& workspace) {
  switch (problem.gemms[0].weights.format) {
    case Weights::kNvfp4:
      return launch_nvfp4<T>(on, problem, workspace);
    case Weights::kFloat:
      return launch_floats<T>(on, problem, workspace);
  }
  throw std::logic_error("no kernel takes this weight format");
}

// Calls use(the Mega MoE kernel's traits, its heuristics).
template <typename Use>
auto with_mega(const Launcher& on, const Problem& problem, Use use) {
  const auto as = [&](auto mega, auto prefill) {
    const KernelPair kernels = KernelPair::of<decltype(mega), decltype(prefill)>();
    return use(mega, Heuristics(problem, kernels, on.gpu()));
  };
  const auto of_type = [&](auto type) {
    using T = decltype(type);
    if (problem.gemms[0].weights.w4a8) return as(Mega<DecodeFp8Sm90<T>>(), PrefillFp8Sm90<T>());
    return on.gpu().hopper ? as(Mega<DecodeNvfp4Sm90<T>>(), PrefillNvfp4Sm90<T>())
                           : as(Mega<DecodeNvfp4Sm80<T>>(), PrefillNvfp4Sm80<T>());
  };
  return problem.dtype == DType::kBFloat16 ? of_type(bf16()) : of_type(f16());
}

}  // namespace

bool suits_mega(const Launcher& on, const Problem& problem, bool decode) {
  return with_mega(on, problem, [&](auto, const Heuristics& heuristics) {
    const Schedule schedule = decode ? Schedule::kDecode : heuristics.choose();
    return heuristics.fits_decode() && forced_schedule().value_or(schedule) == Schedule::kDecode;
  });
}

void launch_mega(const Launcher& on, const Problem& problem, const Workspace& workspace,
                 const Round& round) {
  with_mega(on, problem, [&](auto traits, const Heuristics& heuristics) {
    KernelParams p{heuristics.mega_config(round.tokens), workspace, problem};
    p.problem.routing.tokens = round.tokens;  // on the device, only the finalize reads it
    print_if_asked("mega", p.config);
    launch_decode<decltype(traits)>(on, p,
                                    MegaParams::of(round, problem.routing.routes.shared > 0,
                                                   p.config.costs, on.gpu().multiprocessors));
  });
}

void launch(const Launcher& on, const Problem& problem, const Workspace& workspace) {
  problem.dtype == DType::kBFloat16 ? launch_as<bf16>(on, problem, workspace)
                                    : launch_as<f16>(on, problem, workspace);
}

bool try_launch_block(const Launcher& on, const Problem& problem, const BlockParams& p,
                      const void* workspace) {
  const Experts& shared = p.float_shared;
  const DType dtype = problem.dtype;
  if (!problem.is_plain() || p.route.experts > kMaxGemvExperts || p.router.weight_dtype != dtype ||
      (p.shared_gate && p.shared_gate_dtype != dtype))
    return false;
  GemvBlock block{p.router.weight, p.shared_gate, p.router.bias, p.route, p.has_float_shared};
  if (p.has_float_shared) {
    if (shared.down.dtype != dtype || !shared.gate_up.gated ||
        shared.activation.kind != Activation::kSilu)
      return false;
    block.shared_up = shared.gate_up, block.shared_down = shared.down.values[0];
  }
  const auto launch = p.route.experts <= 128   ? try_gemv<128>
                      : p.route.experts <= 256 ? try_gemv<256>
                                               : try_gemv<kMaxGemvExperts>;
  return launch(on, problem, workspace, block);
}

void launch_to_float32(const Launcher& on, const Gemm& gemm, int rows, bool next_is_ours,
                       bool batch_invariant) {
  gemm.weights.dtype == DType::kBFloat16
      ? launch_router<bf16>(on, gemm, rows, next_is_ours, batch_invariant)
      : launch_router<f16>(on, gemm, rows, next_is_ours, batch_invariant);
}

}  // namespace moe::cuda
