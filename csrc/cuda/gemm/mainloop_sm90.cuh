// One warp group's pass over k with wgmma: a panel of weights times a tile of tokens.
//
// A wgmma reads its A registers until it retires. And each stage ends with nothing in flight:
// otherwise ptxas takes the fragments that cross the back edge for live from the kernel's start,
// once for each width, and runs out of registers.
#pragma once

#include "cuda/gemm/accumulators.cuh"
#include "cuda/gemm/decode.cuh"
#include "cuda/gemm/pipeline.cuh"
#include "cuda/gemm/wgmma.cuh"

namespace moe::cuda::gemm {

// `index` counts the batches of a stage.
template <typename T, typename Stage, int kOctets>
MOE_DEVICE void issue(const Batch& batch, const Stage& stage, int index,
                      Accumulators<kOctets>& sums) {
  const uint32_t tokens = ptx::shared_address(stage.tokens[index / 2]) / 16 & 0x3FFF;
  wgmma::fence();
#pragma unroll
  for (int step = 0; step < 2; ++step)
#pragma unroll
    for (int half = 0; half < 2; ++half)
      wgmma::mma<T>(sums.halves[half], batch.fragments[step][half],
                    wgmma::descriptor(tokens + 2 * (index % 2 * 2 + step)));
  wgmma::commit();
}

template <int kOctets>
MOE_DEVICE void pin(Accumulators<kOctets>& sums) {
#pragma unroll
  for (int i = 0; i < 4 * kOctets; ++i)
    wgmma::pin(sums.halves[0][i]), wgmma::pin(sums.halves[1][i]);
}

// Three other warp groups fill this one's gaps, so what counts is the number of instructions.
template <typename T, int kOctets>
MOE_DEVICE void multiply(Pipeline<NarrowSm90>& pipeline, Cursor& at, const UnitReader& reader,
                         int consumer, int units, Accumulators<kOctets>& sums) {
  pin(sums);
#pragma unroll 1
  do {
    pipeline.full.wait(at);
    const NarrowSm90::Stage& stage = pipeline.stages[at.index];
    const packed::Unit& unit = stage.weights[consumer][0];
    const uint4 scales = reader.scales(unit),
                codes[2] = {reader.codes(unit, 0), reader.codes(unit, 1)};
    Batch batches[2];
    batches[0].decode<T>(codes[0], {scales.x, scales.y});
    issue<T>(batches[0], stage, 0, sums);
    if constexpr (kOctets > 5) wgmma::wait<0>();  // no registers for a second batch
    batches[1].decode<T>(codes[1], {scales.z, scales.w});
    issue<T>(batches[1], stage, 1, sums);
    wgmma::wait<0>();
    pipeline.empty.signal(at);
    at.advance();
  } while (--units > 0);
  pin(sums);
}

// Three batches are under way: one is read from shared memory, one decoded and one multiplied.
//
// The second consumer starts a pass's last two stages only when the first has issued them. So their
// epilogues come apart, and each hides behind the other's wgmmas.
template <typename T, int kOctets>
MOE_DEVICE void multiply(Pipeline<WideSm90>& pipeline, Cursor& at, const UnitReader& reader,
                         int consumer, int units, Accumulators<kOctets>& sums) {
  constexpr int kBatches = 4;
  uint4 codes;
  uint2 scales;
  Batch batches[2];
  const auto read = [&](Cursor from, int batch) {
    const packed::Unit& unit = pipeline.stages[from.index].weights[consumer][batch / 2];
    codes = reader.codes(unit, batch % 2), scales = reader.scales(unit, batch % 2);
  };
  const auto decode = [&](int batch) { batches[batch % 2].decode<T>(codes, scales); };
  const auto start = [&](int batch) {
    issue<T>(batches[batch % 2], pipeline.stages[at.index], batch, sums);
  };

  const int lag = consumer ? lesser(2, units / 2) : 0;
  pin(sums);
  pipeline.full.wait(at), read(at, 0), decode(0), read(at, 1);
#pragma unroll 1
  while (units >= 2) {
    Cursor next = at;
    next.advance();
    if (units / 2 == lag) pipeline.led.wait(lag > 1 ? next : at);
    units -= 2;
#pragma unroll
    for (int batch = 0; batch < kBatches; ++batch) {
      start(batch);
      if (batch + 1 == kBatches && consumer == 0) pipeline.led.signal(at);
      if (batch > 0) wgmma::wait<1>();
      decode(batch + 1);
      if (batch + 2 == kBatches && units > 0) pipeline.full.wait(next);
      if (batch + 2 < kBatches)
        read(at, batch + 2);
      else if (units > 0)
        read(next, batch + 2 - kBatches);
    }
    wgmma::wait<0>();
    pipeline.empty.signal(at);
    at = next;
  }
  if (units > 0) {
    start(0), decode(1), start(1);
    if (consumer == 0) pipeline.led.signal(at);
    wgmma::wait<0>();
    pipeline.empty.signal(at);
    at.advance();
  }
  pin(sums);
}

}  // namespace moe::cuda::gemm
