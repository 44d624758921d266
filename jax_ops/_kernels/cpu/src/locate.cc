// Where the extremes lie: reduce a piece, then search it while it is still in cache.
#include <algorithm>
#include <cstring>
#include <mutex>

#include "kernels.h"

namespace jax_ops {
namespace {

// A piece has about this many bytes, but enough rows to outweigh merging its results.
constexpr int64_t kPieceBytes = 16 << 10, kFewestRows = 1024;

// A number that is larger for the better element. NaN is best, and the zeros are equal.
uint64_t Rank(const Search& s, const char* element) {
  uint64_t bits = 0;
  std::memcpy(&bits, element, s.type.bytes);
  const uint64_t sign = uint64_t{1} << (8 * s.type.bytes - 1), size = bits & (sign - 1);
  if (s.type.format == Format::kFloat) {
    if (size > (sign - 1) >> s.type.mantissa_bits << s.type.mantissa_bits) return UINT64_MAX;
    bits = bits & sign ? sign - size : sign + size;
  } else if (s.type.format == Format::kSigned) {
    bits ^= sign;
  }
  return s.kind == Kind::kMin ? ~bits : bits;
}

void Write(const Search& s, int64_t result, int64_t index) {
  std::memcpy(s.out + result * s.index_bytes, &index, s.index_bytes);
}

// Keeps the better of a result's index so far and this one, or of two equals the earlier.
void Merge(const Search& s, int64_t item, int64_t column, int64_t index) {
  int64_t before = 0;
  std::memcpy(&before, s.out + (item * s.inner + column) * s.index_bytes, s.index_bytes);
  const auto rank = [&](int64_t row) {
    return Rank(s, s.in + ((item * s.rows + row) * s.inner + column) * s.type.bytes);
  };
  const uint64_t ours = rank(index), theirs = rank(before);
  if (ours > theirs || (ours == theirs && index < before)) Write(s, item * s.inner + column, index);
}

}  // namespace

void Locate(const InstructionSet& isa, const Pool& pool, const Search& s) {
  if (s.outer * s.inner == 0) return;
  const int64_t bytes = s.type.bytes, row_bytes = s.inner * bytes;
  const int64_t width = CeilDiv(s.inner, CeilDiv(row_bytes, kMostFoundBytes));
  const int64_t rows = std::min(s.rows, std::max(kPieceBytes / row_bytes, kFewestRows));
  const int64_t tiles = CeilDiv(s.inner, width), segments = CeilDiv(s.rows, rows);
  // Small items are taken several at a time.
  const int64_t fitting = std::min(kPieceBytes / rows, kMostFoundBytes) / row_bytes;
  const int64_t items = segments * tiles == 1 ? std::max<int64_t>(fitting, 1) : 1;
  if (segments > 1) std::memset(s.out, 0, s.outer * s.inner * s.index_bytes);

  std::mutex merging;
  const int64_t pieces = CeilDiv(s.outer, items) * segments * tiles;
  pool.ForRanges(pieces, pool.Tasks(s.outer * s.rows * row_bytes), [&](int64_t begin, int64_t end) {
    alignas(64) char extremes[kMostFoundBytes];
    int32_t found[kMostFoundBytes];
    for (int64_t piece = begin; piece < end; ++piece) {
      const int64_t item = piece / tiles / segments * items, row = piece / tiles % segments * rows;
      const int64_t column = piece % tiles * width;
      const Block block{s.type, s.kind, s.in + (item * s.rows + row) * row_bytes + column * bytes,
                        extremes, std::min(items, s.outer - item), std::min(rows, s.rows - row),
                        std::min(width, s.inner - column), s.inner, false};
      isa.reduce(block);
      isa.find(block, found);
      if (segments == 1) {
        const int64_t first = item * s.inner + column;
        for (int64_t i = 0; i < block.count * block.width; ++i) Write(s, first + i, found[i]);
        continue;
      }
      const std::lock_guard<std::mutex> lock(merging);
      for (int64_t i = 0; i < block.width; ++i) Merge(s, item, column + i, row + found[i]);
    }
  });
}

}  // namespace jax_ops
