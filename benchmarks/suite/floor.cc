// The memory floor: read some buffers and write another, side by side and in order.
#include <cstdint>

// GCC keeps a vector that is wider than the registers on the stack, which halves the speed.
#ifdef __AVX512F__
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
typedef uint64_t Vector __attribute__((vector_size(kVectorBytes), aligned(1)));
typedef Vector Line[64 / kVectorBytes];

// Each step covers the same share of every buffer, which is this many cache lines of the first.
constexpr int64_t kLinesPerStep = 32, kPrefetchLines = 32;

// Some processors read faster when the lines of the next four pages are fetched in turn.
inline const void* Ahead(const Line* line, bool in_turn) {
  if (!in_turn) return line + kPrefetchLines;
  const uintptr_t number = reinterpret_cast<uintptr_t>(line) / sizeof(Line) + 256;
  const uintptr_t fetched = number / 256 * 256 + number % 4 * 64 + number % 256 / 4;
  return reinterpret_cast<const void*>(fetched * sizeof(Line));
}

extern "C" uint64_t stream(const Line* const* inputs, const int64_t* lengths, int64_t count,
                           Line* out, int64_t out_length, int64_t threads, int64_t in_turn) {
  const int64_t steps = lengths[0] / sizeof(Line) / kLinesPerStep + 1;
  uint64_t total = 0;
#pragma omp parallel num_threads(threads) reduction(| : total) if (lengths[0] >= 1 << 18)
  {
    Vector seen = {};
    const double out_share = double(out_length / sizeof(Line)) / steps;
#pragma omp for schedule(guided)
    for (int64_t step = 0; step < steps; ++step) {
      for (int64_t i = 0; i < count; ++i) {
        const double share = double(lengths[i] / sizeof(Line)) / steps;
        for (int64_t line = step * share, end = (step + 1) * share; line < end; ++line) {
          __builtin_prefetch(Ahead(inputs[i] + line, in_turn));
          for (const Vector& part : inputs[i][line]) seen |= part;
        }
      }
      for (int64_t line = step * out_share, end = (step + 1) * out_share; line < end; ++line) {
        for (Vector& part : out[line]) part = seen;
      }
    }
    for (int lane = 0; lane < kVectorBytes / 8; ++lane) total |= seen[lane];
  }
  return total;
}
