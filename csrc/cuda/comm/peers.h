// What the ranks of one machine share, and the protocol by which they share it. Plain C++.
//
// Every rank has a buffer, which all the others have mapped: [signals | inbox | results]. The ranks
// go through *rounds* together, and number them. In round n a rank
//
//   1. writes into the others' inboxes, and *announces* n to each of them;
//   2. waits for all announcements of n. It then reads its inbox, and writes results;
//   3. tells all that it has *finished* n;
//   4. waits until all have finished n, and then reads results.
//
// A signal is a release and its wait an acquire, both of system scope. Nothing is reset, and there
// is one copy of everything, since a rank that is a round ahead can do no harm:
//
//   - It writes inboxes, and announcements, for n + 1 only after its step 4 of n. Every rank has
//     then finished n, and so will read neither again.
//   - It writes results, and finishes, for n + 1 only after its step 2 of n + 1. Every rank has
//     then begun n + 1, which its stream allows only once its step 4 of n is over.
//
// So each round may lay out the inbox and the results as it likes, within their bounds.
#pragma once

#include "cuda/runtime/gpu.h"
#include "ops/peer_moe.h"

namespace moe::cuda {

constexpr int kMaxInboxRows = 1 << 15;
constexpr int kMaxGatheredWords = 160;  // from each rank

// One word, so that it arrives whole. Ranks are never two rounds apart, so 16 bits tell the round.
struct alignas(8) Announcement {
  uint16_t round, tokens;
  uint32_t signature;  // of all that the ranks must agree on
};

// These hold numbers of rounds, which start at 1.
struct Signals {
  alignas(128) uint64_t announced[kMaxPeers];  // by each rank: an Announcement
  alignas(128) uint64_t finished[kMaxPeers];
  // The last round that this rank began. Each block has a word of its own, as in LaunchState.
  alignas(128) uint64_t rounds[kMaxMultiprocessors];
  // The Mega MoE kernel announces its routes before their rows, and then signals each row here.
  alignas(256) uint64_t arrived[kMaxInboxRows];
};

// Why a round cannot go on.
struct alignas(4) Fault {
  enum Cause : uint8_t { kNone, kTimeOut, kDifferentCall } cause;
  uint8_t ranks;  // a bit for each that is to blame
  bool fatal;     // the kernel traps, once the host has heard of it
};

// In mapped host memory, which the host can read even after a trap.
struct HostReport {
  uint32_t fault;  // a Fault
  uint32_t heard;
  int32_t gathered[kMaxPeers][kMaxGatheredWords];
};

struct Peers {
  int rank, ranks;
  char* buffers[kMaxPeers];
  size_t region_bytes;  // of the inbox, and of the results
  uint64_t timeout_ns;
  HostReport* report;

  MOE_INLINE Signals& signals(int of) const { return *reinterpret_cast<Signals*>(buffers[of]); }
  MOE_INLINE char* inbox(int of) const { return buffers[of] + sizeof(Signals); }
  MOE_INLINE char* results(int of) const { return inbox(of) + region_bytes; }
};

}  // namespace moe::cuda
