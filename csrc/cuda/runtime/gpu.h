// What the launchers know of a GPU. Including this needs no CUDA header.
#pragma once

namespace moe::cuda {

constexpr int kMaxMultiprocessors = 192;  // that are used

// An H100 has 4096 FLOP a clock in each multiprocessor, and an H20 a quarter of that.
constexpr int kFullRateN8Clocks = 4, kH20N8Clocks = 16;

struct Gpu {
  int multiprocessors;
  int shared_bytes;                   // that one block may have
  float bytes_per_clock;              // from memory to each multiprocessor, when all are reading
  bool hopper;                        // runs the wgmma kernels
  bool has_pdl;                       // programmatic dependent launch
  int n8_clocks = kFullRateN8Clocks;  // that its tensor cores take for an m64n8k16 MMA
};

struct Architecture {
  const char* name;
  int shared_bytes;
  bool has_pdl;
};

constexpr Architecture kMmaSyncArchitectures[] = {{"sm_80", 163 << 10, false},
                                                  {"sm_86", 99 << 10, false},
                                                  {"sm_89", 99 << 10, false},
                                                  {"sm_100", 227 << 10, true},
                                                  {"sm_120", 99 << 10, true}};

}  // namespace moe::cuda
