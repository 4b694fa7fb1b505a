// What a consumer warp does with its sums. Warps finish on their own: nothing here syncs a block.
#pragma once

#include "cuda/gemm/mainloop_sm90.cuh"

namespace moe::cuda::gemm {

// The first of the two tokens that this thread holds in each octet.
MOE_DEVICE int token_in_octet() { return 2 * (threadIdx.x % 4); }

// The first of this thread's four rows.
MOE_DEVICE int first_row(int panel) {
  return panel * packed::kPanelRows + threadIdx.x % kWarpGroupSize / 4 * 4;
}

// Calls body(octet, which of the thread's two tokens) for the real tokens of a tile.
template <int kOctets, typename Body>
MOE_DEVICE void for_each_token(int tokens, Body body) {
  const int left = tokens - token_in_octet();
#pragma unroll
  for (int octet = 0; octet < kOctets; ++octet) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      if (octet + 1 < kOctets || octet * kOctet + i < left) body(octet, i);
  }
}

// Every split parks its sums. The last to arrive adds them all, in the order of k whichever it is,
// and alone returns true.
template <int kTileTokens, int kOctets>
MOE_DEVICE bool meet_splits(const Gemm& gemm, const Item<kTileTokens>& item, int panel,
                            Accumulators<kOctets>& sums) {
  const int thread = threadIdx.x % kWarpGroupSize, splits = uniform(item.splits);
  // Partials are [panel][split][octet][half][thread] of four accumulators.
  constexpr int kVectors = 2 * kOctets, kInFlight = 16 / kVectors;
  static_assert(kPartialFloats == 2 * kWarpGroupSize * 4);
  const int split_stride = item.octets * 2 * kWarpGroupSize;
  float4* const partials = reinterpret_cast<float4*>(gemm.partials) +
                           panel * splits * split_stride +
                           item.tile.first_slot / kOctet * 2 * kWarpGroupSize + thread;
  const auto vector = [&](int i) { return &sums.halves[i % 2][i / 2 * 4]; };

#pragma unroll
  for (int i = 0; i < kVectors; ++i)
    __stcg(partials + item.span.split * split_stride + i * kWarpGroupSize,
           {vector(i)[0], vector(i)[1], vector(i)[2], vector(i)[3]});
  int* const arrivals = gemm.arrivals + thread / kWarpSize +
                        (item.tile_index * gemm.extent.panels + panel) * kPanelWarps;
  if (ptx::warp_increment_and_fetch(arrivals) < splits) return false;

  sums = {};
#pragma unroll 1
  for (int first = 0; first < splits; first += kInFlight) {
    float4 parts[kInFlight][kVectors] = {};
#pragma unroll
    for (int s = 0; s < kInFlight; ++s)
#pragma unroll
      for (int i = 0; i < kVectors; ++i)
        if (first + s < splits)
          parts[s][i] = __ldcg(partials + (first + s) * split_stride + i * kWarpGroupSize);
#pragma unroll
    for (const auto& part : parts)
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        vector(i)[0] += part[i].x, vector(i)[1] += part[i].y;
        vector(i)[2] += part[i].z, vector(i)[3] += part[i].w;
      }
  }
  return true;
}

// The global scales of a thread's four rows. They are loaded before the main loop, which hides
// them.
struct RowScales {
  float values[4];

  MOE_DEVICE RowScales(const Gemm& gemm, int expert, int panel) {
    const int shift = gemm.epilogue == Epilogue::kGatedSilu;
#pragma unroll
    for (int i = 0; i < 4; ++i)
      values[i] =
          gemm.scales[i % 2].at(expert, lesser((first_row(panel) + i) >> shift, gemm.n - 1));
  }
};

MOE_DEVICE float silu(float x) { return __fdividef(x, 1 + __expf(-x)); }

// A warp stores 64 contiguous bytes for each token (32 if gated): whole sectors, with no staging.
template <typename T, Epilogue kEpilogue, int kOctets>
MOE_DEVICE void store(const Gemm& gemm, const Tile& tile, int panel, const RowScales& scales,
                      Accumulators<kOctets>& sums) {
  constexpr bool kGated = kEpilogue == Epilogue::kGatedSilu;
  const int column = first_row(panel) >> kGated;
  if (column >= gemm.n) return;
  const uint32_t pitch = gemm.n;
  T* const out =
      static_cast<T*>(gemm.out) + int64_t{tile.first_slot + token_in_octet()} * pitch + column;
  for_each_token<kOctets>(tile.tokens, [&](int octet, int i) {
    float v[4];
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      v[row] = sums.at(octet, i, row) * (scales.values[row] * kDecodeDivisor);
      if constexpr (kEpilogue == Epilogue::kSilu) v[row] = silu(v[row]);
    }
    T* const to = out + uint64_t(octet * kOctet + i) * pitch;
    if constexpr (kGated)
      *reinterpret_cast<uint32_t*>(to) = ptx::round_pair<T>(silu(v[0]) * v[1], silu(v[2]) * v[3]);
    else
      *reinterpret_cast<uint2*>(to) = {ptx::round_pair<T>(v[0], v[1]),
                                       ptx::round_pair<T>(v[2], v[3])};
  });
}

template <typename T, typename... Args>
MOE_DEVICE void store_results(const Gemm& gemm, Args&&... args) {
  switch (gemm.epilogue) {
    case Epilogue::kLinear:
      return store<T, Epilogue::kLinear>(gemm, args...);
    case Epilogue::kSilu:
      return store<T, Epilogue::kSilu>(gemm, args...);
    case Epilogue::kGatedSilu:
      return store<T, Epilogue::kGatedSilu>(gemm, args...);
  }
}

}  // namespace moe::cuda::gemm
