// Every reduction of every type, as the maximum of the keys of an order.
#include "simd_orders.h"

namespace jax_ops::JAX_OPS_ISA {
namespace {

constexpr int kUnroll = 4;
constexpr int kGroupBytes = 2048;
constexpr int kStreams = 4;
constexpr int kLongRowBytes = 64 << 10;

// The prefetch of a loop that reads in order. By pages it takes the lines of the next kStreams
// pages in turn, as Intel's own prefetcher runs ahead only within each page that is being read.
JAX_OPS_INLINE void Fetch(Reading reading, const char* from, int64_t ahead) {
  if (reading != Reading::kPages) return Prefetch(from, ahead);
  constexpr uintptr_t kPage = 4096, kSpan = kStreams * kPage;
  const uintptr_t address = reinterpret_cast<uintptr_t>(from) + ahead + kSpan - kPage;
  const uintptr_t line = address % kSpan / kCacheLine;
  Prefetch(reinterpret_cast<const char*>(address / kSpan * kSpan),
           line % kStreams * kPage + line / kStreams * kCacheLine);
}

// Lengths from here on are in bytes. A ragged end is covered by a last vector that overlaps the one
// before, which a maximum does not mind; so kBytes must not exceed the length that it is used on.
template <class Order, int kBytes>
struct Kernels {
  using T = typename Order::Lane;
  using V = Vector<T, kBytes>;
  using Full = Vector<T>;

  // Reduces `rows` rows of kCount vectors into `out`. For each it fetches as many bytes, starting
  // `ahead` of `in` and moving on by `step`.
  template <int kCount>
  JAX_OPS_INLINE static void Strip(Order order, Reading reading, const char* in, char* out,
                                   int64_t rows, int64_t stride, int64_t ahead, int64_t step,
                                   bool accumulate) {
    V best[kCount];
    for (int i = 0; i < kCount; ++i) {
      best[i] = order.Key(Load<V>((accumulate ? out : in) + i * kBytes));
    }
    for (int64_t row = 0; row < rows; ++row) {
      const char* at = in + row * stride;
      for (int line = 0; line < kCount * kBytes; line += kCacheLine) {
        Fetch(reading, in, ahead + row * step + line);
      }
      for (int i = 0; i < kCount; ++i) best[i] = Max(best[i], order.Key(Load<V>(at + i * kBytes)));
    }
    for (int i = 0; i < kCount; ++i) Store(out + i * kBytes, order.Bits(best[i]));
  }

  // Calls `strip(vectors, at)` along a row.
  template <class Work>
  JAX_OPS_INLINE static void ForStrips(int64_t width, Work strip) {
    int64_t at = 0;
    if constexpr (kBytes == kVectorBytes) {
      for (; at + kUnroll * kBytes <= width; at += kUnroll * kBytes) {
        strip(std::integral_constant<int, kUnroll>(), at);
      }
    }
    for (; at < width; at += kBytes) {
      strip(std::integral_constant<int, 1>(), Min(at, width - kBytes));
    }
  }

  // Takes a long row, or a group of short ones, at a time, and meanwhile fetches the next group.
  static void Columns(Order order, const Block block) {
    const int64_t width = block.width * sizeof(T), stride = block.stride * sizeof(T);
    const int64_t group = Max<int64_t>(1, kGroupBytes / stride);
    if constexpr (kBytes == kVectorBytes) {
      const bool suits = block.reading == Reading::kStreams ? group <= kStreams : group == 1;
      if (block.reading != Reading::kInOrder && suits && block.reduced >= kStreams) {
        return ColumnsInStreams(order, block);
      }
    }
    for (int64_t item = 0; item < block.count; ++item) {
      char* out = block.out + item * stride;
      for (int64_t row = 0; row < block.reduced; row += group) {
        const char* in = block.in + (item * block.reduced + row) * stride;
        const int64_t rows = Min(group, block.reduced - row);
        ForStrips(width, [&](auto vectors, int64_t at) JAX_OPS_INLINE_LAMBDA {
          const int64_t ahead = rows * stride + at * (rows - 1) + kPrefetchBytes;
          Strip<vectors>(order, block.reading, in + at, out + at, rows, stride, ahead,
                         vectors * kBytes, block.accumulate || row > 0);
        });
      }
    }
  }

  // Takes a row from each of kStreams stretches, which overlap if the rows do not share out evenly.
  static void ColumnsInStreams(Order order, const Block block) {
    const int64_t width = block.width * sizeof(T), stride = block.stride * sizeof(T);
    const int64_t apart = block.reduced / kStreams, gap = apart * stride;
    for (int64_t item = 0; item < block.count; ++item) {
      char* out = block.out + item * stride;
      for (int64_t row = 0; row < apart + block.reduced % kStreams; ++row) {
        const char* in = block.in + (item * block.reduced + row) * stride;
        ForStrips(width, [&](auto vectors, int64_t at) JAX_OPS_INLINE_LAMBDA {
          Strip<vectors>(order, Reading::kInOrder, in + at, out + at, kStreams, gap,
                         kPrefetchBytes / kStreams, gap, block.accumulate || row > 0);
        });
      }
    }
  }

  // For each of kCount rows that lie `gap` apart, one vector of keys that holds its largest.
  template <int kCount>
  JAX_OPS_INLINE static void Narrow(Order order, Reading reading, const char* row, int64_t length,
                                    int64_t gap, V (&best)[kCount]) {
    const auto each = [&](auto work) JAX_OPS_INLINE_LAMBDA {
#pragma GCC unroll 4
      for (int i = 0; i < kCount; ++i) work(best[i], row + i * gap);
    };
    constexpr int64_t kAhead = kPrefetchBytes / kCount;
    each([&](V& own, const char* from) JAX_OPS_INLINE_LAMBDA {
      Fetch(reading, from, length - kBytes + kAhead);
      own = order.Key(Load<V>(from + length - kBytes));
    });
    int64_t at = 0;
    for (; kBytes == kVectorBytes && at + kUnroll * kBytes <= length; at += kUnroll * kBytes) {
      each([&](V& own, const char* from) JAX_OPS_INLINE_LAMBDA {
        for (int line = 0; line < kUnroll * kBytes; line += kCacheLine) {
          Fetch(reading, from + at, kAhead + line);
        }
        V keys[kUnroll];
        for (int i = 0; i < kUnroll; ++i) keys[i] = order.Key(Load<V>(from + at + i * kBytes));
        own = Max(own, Max(Max(keys[0], keys[1]), Max(keys[2], keys[3])));
      });
    }
    for (; at + kBytes < length; at += kBytes) {
      each([&](V& own, const char* from) JAX_OPS_INLINE_LAMBDA {
        Fetch(reading, from + at, kAhead);
        own = Max(own, order.Key(Load<V>(from + at)));
      });
    }
  }

  // The same for one row, whose parts are the streams. They overlap if it does not divide evenly.
  JAX_OPS_INLINE static V NarrowInStreams(Order order, const char* row, int64_t elements) {
    const int64_t gap = elements / kStreams * sizeof(T);
    V best[kStreams];
    Narrow(order, Reading::kInOrder, row, elements * sizeof(T) - (kStreams - 1) * gap, gap, best);
    return Max(Max(best[0], best[1]), Max(best[2], best[3]));
  }

  // Halves `rows` rows of kLength bytes in place until each is one key. Two shuffles and a maximum
  // serve every row in a pair of vectors, which is what keeps short rows at memory speed.
  template <int kLength>
  JAX_OPS_INLINE static void Halve(Full* keys, int64_t rows) {
    if constexpr (kLength > sizeof(T)) {
      for (int64_t i = 0; 2 * i * kVectorBytes < rows * kLength; ++i) {
        const Full a = keys[2 * i], b = keys[2 * i + 1];
        keys[i] = Max(Alternate<kLength / 2, 0>(a, b), Alternate<kLength / 2, 1>(a, b));
      }
      Halve<kLength / 2>(keys, rows);
    }
  }

  static void Rows(Order order, Block block) {
    if constexpr (kBytes == kVectorBytes) {
      const int64_t length = block.reduced * sizeof(T), taken = block.count / kStreams * kStreams;
      if (block.reading == Reading::kStreams && length > kBytes && length < kLongRowBytes) {
        Stretches<kStreams>(order, block);
        block.in += taken * length, block.out += taken * sizeof(T), block.count -= taken;
      }
    }
    Stretches<1>(order, block);
  }

  // Takes a row from each of kCount stretches. Rows that do not share out evenly are left.
  template <int kCount>
  static void Stretches(Order order, const Block block) {
    constexpr int64_t kBatchBytes = 4096 / kCount, kBatch = kBatchBytes / kBytes;
    Full keys[kCount][kBatchBytes / kVectorBytes + 2];
    const auto buffer = [&](int i) { return reinterpret_cast<char*>(keys[i]); };
    const int64_t length = block.reduced * sizeof(T), apart = block.count / kCount;
    const Reading reading = kCount > 1 ? Reading::kInOrder : block.reading;
    const bool is_long = reading == Reading::kStreams && length >= kLongRowBytes;
    for (int64_t first = 0; first < apart; first += kBatch) {
      const int64_t rows = Min(kBatch, apart - first);
      const char* in = block.in + first * length;
      int64_t row = 0;
      if (kCount == 1 && length == kBytes) {
        constexpr int64_t kPerVector = kVectorBytes / kBytes;
        for (; row + kPerVector <= rows; row += kPerVector) {
          Fetch(reading, in + row * kBytes, kBatchBytes);
          keys[0][row / kPerVector] = order.Key(Load<Full>(in + row * kBytes));
        }
      }
      for (; kCount == 1 && kBytes == kVectorBytes && is_long && row < rows; ++row) {
        Store(buffer(0) + row * kBytes, NarrowInStreams(order, in + row * length, block.reduced));
      }
      for (; row < rows; ++row) {
        V best[kCount];
        Narrow(order, reading, in + row * length, length, apart * length, best);
        for (int i = 0; i < kCount; ++i) Store(buffer(i) + row * kBytes, best[i]);
      }
      for (int i = 0; i < kCount; ++i) {
        __builtin_memset(buffer(i) + rows * kBytes, 0, 2 * kVectorBytes);
        Halve<kBytes>(keys[i], rows);
        char* out = block.out + (i * apart + first) * sizeof(T);
        Finish(order, buffer(i), out, rows * sizeof(T), block.accumulate);
      }
    }
  }

  template <int kStep = kVectorBytes>
  JAX_OPS_INLINE static void Finish(Order order, const char* keys, char* out, int64_t length,
                                    bool accumulate) {
    using Part = Vector<T, kStep>;
    int64_t at = 0;
    for (; at + kStep <= length; at += kStep) {
      Part best = Load<Part>(keys + at);
      if (accumulate) best = Max(best, order.Key(Load<Part>(out + at)));
      Store(out + at, order.Bits(best));
    }
    if constexpr (kStep > sizeof(T))
      Finish<sizeof(T)>(order, keys + at, out + at, length - at, accumulate);
  }
};

// Takes the widest vector that the contiguous length fills.
template <class Order, int kBytes = kVectorBytes>
void Run(Order order, const Block& block) {
  constexpr int kLaneBytes = sizeof(typename Order::Lane);
  const bool rows = block.stride == 1;
  if constexpr (kBytes > kLaneBytes) {
    if ((rows ? block.reduced : block.width) * kLaneBytes < kBytes) {
      return Run<Order, kBytes / 2>(order, block);
    }
  }
  rows ? Kernels<Order, kBytes>::Rows(order, block) : Kernels<Order, kBytes>::Columns(order, block);
}

template <class T>
void ChooseOrder(const Block& block) {
  const bool min = block.kind == Kind::kMin;
  if (block.type.format != Format::kFloat) {
    const T sign = block.type.format == Format::kUnsigned ? ~kAllButSign<T> : 0;
    Run(IntegerOrder<T>{static_cast<T>(min ? ~sign : sign)}, block);
  } else if constexpr (sizeof(T) > 1) {
    const auto nans = std::make_unsigned_t<T>((uint64_t{1} << block.type.mantissa_bits) - 1);
    if (block.kind == Kind::kAbsMax) return Run(MagnitudeOrder<T>{}, block);
    min ? Run(FloatOrder<T, true>{nans}, block) : Run(FloatOrder<T, false>{nans}, block);
  }
}

}  // namespace

void ReduceBlock(const Block& block) {
  switch (block.type.bytes) {
    case 1: return ChooseOrder<int8_t>(block);
    case 2: return ChooseOrder<int16_t>(block);
    case 4: return ChooseOrder<int32_t>(block);
    case 8: return ChooseOrder<int64_t>(block);
  }
}

}  // namespace jax_ops::JAX_OPS_ISA
