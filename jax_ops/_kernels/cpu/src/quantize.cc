// Sharing the rows of a dynamic quantisation between threads.
#include "kernels.h"

namespace jax_ops {

void Quantize(const InstructionSet& isa, const Pool& pool, const Rows& matrix) {
  constexpr int64_t kCachedBytes = 16 << 20;
  const int64_t row_bytes = matrix.width * matrix.type.bytes;
  AdviseHugePages(matrix.codes, matrix.count * matrix.width);
  // Coding a byte takes longer than reducing it, so threads pay sooner.
  const int64_t tasks = pool.Tasks(2 * matrix.count * row_bytes);
  pool.ForRanges(matrix.count, tasks, [&](int64_t begin, int64_t end) {
    Rows part = matrix;
    part.in += begin * row_bytes;
    part.codes += begin * matrix.width;
    part.scales += begin * sizeof(float);
    if (part.offsets) part.offsets += begin * sizeof(float);
    part.count = end - begin;
    part.past_cache = matrix.count * matrix.width >= kCachedBytes;
    isa.quantize(part);
  });
}

}  // namespace jax_ops
