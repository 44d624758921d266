// Finding the first element that equals a given one, where any NaN equals any other.
#include "simd.h"

namespace jax_ops::JAX_OPS_ISA {
namespace {

constexpr int kUnroll = 4;

// The bit patterns that count as equal: those whose `mask` bits lie in [low, low + span].
template <class V>
struct Pattern {
  V mask, low, span;
  JAX_OPS_INLINE V Matches(V bits) const { return (V)(((bits & mask) - low) <= span); }
};

// Lengths are in bytes. As in a reduction, the last vector overlaps the one before it.
template <class T, int kBytes>
struct Kernels {
  using V = Vector<T, kBytes>;
  static constexpr int kWordBytes = kBytes < 8 ? kBytes : 8;
  static constexpr T kAllButSign = T(~T{0}) >> 1;

  JAX_OPS_INLINE static Pattern<V> PatternOf(Type type, V target) {
    const V zero{}, size = target & kAllButSign;
    if (type.format != Format::kFloat) return {~zero, target, zero};
    const T infinity = kAllButSign >> type.mantissa_bits << type.mantissa_bits;
    const V is_nan = (V)(size > infinity), is_special = is_nan | (V)(size == 0);
    return {~is_special | kAllButSign, (target & ~is_special) | (is_nan & T(infinity + 1)),
            is_nan & T(kAllButSign - infinity - 1)};
  }

  JAX_OPS_INLINE static uint64_t Word(V lanes, int number) {
    uint64_t word = 0;
    __builtin_memcpy(&word, reinterpret_cast<const char*>(&lanes) + 8 * number, kWordBytes);
    return word;
  }

  JAX_OPS_INLINE static bool Any(V lanes) {
    if constexpr (kBytes > 16) {
      using Half = Kernels<T, kBytes / 2>;
      const char* bytes = reinterpret_cast<const char*>(&lanes);
      return Half::Any(Load<typename Half::V>(bytes) | Load<typename Half::V>(bytes + kBytes / 2));
    } else {
      return Word(lanes, 0) | Word(lanes, kBytes / 16);
    }
  }

  // The first of the lanes that are set. There must be one.
  JAX_OPS_INLINE static int First(V lanes) {
    int number = 0;
    while (!Word(lanes, number)) ++number;
    return (8 * number + __builtin_ctzll(Word(lanes, number)) / 8) / sizeof(T);
  }

  static void Rows(const Block& block, int32_t* found) {
    const int64_t length = block.reduced * sizeof(T);
    for (int64_t item = 0; item < block.count; ++item) {
      const char* row = block.in + item * length;
      const auto pattern = PatternOf(block.type, V{} + Load<T>(block.out + item * sizeof(T)));
      const auto matches = [&](int64_t at) JAX_OPS_INLINE_LAMBDA {
        return pattern.Matches(Load<V>(row + at));
      };
      int64_t at = 0;
      for (; at + kUnroll * kBytes < length; at += kUnroll * kBytes) {
        V any = matches(at);
        for (int i = 1; i < kUnroll; ++i) any |= matches(at + i * kBytes);
        if (Any(any)) break;
      }
      while (at < length - kBytes && !Any(matches(at))) at += kBytes;
      at = Min(at, length - kBytes);
      // A caller may overwrite the input meanwhile, and the search must still end.
      const V last = matches(at);
      found[item] = at / sizeof(T) + (Any(last) ? First(last) : 0);
    }
  }

  // Takes a few rows at a time from left to right, so that it reads whole cache lines.
  static void Columns(const Block& block, int32_t* found) {
    constexpr int64_t kRows = 8;
    const int64_t width = block.width * sizeof(T), stride = block.stride * sizeof(T);
    for (int64_t item = 0; item < block.count; ++item, found += block.stride) {
      const char *in = block.in + item * block.reduced * stride, *target = block.out + item * stride;
      for (int64_t column = 0; column < block.width; ++column) found[column] = 0;
      char settled[kMostFoundBytes];
      __builtin_memset(settled, 0, Max<int64_t>(width, 0));
      for (int64_t first = 0; first < block.reduced; first += kRows) {
        const int64_t end = Min(first + kRows, block.reduced);
        for (int64_t next = 0; next < width; next += kBytes) {
          const int64_t at = Min(next, width - kBytes);
          const auto pattern = PatternOf(block.type, Load<V>(target + at));
          V open = ~Load<V>(settled + at), any{};
          for (int64_t row = first; row < end; ++row) {
            any |= pattern.Matches(Load<V>(in + row * stride + at));
          }
          for (int64_t row = first; Any(any & open) && row < end; ++row) {
            for (V hits = pattern.Matches(Load<V>(in + row * stride + at)) & open; Any(hits);) {
              const int lane = First(hits);
              found[at / sizeof(T) + lane] = row;
              hits[lane] = open[lane] = 0;
            }
          }
          Store(settled + at, ~open);
        }
      }
    }
  }
};

// Takes the widest vector that the contiguous length fills.
template <class T, int kBytes = kVectorBytes>
void Run(const Block& block, int32_t* found) {
  const bool rows = block.stride == 1;
  if constexpr (kBytes > sizeof(T)) {
    if ((rows ? block.reduced : block.width) * int64_t{sizeof(T)} < kBytes) {
      return Run<T, kBytes / 2>(block, found);
    }
  }
  rows ? Kernels<T, kBytes>::Rows(block, found) : Kernels<T, kBytes>::Columns(block, found);
}

}  // namespace

void FindInBlock(const Block& block, int32_t* found) {
  switch (block.type.bytes) {
    case 1: return Run<uint8_t>(block, found);
    case 2: return Run<uint16_t>(block, found);
    case 4: return Run<uint32_t>(block, found);
    case 8: return Run<uint64_t>(block, found);
  }
}

}  // namespace jax_ops::JAX_OPS_ISA
