// Dynamic quantisation of rows, step for step as xla/quantize.py defines it.
//
// A batch of rows is reduced, and then coded while it is still in cache. Coding one batch overlaps
// with reading the next, so that memory is never idle.
#include "simd.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace jax_ops::JAX_OPS_ISA {
namespace {

using Floats = Vector<float>;
using Words = Vector<uint32_t>;
using Mask = Vector<int32_t>;
constexpr int kLanes = kVectorBytes / 4;

JAX_OPS_INLINE Floats Splat(float value) { return value - Floats{}; }

JAX_OPS_INLINE Words LoadHalves(const char* from) {
#if defined(__AVX512BW__)
  return (Words)_mm512_maskz_cvtepu16_epi32(0xFFFF, Load<__m256i>(from));
#elif defined(__AVX2__)
  return (Words)_mm256_cvtepu16_epi32(Load<__m128i>(from));
#else
  return __builtin_convertvector(Load<Vector<uint16_t, 2 * kLanes>>(from), Words);
#endif
}

// A streaming store does not read the line first. It needs an aligned address, and a fence later.
JAX_OPS_INLINE void StoreLowBytes(char* to, Words words, [[maybe_unused]] bool streaming) {
#if defined(__AVX512BW__)
  const __m128i bytes = _mm512_maskz_cvtepi32_epi8(0xFFFF, (__m512i)words);
  streaming ? _mm_stream_si128(reinterpret_cast<__m128i*>(to), bytes) : Store(to, bytes);
#elif defined(__AVX2__)
  const __m256i bytes = _mm256_shuffle_epi8((__m256i)words, _mm256_set1_epi32(0x0C080400));
  Store(to, _mm_cvtsi128_si64(_mm_unpacklo_epi32(_mm256_castsi256_si128(bytes),
                                                 _mm256_extracti128_si256(bytes, 1))));
#else
  const Words halves = Alternate<2, 0>(words, words);
  Store(to, Alternate<1, 0>(halves, halves)[0]);
#endif
}

struct Float32 {
  static constexpr int kBytes = 4;
  JAX_OPS_INLINE static Floats Read(const char* from) { return Load<Floats>(from); }
};

struct BFloat16 {
  static constexpr int kBytes = 2;
  JAX_OPS_INLINE static Floats Read(const char* from) { return (Floats)(LoadHalves(from) << 16); }
};

struct Float16 {
  static constexpr int kBytes = 2;
  JAX_OPS_INLINE static Floats Read(const char* from) {
#if defined(__AVX512BW__)
    return (Floats)_mm512_maskz_cvtph_ps(0xFFFF, Load<__m256i>(from));
#elif defined(__AVX2__)
    return (Floats)_mm256_cvtph_ps(Load<__m128i>(from));
#else
    // Subnormals go through an integer: the usual rescaling would flush them in XLA's threads.
    const Words half = LoadHalves(from);
    const Mask magnitude = (Mask)(half & 0x7FFF);
    const Mask rebias = magnitude >= 0x7C00 ? Mask{} + (224 << 23) : Mask{} + (112 << 23);
    const Floats value = magnitude < 0x400 ? __builtin_convertvector(magnitude, Floats) * 0x1p-24f
                                           : (Floats)((magnitude << 13) + rebias);
    return (Floats)((Words)value | (half & 0x8000) << 16);
#endif
  }
};

// No coder needs to saturate: a scaled value passes the end of the range by a rounding error at
// most.

// Adding 1.5 * 2^23 leaves the nearest even integer in the low bits of the sum.
template <bool kIsAsymmetric, int kTopCode>
struct IntegerCoder {
  static constexpr bool kAsymmetric = kIsAsymmetric;
  static constexpr float kTop = kTopCode;
  JAX_OPS_INLINE static Words Code(Floats scaled) { return (Words)(scaled + 0x1.8p23f); }
};

template <int kMantissaBits, int kBias, int kLargest>
struct Float8Coder {
  static constexpr bool kAsymmetric = false;
  static constexpr float kTop = kLargest;
  JAX_OPS_INLINE static Words Code(Floats scaled) {
    constexpr int kDropped = 23 - kMantissaBits;
    constexpr uint32_t kRebias = (127 - kBias) << 23, kSmallestNormal = kRebias + (1 << 23);
    const Words magnitude = (Words)scaled & 0x7FFFFFFF;
    const Words to_even = (magnitude >> kDropped & 1) + ((1 << (kDropped - 1)) - 1 - kRebias);
    // In a sum with this, the last float32 bit is worth the smallest subnormal code.
    const Floats shifter = (Floats)(Words{} + (kSmallestNormal + (kDropped << 23)));
    const Words code = (Mask)magnitude < int32_t{kSmallestNormal}
                           ? (Words)((Floats)magnitude + shifter)
                           : (magnitude + to_even) >> kDropped;
    return code | ((Words)scaled >> 24 & 0x80);
  }
};

constexpr int64_t kBatchBytes = 8192, kBatchRows = 128, kLongRowBytes = 1024;

// What coding needs for each row of a batch. A multiplier of 0 marks a row whose codes are all 0.
// With an offset, the value `pivot` has the code `anchor`.
struct Scaling {
  float multiplier[kBatchRows], scale[kBatchRows];
  float pivot[kBatchRows], anchor[kBatchRows], offset[kBatchRows];
};

template <class Input, class Coder>
void FindScaling(Type type, const char* in, int64_t rows, int64_t width, Scaling& scaling) {
  char highs[(kBatchRows + kLanes) * Input::kBytes], lows[sizeof highs];
  const auto reduce = [&](Kind kind, char* out) {
    Store(out + rows * Input::kBytes, Vector<char, kLanes * Input::kBytes>{});
    ReduceBlock({type, kind, in, out, rows, width, 1, 1, false});
  };
  reduce(Coder::kAsymmetric ? Kind::kMax : Kind::kAbsMax, highs);
  if (Coder::kAsymmetric) reduce(Kind::kMin, lows);

  const Floats zero{};
  for (int64_t row = 0; row < rows; row += kLanes) {
    const auto put = [row](float* to, Floats v) { Store(reinterpret_cast<char*>(to + row), v); };
    Floats hi = Input::Read(highs + row * Input::kBytes), spread = hi;
    Floats steps = Splat(Coder::kTop), anchor = steps;
    if constexpr (Coder::kAsymmetric) {
      Floats lo = Input::Read(lows + row * Input::kBytes);
      const Mask constant = lo == hi;
      lo = constant ? Min(lo, zero) : lo;
      hi = constant ? Max(hi, zero) : hi;
      const Mask wide = hi - lo == __builtin_inff();
      spread = wide ? Max(hi, -lo) : hi - lo;
      steps = wide ? Splat(127) : Splat(255);
      anchor = wide ? anchor - steps : anchor;
      hi = wide ? zero : hi;
    }
    const Mask finite = spread < __builtin_inff(), usable = finite & (spread >= 0x1p-100f);
    const Floats multiplier = usable ? steps / spread : zero;
    put(scaling.multiplier, multiplier);
    put(scaling.scale, finite ? (usable ? spread / steps : zero) : Splat(__builtin_nanf("")));
    if constexpr (Coder::kAsymmetric) {
      put(scaling.pivot, hi);
      put(scaling.anchor, anchor);
      put(scaling.offset, usable ? anchor - hi * multiplier : zero);
    }
  }
}

// A few elements of a row, among which are its largest, its smallest and any NaN. As integers, the
// bits of floats rise with the positive values and, past those, with the magnitudes of negative
// ones.
template <class Input>
struct Extremes {
  using Lane = std::conditional_t<Input::kBytes == 2, int16_t, int32_t>;
  using Signed = Vector<Lane>;
  using Unsigned = Vector<std::make_unsigned_t<Lane>>;
  static constexpr int64_t kPerVector = kVectorBytes / Input::kBytes, kWidth = 3 * kPerVector;
  Signed most_positive;
  Unsigned most_negative, nearest_zero;

  JAX_OPS_INLINE static Extremes Of(const char* from) {
    return {Load<Signed>(from), Load<Unsigned>(from), Load<Unsigned>(from)};
  }
  JAX_OPS_INLINE void Add(const char* from) {
    most_positive = Max(most_positive, Load<Signed>(from));
    most_negative = Max(most_negative, Load<Unsigned>(from));
    nearest_zero = Min(nearest_zero, Load<Unsigned>(from));
  }
};

// Calls `visit` with the start of each kStep elements. The last step may overlap the one before.
template <int64_t kStep, class Visit>
JAX_OPS_INLINE void Cover(int64_t width, Visit visit) {
  for (int64_t at = 0; at + kStep < width; at += kStep) visit(at);
  visit(width - kStep);
}

template <class Input, class Coder>
struct RowCoder {
  static constexpr int64_t kPerLine = kCacheLine / Input::kBytes;
  float multiplier, pivot = 0;
  uint32_t anchor = 0;

  JAX_OPS_INLINE void CodeVector(const char* from, char* to, bool streaming = false) const {
    const Floats x = Input::Read(from);
    const Words code = Coder::Code((Coder::kAsymmetric ? x - pivot : x) * multiplier);
    StoreLowBytes(to, Coder::kAsymmetric ? code + anchor : code, streaming);
  }

  // Codes a short row, and fetches the one that lies `ahead` bytes on.
  JAX_OPS_INLINE void CodeShort(const char* in, char* codes, int64_t width, int64_t ahead) const {
    if (width >= kLanes) {
      return Cover<kLanes>(width, [&](int64_t at) JAX_OPS_INLINE_LAMBDA {
        Prefetch(in + at * Input::kBytes, ahead);
        CodeVector(in + at * Input::kBytes, codes + at);
      });
    }
    char padded[kVectorBytes] = {}, coded[kLanes];
    __builtin_memcpy(padded, in, width * Input::kBytes);
    CodeVector(padded, coded);
    __builtin_memcpy(codes, coded, width);
  }

  // Codes a long row, and finds the extremes of the `next`.
  JAX_OPS_INLINE Extremes<Input> CodeLong(const char* in, char* codes, int64_t width,
                                          const char* next, bool streaming) const {
    auto extremes = Extremes<Input>::Of(next);
    Cover<kPerLine>(width, [&](int64_t at) JAX_OPS_INLINE_LAMBDA {
      const int64_t line = at * Input::kBytes;
      Prefetch(next + line, kPrefetchBytes);
      for (int i = 0; i < kCacheLine; i += kVectorBytes) extremes.Add(next + line + i);
      for (int i = 0; i < kPerLine; i += kLanes) {
        CodeVector(in + line + i * Input::kBytes, codes + at + i, streaming);
      }
    });
    return extremes;
  }
};

template <class Input, class Coder>
void Run(const Rows matrix) {
  using Summary = Extremes<Input>;
  const int64_t width = matrix.width, row_bytes = width * Input::kBytes;
  const int64_t batch = Max<int64_t>(1, Min(kBatchRows, kBatchBytes / row_bytes));
  const bool long_rows = row_bytes >= kLongRowBytes;
  const bool streaming =
      matrix.past_cache && (reinterpret_cast<uintptr_t>(matrix.codes) | width) % kCacheLine == 0;
  Summary summaries[kBatchBytes / kLongRowBytes];
  for (int64_t row = 0; long_rows && row < Min(batch, matrix.count); ++row) {
    const char* in = matrix.in + row * row_bytes;
    Summary summary = Summary::Of(in);
    Cover<kVectorBytes>(row_bytes, [&](int64_t at) JAX_OPS_INLINE_LAMBDA { summary.Add(in + at); });
    summaries[row] = summary;
  }

  Scaling scaling;
  for (int64_t first = 0; first < matrix.count; first += batch) {
    const int64_t rows = Min(batch, matrix.count - first);
    const char* in = matrix.in + first * row_bytes;
    FindScaling<Input, Coder>(matrix.type, long_rows ? reinterpret_cast<char*>(summaries) : in,
                              rows, long_rows ? Summary::kWidth : width, scaling);
    for (int64_t i = 0, row = first; i < rows; ++i, ++row, in += row_bytes) {
      Store(matrix.scales + row * sizeof(float), scaling.scale[i]);
      if (Coder::kAsymmetric) Store(matrix.offsets + row * sizeof(float), scaling.offset[i]);
      char* codes = matrix.codes + row * width;
      using Row = RowCoder<Input, Coder>;
      const Row coder = Coder::kAsymmetric ? Row{scaling.multiplier[i], scaling.pivot[i],
                                                 static_cast<uint32_t>(scaling.anchor[i])}
                                           : Row{scaling.multiplier[i]};
      if (long_rows) {
        const char* next = row + batch < matrix.count ? in + batch * row_bytes : in;
        summaries[i] = coder.CodeLong(in, codes, width, next, streaming);
      } else {
        coder.CodeShort(in, codes, width, batch * row_bytes);
      }
      if (coder.multiplier == 0) __builtin_memset(codes, 0, width);
    }
  }
#ifdef __AVX512BW__
  if (streaming) _mm_sfence();
#endif
}

template <class Input>
void ChooseCoder(const Rows& matrix) {
  switch (matrix.code) {
    case Code::kInt8:
      return matrix.offsets ? Run<Input, IntegerCoder<true, 127>>(matrix)
                            : Run<Input, IntegerCoder<false, 127>>(matrix);
    case Code::kUInt8: return Run<Input, IntegerCoder<true, 255>>(matrix);
    case Code::kFloat8E4M3: return Run<Input, Float8Coder<3, 7, 448>>(matrix);
    case Code::kFloat8E5M2: return Run<Input, Float8Coder<2, 15, 57344>>(matrix);
  }
}

}  // namespace

void QuantizeRows(const Rows& matrix) {
  switch (matrix.type.mantissa_bits) {
    case kFloat32.mantissa_bits: return ChooseCoder<Float32>(matrix);
    case kFloat16.mantissa_bits: return ChooseCoder<Float16>(matrix);
    case kBFloat16.mantissa_bits: return ChooseCoder<BFloat16>(matrix);
  }
}

}  // namespace jax_ops::JAX_OPS_ISA
