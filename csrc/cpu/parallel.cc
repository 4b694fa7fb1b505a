#include "cpu/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <future>
#include <vector>

#include "common/numbers.h"

namespace moe::cpu {
namespace {

int available_threads() {
  if (const char* setting = std::getenv("PADDLE_MOE_OPS_NUM_THREADS"))
    if (const int threads = std::atoi(setting); threads > 0) return threads;
  cpu_set_t cores;
  return sched_getaffinity(0, sizeof(cores), &cores) == 0 ? CPU_COUNT(&cores) : 1;
}

}  // namespace

void parallel_for(int64_t count, int64_t grain, const std::function<void(int64_t, int64_t)>& body) {
  std::atomic<int64_t> next = 0;
  const auto work = [&] {
    for (int64_t begin; (begin = next.fetch_add(grain)) < count;)
      body(begin, std::min(begin + grain, count));
  };
  std::vector<std::future<void>> helpers;  // whose destructors wait, should `work` throw here
  const int64_t threads = std::min<int64_t>(available_threads(), ceil_div(count, grain));
  for (int i = 1; i < threads; ++i) helpers.push_back(std::async(std::launch::async, work));
  work();
  for (auto& helper : helpers) helper.get();
}

}  // namespace moe::cpu
