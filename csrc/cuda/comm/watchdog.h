// The host's side of a fault. A kernel cannot print its cause, and under a graph no code of ours
// runs on the host, so a thread looks out for it.
#pragma once

#include <chrono>
#include <future>
#include <iostream>
#include <sstream>
#include <thread>

#include "cuda/comm/peers.h"

namespace moe::cuda {

inline Fault fault_of(const Peers& peers) {
  return bit_cast<Fault>(__atomic_load_n(&peers.report->fault, __ATOMIC_RELAXED));
}

inline std::string describe(Fault fault, const Peers& peers) {
  std::ostringstream text;
  text << "rank " << peers.rank << " of ep_group has stopped, because";
  for (int rank = 0, named = 0; rank < peers.ranks; ++rank)
    if (fault.ranks >> rank & 1) text << (named++ ? " and rank " : " rank ") << rank;
  if (fault.cause == Fault::kTimeOut)
    text
        << " did not answer within " << peers.timeout_ns / 1e9
        << " s: it has died, or has not made this call. PADDLE_MOE_OPS_PEER_TIMEOUT sets the limit";
  else
    text << " did not make the call that this rank made. One of them has refused its arguments, or "
            "they differ in layer, phase, capacity, dtype, sizes or options: "
            "PADDLE_MOE_OPS_CHECK_RANKS=1 shows which";
  return text.str();
}

class Watchdog {
 public:
  explicit Watchdog(const Peers& peers)
      : thread_([peers, stopped = stop_.get_future()] {
          while (stopped.wait_for(std::chrono::milliseconds(100)) == std::future_status::timeout) {
            if (const Fault fault = fault_of(peers); fault.fatal) {
              std::cerr << "paddle_moe_ops: " + describe(fault, peers) + "\n";
              return __atomic_store_n(&peers.report->heard, 1, __ATOMIC_RELAXED);
            }
          }
        }) {}

  ~Watchdog() { stop_.set_value(), thread_.join(); }

 private:
  std::promise<void> stop_;
  std::thread thread_;
};

}  // namespace moe::cuda
