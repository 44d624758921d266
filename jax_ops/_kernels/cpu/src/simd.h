// A small vector layer over the GCC and Clang vector extensions, for the instruction set in hand.
#pragma once

#include <type_traits>
#include <utility>

#include "isa.h"

#define JAX_OPS_INLINE_LAMBDA __attribute__((always_inline))
#define JAX_OPS_INLINE inline JAX_OPS_INLINE_LAMBDA

namespace jax_ops::JAX_OPS_ISA {

#if defined(__AVX512BW__)
constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#else
constexpr int kVectorBytes = 16;
#endif
constexpr int kCacheLine = 64;
constexpr int kPrefetchBytes = 4096;

template <class T, int kBytes>
struct VectorType {
  typedef T type __attribute__((vector_size(kBytes)));
};
template <class T, int kBytes = kVectorBytes>
using Vector = typename VectorType<T, kBytes>::type;

template <class V>
JAX_OPS_INLINE V Load(const char* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
JAX_OPS_INLINE void Store(char* to, V v) {
  __builtin_memcpy(to, &v, sizeof v);
}

// The address may lie past the end of the array, so it is not formed as a pointer.
JAX_OPS_INLINE void Prefetch(const char* from, int64_t ahead) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) + ahead));
}

template <class V>
JAX_OPS_INLINE V Max(V a, V b) {
  return a > b ? a : b;
}

template <class V>
JAX_OPS_INLINE V Min(V a, V b) {
  return a < b ? a : b;
}

template <int kRun, int kParity, class V, std::size_t... kLane>
JAX_OPS_INLINE V ShuffleRuns(V a, V b, std::index_sequence<kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, ((kLane / kRun * 2 + kParity) * kRun + kLane % kRun)...);
#else
  return __builtin_shuffle(a, b, V{((kLane / kRun * 2 + kParity) * kRun + kLane % kRun)...});
#endif
}

// The even (kParity 0) or odd (1) runs of kBytes bytes in `a` followed by `b`. Shuffling the
// widest lanes that fit matters: a byte shuffle across a 512-bit register takes five instructions.
template <int kBytes, int kParity, class V>
JAX_OPS_INLINE V Alternate(V a, V b) {
  using Lane = std::conditional_t<
      kBytes == 1, uint8_t,
      std::conditional_t<kBytes == 2, uint16_t,
                         std::conditional_t<kBytes == 4, uint32_t, uint64_t>>>;
  using Lanes = Vector<Lane, sizeof(V)>;
  return (V)ShuffleRuns<kBytes / sizeof(Lane), kParity>(
      (Lanes)a, (Lanes)b, std::make_index_sequence<sizeof(V) / sizeof(Lane)>());
}

}  // namespace jax_ops::JAX_OPS_ISA
