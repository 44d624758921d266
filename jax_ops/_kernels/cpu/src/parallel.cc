#include "parallel.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace jax_ops {

int64_t Pool::Tasks(int64_t bytes) const {
  constexpr int64_t kWorthWaking = 1 << 20, kSmallestTask = 128 << 10, kTasksPerThread = 16;
  if (threads < 2 || bytes < kWorthWaking) return 1;
  return std::min(bytes / kSmallestTask, threads * kTasksPerThread);
}

void Pool::ForRanges(int64_t length, int64_t tasks,
                     const std::function<void(int64_t, int64_t)>& work) const {
  if (length == 0) return;
  const int64_t step = CeilDiv(length, tasks);
  tasks = CeilDiv(length, step);
  if (tasks == 1) return work(0, length);

  // Each thread starts on its own share of the tasks, so that what it prefetches past the end of one
  // is its next. Then it helps with the others'. The caller waits only for tasks that have begun: a
  // busy pool cannot hold it up. A helper that starts late touches nothing but these counters.
  struct Counter {
    std::atomic<int64_t> count{0};
    char rest_of_cache_line[56];
  };
  const int64_t shares = std::clamp<int64_t>(threads, 1, tasks);
  const auto counters = std::make_shared<std::vector<Counter>>(shares + 1);
  const auto drain = [=, work = &work](int64_t own) {
    for (int64_t i = 0; i < shares; ++i) {
      const int64_t share = (own + i) % shares, end = CeilDiv((share + 1) * tasks, shares);
      const int64_t first = CeilDiv(share * tasks, shares);
      for (int64_t task; (task = first + (*counters)[share].count++) < end;) {
        (*work)(task * step, std::min(length, (task + 1) * step));
        ++counters->back().count;
      }
    }
  };
  for (int64_t helper = 1; helper < shares; ++helper) schedule([=] { drain(helper); });
  drain(0);
  while (counters->back().count < tasks) std::this_thread::yield();
}

void AdviseHugePages([[maybe_unused]] char* begin, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < int64_t{2 * kHugePage}) return;
  const uintptr_t skipped = -reinterpret_cast<uintptr_t>(begin) % kHugePage;
  madvise(begin + skipped, (bytes - skipped) / kHugePage * kHugePage, MADV_HUGEPAGE);
#endif
}

}  // namespace jax_ops
