// Sharing work between the calling thread and a pool.
#pragma once

#include <cstdint>
#include <functional>

namespace jax_ops {

struct Pool {
  int64_t threads;
  std::function<void(std::function<void()>)> schedule;

  // How many tasks to cut the reading of `bytes` bytes into. 1 means that threads would not pay.
  int64_t Tasks(int64_t bytes) const;

  // Cuts [0, length) into at most `tasks` ranges and calls `work(begin, end)` on each.
  void ForRanges(int64_t length, int64_t tasks,
                 const std::function<void(int64_t, int64_t)>& work) const;
};

// Asks for huge pages under a large result that is about to be written. Its page faults would
// otherwise take longer than the kernel.
void AdviseHugePages(char* begin, int64_t bytes);

inline int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace jax_ops
