// Every combination of parts that is compiled. Each has a file in instances/. Plain C++.
//
// kCosts is {least, fixed, each_n8} of StageCosts, measured on Hopper.
#pragma once

#include "cuda/gemm/weight_formats.h"
#include "cuda/scheduler/tiling.h"

namespace moe::cuda {

// clang-format off

// ---- NVFP4. With few tokens dequantizing is the work, and four consumers share it. With many,
// ---- two have the registers for the accumulators.
//                                                                                consumers, k-tiles, tokens, step
template <typename T>
struct DecodeNvfp4Sm90 : KernelTraits<T, T, Nvfp4Format, Mainloop::kWgmma, BlockShape<4, 1, 64, 8>> {
  static constexpr int kCosts[] = {25, 22, 3};
};
// The most common call, without the general epilogue. That would lie between the pieces of code
// which it runs, and each piece that is fetched apart costs a trip to memory.
struct DecodeNvfp4PlainSm90 : DecodeNvfp4Sm90<bf16> {
  static constexpr bool kPlainOnly = true;
};
// The same for the fewest tokens, with less code still.
struct DecodeNvfp4SmallSm90 : KernelTraits<bf16, bf16, Nvfp4Format, Mainloop::kWgmma, BlockShape<4, 1, 16, 8>> {
  static constexpr int kCosts[] = {25, 22, 3};
  static constexpr bool kPlainOnly = true, kRoutedOnly = true;
};
// And for a GPU whose memory it saturates, as it does an H100's. There a producer that waits for
// its copies costs up to 5%, and consumers have issue slots to spare.
struct DecodeNvfp4SaturatingSm90 : DecodeNvfp4SmallSm90 {
  static constexpr ProxyFence kProxyFence = ProxyFence::kByConsumer;
};
template <typename T>
struct PrefillNvfp4Sm90 : KernelTraits<T, T, Nvfp4Format, Mainloop::kWgmmaStaggered, BlockShape<2, 2, 152, 8>> {
  static constexpr int kCosts[] = {42, 10, 4};
};
template <typename T>
struct DecodeNvfp4Sm80 : KernelTraits<T, T, Nvfp4Format, Mainloop::kMmaSync, BlockShape<4, 1, 32, 8>> {
  static constexpr int kCosts[] = {24, 19, 5};
};
template <typename T>
struct PrefillNvfp4Sm80 : KernelTraits<T, T, Nvfp4Format, Mainloop::kMmaSync, BlockShape<2, 1, 96, 8>> {
  static constexpr int kCosts[] = {42, 14, 6};
};

// ---- W4A8. A k-tile has twice the weights, for as many MMAs.
template <typename T>
struct DecodeFp8Sm90 : KernelTraits<fp8, T, Fp8Format, Mainloop::kWgmma, BlockShape<4, 1, 40, 8>> {
  static constexpr int kCosts[] = {52, 46, 6};
};
struct DecodeFp8SmallSm90 : KernelTraits<fp8, bf16, Fp8Format, Mainloop::kWgmma, BlockShape<4, 1, 16, 8>> {
  static constexpr int kCosts[] = {52, 46, 6};
  static constexpr bool kPlainOnly = true, kRoutedOnly = true;
};
template <typename T>
struct PrefillFp8Sm90 : KernelTraits<fp8, T, Fp8Format, Mainloop::kWgmmaPingPong, BlockShape<2, 1, 144, 16>> {
  static constexpr int kCosts[] = {70, 52, 4};
};

// ---- A decode kernel of either precision that also dispatches and combines, over peer memory.
template <typename Decode>
struct Mega : Decode {
  static constexpr bool kMega = true, kRoutedOnly = true;
};

// ---- 16-bit weights. A tile is 3.6 times as large, so a stage has fewer. L2 sets the least cost.
template <typename T>
struct DecodeFloat16Sm90 : KernelTraits<T, T, Float16Format, Mainloop::kWgmma, BlockShape<2, 1, 32, 8>> {
  static constexpr int kCosts[] = {64, 56, 2};
};
template <typename T>
struct PrefillFloat16Sm90 : KernelTraits<T, T, Float16Format, Mainloop::kWgmmaStaggered, BlockShape<2, 1, 160, 16>> {
  static constexpr int kCosts[] = {56, 10, 4};
};
template <typename T>
struct DecodeFloat16Sm80 : KernelTraits<T, T, Float16Format, Mainloop::kMmaSync, BlockShape<1, 1, 32, 16>> {
  static constexpr int kCosts[] = {64, 48, 6};
};
template <typename T>
struct PrefillFloat16Sm80 : KernelTraits<T, T, Float16Format, Mainloop::kMmaSync, BlockShape<2, 1, 96, 32>> {
  static constexpr int kCosts[] = {64, 14, 6};
};

// ---- Weights of another float type than the activations, on every GPU.
template <typename T>
struct DecodeWidened : KernelTraits<T, T, WidenedFormat, Mainloop::kMmaSync, BlockShape<1, 1, 16, 8>> {
  static constexpr int kCosts[] = {128, 96, 32};
};
template <typename T>
struct PrefillWidened : KernelTraits<T, T, WidenedFormat, Mainloop::kMmaSync, BlockShape<1, 1, 64, 32>> {
  static constexpr int kCosts[] = {224, 96, 32};
};

// ---- Dense GEMMs of 16-bit weights. Two small blocks fit one multiprocessor.
template <typename In, typename Out>
using SplitKSmallSm90 = KernelTraits<In, Out, Float16Format, Mainloop::kWgmmaPipelined, BlockShape<1, 1, 64, 16>>;
template <typename In, typename Out>
using SplitKMediumSm90 = KernelTraits<In, Out, Float16Format, Mainloop::kWgmmaPipelined, BlockShape<1, 1, 128, 32>>;
template <typename In, typename Out>
using SplitKLargeSm90 = KernelTraits<In, Out, Float16Format, Mainloop::kWgmmaPipelined, BlockShape<2, 1, 128, 32>>;
template <typename In, typename Out>
using SplitKSm80 = KernelTraits<In, Out, Float16Format, Mainloop::kMmaSync, BlockShape<1, 1, 64, 32>>;

// clang-format on

// How many blocks of a split-K kernel share a multiprocessor.
template <typename Traits>
constexpr int split_k_blocks() {
  return Traits::kHopper && Traits::kConsumers * Traits::kTileTokens <= 64 ? 2 : 1;
}

// What the heuristics need to know of a decode or a prefill kernel.
struct KernelShape {
  int consumers, warps;
  int stage_bytes, stage_weight_bytes, weight_tile_bytes;
  StageCosts costs;
  int max_stages, table_bytes;  // the latter in shared memory, before the stages
  bool mega;

  template <typename Traits>
  static constexpr KernelShape of() {
    return {Traits::kConsumers,
            Traits::kWarps,
            sizeof(typename Traits::Stage),
            sizeof(Traits::Stage::weights),
            sizeof(typename Traits::Format::Tile),
            {Traits::kTileTokens, Traits::kTokenStep, Traits::kCosts[0], Traits::kCosts[1],
             Traits::kCosts[2]},
            Traits::kFp8 ? kMaxFp8Stages : kMaxStages,
            round_up<int>(Traits::kFp8 * sizeof(typename Traits::Fp8Scales) +
                              Traits::kMega * sizeof(typename Traits::Products),
                          1024),
            Traits::kMega};
  }
};

struct KernelPair {
  KernelShape decode, prefill;

  template <typename Decode, typename Prefill>
  static constexpr KernelPair of() {
    return {KernelShape::of<Decode>(), KernelShape::of<Prefill>()};
  }
};

// Shared memory before the stages. Each kernel checks its figure against its struct.
constexpr int kDecodeFixedBytes = 15 << 10, kPrefillFixedBytes = 2 << 10,
              kSplitKFixedBytes = 2 << 10, kMulticastFixedBytes = 1 << 10,
              kGemvFixedBytes = 15 << 10;

// A cluster of more than two blocks would leave multiprocessors of each GPC idle.
constexpr int kMulticastBlocks = 2, kMaxMulticastStages = 13;

}  // namespace moe::cuda
