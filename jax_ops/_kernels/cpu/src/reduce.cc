// Cutting a reduction into blocks, and sharing them between threads.
#include <algorithm>
#include <atomic>
#include <chrono>
#include <limits>
#include <mutex>

#include "kernels.h"

namespace jax_ops {
namespace {

// The most that a task accumulates into at once, so that it stays in cache and fits the stack.
constexpr int64_t kTileBytes = 64 << 10;

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

// Runs `work(reading, range)` on the ranges of `pool.ForRanges`. Which way of reading is faster
// depends on the processor, the width and what is in cache, and all give the same bits. So the
// first tasks of a long call try each twice, and the rest take the fastest.
template <class Work>
void Race(const Pool& pool, int64_t length, int64_t tasks, Work work) {
  using Clock = std::chrono::steady_clock;
  constexpr int64_t kTrials = 2 * kReadings, kFewestTasks = 32;
  constexpr double kUnknown = std::numeric_limits<double>::infinity();
  std::atomic<double> least[kReadings] = {kUnknown, kUnknown, kUnknown};
  std::atomic<int64_t> begun{tasks < kFewestTasks ? kTrials : 0};
  pool.ForRanges(length, tasks, [&](int64_t begin, int64_t end) {
    const int64_t turn = begun++;
    if (turn >= kTrials) {
      return work(Reading(std::min_element(least, least + kReadings) - least), Range{begin, end});
    }
    const auto start = Clock::now();
    work(Reading(turn % kReadings), Range{begin, end});
    const double each = double((Clock::now() - start).count()) / (end - begin);
    if (each < least[turn % kReadings]) least[turn % kReadings] = each;
  });
}

// Runs a block. Many rows that are narrower than a few vectors (the colours of an image, say) are
// first reduced as fewer, longer rows.
void RunBlock(const InstructionSet& isa, const Block& block) {
  constexpr int64_t kLongRowBytes = 1024;
  const int64_t row_bytes = block.stride * block.type.bytes, joined = kLongRowBytes / row_bytes;
  if (block.stride == 1 || block.width != block.stride || row_bytes >= 64 ||
      block.reduced < 4 * joined) {
    return isa.reduce(block);
  }
  char long_row[kLongRowBytes];
  const int64_t width = joined * block.stride;
  for (int64_t item = 0; item < block.count; ++item) {
    const char* in = block.in + item * block.reduced * row_bytes;
    const char* last = in + (block.reduced - joined) * row_bytes;
    isa.reduce(
        {block.type, block.kind, in, long_row, 1, block.reduced / joined, width, width, false});
    isa.reduce({block.type, block.kind, last, long_row, 1, 1, width, width, true});
    isa.reduce({block.type, block.kind, long_row, block.out + item * row_bytes, 1, joined,
                block.stride, block.stride, block.accumulate});
  }
}

// Reduces part of the input into `out`, which is laid out like the whole result. `items` counts
// positions in [outer, middle].
void ReducePart(const InstructionSet& isa, const Reduction& r, Reading reading, char* out,
                Range items, Range columns, Range planes, Range rows) {
  const int64_t bytes = r.type.bytes;
  for (int64_t item = items.begin, count; item < items.end; item += count) {
    const int64_t outer = item / r.middle, middle = item % r.middle;
    // Items are neighbours in memory only within one outer position, and only with all their rows.
    count = rows.size() == r.rows ? std::min(items.end - item, r.middle - middle) : 1;
    for (int64_t plane = planes.begin; plane < planes.end; ++plane) {
      const int64_t row = ((outer * r.planes + plane) * r.middle + middle) * r.rows + rows.begin;
      RunBlock(isa, {r.type, r.kind, r.in + (row * r.inner + columns.begin) * bytes,
                     out + (item * r.inner + columns.begin) * bytes, count, rows.size(),
                     columns.size(), r.inner, plane > planes.begin, reading});
    }
  }
}

// Each task owns some items, or some columns of them.
void SplitResult(const InstructionSet& isa, const Pool& pool, const Reduction& r, int64_t tasks) {
  constexpr int64_t kNarrowestTileBytes = 8 << 10;
  const int64_t items = r.outer * r.middle, row_bytes = r.inner * r.type.bytes;
  const int64_t for_threads = std::min(CeilDiv(tasks, items), row_bytes / kNarrowestTileBytes);
  const int64_t width = CeilDiv(r.inner, std::max(for_threads, CeilDiv(row_bytes, kTileBytes)));
  const int64_t tiles = CeilDiv(r.inner, width);
  Race(pool, items * tiles, tasks, [&](Reading reading, Range units) {
    const Range planes{0, r.planes}, rows{0, r.rows};
    if (tiles == 1) return ReducePart(isa, r, reading, r.out, units, {0, r.inner}, planes, rows);
    for (int64_t unit = units.begin; unit < units.end; ++unit) {
      const int64_t item = unit / tiles, column = unit % tiles * width;
      const Range columns{column, std::min(r.inner, column + width)};
      ReducePart(isa, r, reading, r.out, {item, item + 1}, columns, planes, rows);
    }
  });
}

// Each task reduces a stretch of planes or rows to a small result of its own, and merges that in.
void SplitReduced(const InstructionSet& isa, const Pool& pool, const Reduction& r, int64_t tasks) {
  const int64_t items = r.outer * r.middle, size = items * r.inner;
  const bool by_plane = r.planes >= std::min(tasks, r.rows);
  std::mutex merging;
  bool begun = false;
  Race(pool, by_plane ? r.planes : r.rows, tasks, [&](Reading reading, Range part) {
    alignas(64) char partial[kTileBytes];
    ReducePart(isa, r, reading, partial, {0, items}, {0, r.inner},
               by_plane ? part : Range{0, r.planes}, by_plane ? Range{0, r.rows} : part);
    const std::lock_guard<std::mutex> lock(merging);
    isa.reduce({r.type, r.kind, partial, r.out, 1, 1, size, size, begun});
    begun = true;
  });
}

}  // namespace

void Reduce(const InstructionSet& isa, const Pool& pool, const Reduction& r) {
  const int64_t items = r.outer * r.middle, out_bytes = items * r.inner * r.type.bytes;
  if (out_bytes == 0) return;
  AdviseHugePages(r.out, out_bytes);
  const int64_t tasks = pool.Tasks(out_bytes * r.planes * r.rows);
  // Splitting the planes keeps each task's reads in one stretch of memory.
  const bool scattered = items < tasks || r.planes >= tasks * r.outer;
  (tasks > 1 && scattered && out_bytes <= kTileBytes ? SplitReduced : SplitResult)(isa, pool, r,
                                                                                   tasks);
}

}  // namespace jax_ops
