#include <algorithm>
#include <cstring>
#include <optional>
#include <stdexcept>

#include "cuda/comm/meeting.cuh"
#include "cuda/comm/peer_memory.h"
#include "cuda/comm/watchdog.h"
#include "cuda/runtime/launcher.cuh"

namespace moe::cuda {
namespace {

struct Words {
  int count;
  int32_t of[kMaxGatheredWords];
};

__global__ void __launch_bounds__(kWarpSize)
    gather_kernel(const __grid_constant__ Peers peers, const __grid_constant__ Words words) {
  const auto inbox = [&](int rank) {
    return reinterpret_cast<int32_t (*)[kMaxGatheredWords]>(peers.inbox(rank));
  };
  const auto for_each_word = [&](auto body) {
    for (int rank = 0; rank < peers.ranks; ++rank)
      for (int i = lane_id(); i < words.count; i += kWarpSize) body(rank, i);
  };
  const Meeting meeting(peers, Meeting::next_round(peers));
  for_each_word([&](int rank, int i) { inbox(rank)[peers.rank][i] = words.of[i]; });
  const uint32_t signature = words.count;  // an MoE's has its top bit set
  meeting.announce(signature, 0);
  meeting.count_round();
  int tokens;
  Fault fault = meeting.await_announcements(signature, tokens);
  if (!fault.cause) {
    for_each_word(
        [&](int rank, int i) { peers.report->gathered[rank][i] = inbox(peers.rank)[rank][i]; });
    meeting.finish();
    fault = meeting.await_finish();
  }
  if (fault.cause) meeting.report(fault);
}

// Pages of our own: what cudaHostAlloc gives would go with the context, under the watchdog's eyes.
struct alignas(1 << 16) HostPages {
  HostReport report{};
};

}  // namespace

struct PeerMemory::State {
  int device;
  Peers peers{};
  HostPages* pages = new HostPages;  // left alone at exit, as a kernel may still report
  std::optional<Watchdog> watchdog;
  std::vector<void*> opened;
  bool closed = false, launching = false;
  cudaEvent_t last_call = nullptr;
  void* last_stream = nullptr;
  int gathered_words = 0;
};

PeerMemory::PeerMemory(int device, int rank, int ranks, size_t bytes, double timeout_seconds)
    : state_(new State{device}) {
  constexpr size_t kLeastBytes = 1 << 20, kAlignment = 256;
  static_assert(sizeof(Signals) % kAlignment == 0 && sizeof(Signals) < kLeastBytes / 2);
  if (ranks > kMaxPeers || rank < 0 || rank >= ranks || bytes < kLeastBytes)
    throw std::runtime_error("peer memory takes up to 8 ranks, and at least 1 MiB");
  const Launcher on({nullptr, device});
  Peers& peers = state_->peers;
  peers.rank = rank, peers.ranks = ranks, peers.timeout_ns = 1e9 * timeout_seconds;
  peers.region_bytes = (bytes - sizeof(Signals)) / 2 / kAlignment * kAlignment;
  // With unified addressing, registered memory has one address on the host and on these GPUs.
  peers.report = &state_->pages->report;
  check(cudaHostRegister(state_->pages, sizeof(HostPages), cudaHostRegisterMapped));
  check(cudaEventCreateWithFlags(&state_->last_call, cudaEventDisableTiming));
  check(cudaMalloc(&peers.buffers[rank], bytes));
  check(cudaMemset(peers.buffers[rank], 0, sizeof(Signals)));
  check(cudaDeviceSynchronize());
  state_->watchdog.emplace(peers);
}

PeerMemory::~PeerMemory() = default;

std::string PeerMemory::handle() const {
  const DeviceScope scope(state_->device);
  cudaIpcMemHandle_t handle;
  check(cudaIpcGetMemHandle(&handle, state_->peers.buffers[state_->peers.rank]));
  return {handle.reserved, sizeof(handle.reserved)};
}

std::string PeerMemory::gpu() const {
  const Gpu gpu = Launcher({nullptr, state_->device}).gpu();
  std::ostringstream text;
  text << gpu.multiprocessors << (gpu.hopper ? " wgmma" : " mma.sync") << " multiprocessors of "
       << (gpu.shared_bytes >> 10) << " KiB, " << gpu.bytes_per_clock << " bytes a clock and "
       << gpu.n8_clocks << " clocks an MMA";
  return text.str();
}

void PeerMemory::map(int rank, const std::string& handle) {
  const DeviceScope scope(state_->device);
  cudaIpcMemHandle_t opened{};
  handle.copy(opened.reserved, sizeof(opened.reserved));
  void* buffer;
  check(cudaIpcOpenMemHandle(&buffer, opened, cudaIpcMemLazyEnablePeerAccess));
  state_->opened.push_back(buffer), state_->peers.buffers[rank] = static_cast<char*>(buffer);
}

void PeerMemory::map_in_process(const PeerMemory& other) {
  const Peers& theirs = other.state_->peers;
  state_->peers.buffers[theirs.rank] = theirs.buffers[theirs.rank];
}

void PeerMemory::unmap() {
  const DeviceScope scope(state_->device);
  state_->closed = true;
  check(cudaDeviceSynchronize());
  for (auto& opened = state_->opened; !opened.empty(); opened.pop_back())
    check(cudaIpcCloseMemHandle(opened.back()));
}

void PeerMemory::free() {
  const DeviceScope scope(state_->device);
  char*& buffer = state_->peers.buffers[state_->peers.rank];
  if (!buffer) return;
  check(cudaFree(std::exchange(buffer, nullptr)));
  state_->watchdog.reset();
  check(cudaEventDestroy(state_->last_call));
  check(cudaHostUnregister(state_->pages));
  delete std::exchange(state_->pages, nullptr);
}

void PeerMemory::start_gather(const std::vector<int32_t>& given, Stream stream) {
  if (given.size() > kMaxGatheredWords) throw std::runtime_error("too many words to gather");
  const Launcher on(stream);
  Words words{state_->gathered_words = given.size()};
  std::copy(given.begin(), given.end(), words.of);
  begin(stream);
  on.launch(gather_kernel, 1, kWarpSize, peers(), words);
  end(stream);
}

std::vector<int32_t> PeerMemory::await_gather() {
  const cudaError_t error = cudaEventSynchronize(state_->last_call);
  throw_if_failed();
  check(error);
  std::vector<int32_t> all;
  for (int rank = 0; rank < state_->peers.ranks; ++rank) {
    const int32_t* const words = state_->pages->report.gathered[rank];
    all.insert(all.end(), words, words + state_->gathered_words);
  }
  return all;
}

const Peers& PeerMemory::peers() const { return state_->peers; }

void PeerMemory::require_usable() const {
  if (state_->closed) throw std::runtime_error("the peer memory of ep_group has been closed");
  throw_if_failed();
  if (state_->launching)
    throw std::runtime_error("an earlier call over the peer memory of ep_group failed half way");
}

void PeerMemory::begin(Stream stream) {
  require_usable();
  if (stream.device != state_->device)
    throw std::runtime_error("the peer memory of ep_group is on GPU " +
                             std::to_string(state_->device) + ", but the experts are on GPU " +
                             std::to_string(stream.device));
  if (stream.handle != state_->last_stream && !is_capturing(stream))
    check(cudaStreamWaitEvent(static_cast<cudaStream_t>(stream.handle), state_->last_call));
  state_->launching = true;
}

void PeerMemory::end(Stream stream) {
  state_->launching = false;
  if (is_capturing(stream)) return;
  check(cudaEventRecord(state_->last_call, static_cast<cudaStream_t>(stream.handle)));
  state_->last_stream = stream.handle;
}

void PeerMemory::throw_if_failed() const {
  if (const Fault fault = fault_of(peers()); fault.cause)
    throw std::runtime_error(describe(fault, peers()));
}

}  // namespace moe::cuda
