// The parts from which a kernel is built, and the shape of its block. Plain C++.
#pragma once

#include "cuda/gemm/work_tile.h"

namespace moe::cuda {

constexpr int kConsumerWarps = 4;  // in one consumer: a warp group
constexpr int kProducerWarps = 4;
constexpr int kMaxStages = 8, kMaxFp8Stages = 6;
constexpr int kWorkTiles = 4;          // in a block's ring of them
constexpr int kTileMmas = 2 * kSteps;  // of m64, in one k-tile of one n-tile
constexpr int kRowBytes = 128;         // of one token, in one k-tile

enum class Mainloop {
  kMmaSync,         // with cp.async. The others load by TMA
  kWgmma,           // the fewest instructions: other consumers must fill this one's gaps
  kWgmmaPipelined,  // reads and converts weights while earlier wgmmas run
  kWgmmaStaggered,  // the same, and two consumers take turns at the epilogue
  kWgmmaPingPong,   // two consumers take turns at every stage
};

// wgmma reads the tokens through the async proxy, and cp.async writes them through the generic one.
// No barrier orders the two, so a proxy fence must lie between. This says who executes it.
enum class ProxyFence {
  kNone,        // there is no wgmma, or TMA loads all tokens
  kByProducer,  // before it arrives. The ring must be long enough to wait for the copies
  kByConsumer,  // after it has waited. That stalls each warp in every stage
};

// Tokens are compiled for in multiples of kStep, up to kTokens. A coarser step compiles faster.
template <int kWarpGroups, int kKTiles, int kTokens, int kStep>
struct BlockShape {
  static constexpr int kConsumers = kWarpGroups;  // each multiplies one n-tile
  static constexpr int kStageKTiles = kKTiles;
  static constexpr int kTileTokens = kTokens, kTokenStep = kStep;
  static constexpr int kConsumerThreads = 32 * kConsumerWarps * kConsumers;
  static constexpr int kWarps = kConsumerWarps * kConsumers + kProducerWarps,
                       kThreads = 32 * kWarps;
  static_assert(kTokens % kStep == 0 && kStep % kN8 == 0);
};

template <typename InType, typename OutType, typename WeightFormat, Mainloop kLoop, typename Shape>
struct KernelTraits : Shape {
  using In = InType;    // of the tokens that meet the tensor cores
  using Out = OutType;  // of the results
  using Format = WeightFormat;
  static constexpr Mainloop kMainloop = kLoop;
  static constexpr bool kHopper = kLoop != Mainloop::kMmaSync;
  static constexpr bool kTakesTurns =
      kLoop == Mainloop::kWgmmaStaggered || kLoop == Mainloop::kWgmmaPingPong;
  static constexpr ProxyFence kProxyFence =
      kLoop == Mainloop::kWgmma || kLoop == Mainloop::kWgmmaPingPong ? ProxyFence::kByProducer
      : kLoop == Mainloop::kWgmmaStaggered                           ? ProxyFence::kByConsumer
                                                                     : ProxyFence::kNone;
  static constexpr bool kPlainOnly = false;   // it has an epilogue only for Gemm::plain
  static constexpr bool kRoutedOnly = false;  // it takes no groups but a routing's
  static constexpr bool kMega = false;        // its rows come from other GPUs, and go back
  static constexpr bool kFp8 = sizeof(In) == 1;

  struct Stage {
    // A token's 16-byte chunk c lies at c ^ (token % 8). That is wgmma's 128-byte swizzle, which
    // also keeps ldmatrix free of bank conflicts.
    alignas(1024) In tokens[Shape::kStageKTiles][Shape::kTileTokens][kRowBytes / sizeof(In)];
    typename Format::Tile weights[Shape::kConsumers][Shape::kStageKTiles];
  };

  // kMega: where each token's row of the second GEMM goes, for each work tile.
  using Products = char* [kWorkTiles][Shape::kTileTokens];

  // See fp8_sums.cuh. Inside the stages, these would round each up by 1 KB.
  struct Fp8Scales {
    static constexpr int kRoom = round_up(Shape::kTileTokens, 2 * kN8);
    alignas(16) float of_work_tile[kWorkTiles][kRoom];  // the units at a pass's end
    alignas(16) float of_stage[kMaxFp8Stages][kRoom];   // the second GEMM's factors
  };
};

}  // namespace moe::cuda
