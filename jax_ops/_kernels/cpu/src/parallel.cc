#include "parallel.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <thread>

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

  // The caller takes tasks too, and waits only for those that have begun: a busy pool cannot hold
  // it up. A helper that starts late finds none left, and touches nothing but these counters.
  struct Counters {
    std::atomic<int64_t> taken{0}, done{0};
  };
  const auto counters = std::make_shared<Counters>();
  const auto drain = [=, work = &work] {
    for (int64_t task; (task = counters->taken++) < tasks; ++counters->done) {
      (*work)(task * step, std::min(length, (task + 1) * step));
    }
  };
  for (int64_t helper = 1; helper < std::min(threads, tasks); ++helper) schedule(drain);
  drain();
  while (counters->done < tasks) std::this_thread::yield();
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
