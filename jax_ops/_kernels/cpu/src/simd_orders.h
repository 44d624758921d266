// An *order* maps bit patterns to signed integer keys and back. Keys make NaN the largest value,
// keep subnormals in threads that flush them to zero, and give one result in whatever order parts
// are combined.
#pragma once

#include "simd.h"

namespace jax_ops::JAX_OPS_ISA {

template <class T>
constexpr T kAllButSign = static_cast<T>((uint64_t{1} << (8 * sizeof(T) - 1)) - 1);

// Flipping the sign bit orders unsigned integers; flipping every bit turns min into max.
template <class T>
struct IntegerOrder {
  using Lane = T;
  T flip;
  template <class V>
  JAX_OPS_INLINE V Key(V bits) const { return bits ^ flip; }
  template <class V>
  JAX_OPS_INLINE V Bits(V key) const { return key ^ flip; }
};

// Without its sign, a float's bit pattern already grows with its magnitude, NaN being largest.
template <class T>
struct MagnitudeOrder {
  using Lane = T;
  template <class V>
  JAX_OPS_INLINE V Key(V bits) const { return bits & kAllButSign<T>; }
  template <class V>
  JAX_OPS_INLINE V Bits(V key) const { return key; }
};

// Mirroring the negative floats orders all of them, with a block of NaNs at either end.
// Subtracting the size of that block wraps the lower one round to the top.
template <class T, bool kMin>
struct FloatOrder {
  using Lane = T;
  using Unsigned = std::make_unsigned_t<T>;
  Unsigned nans;
  template <class V>
  JAX_OPS_INLINE static V Mirror(V v) { return v ^ ((v >> (8 * sizeof(T) - 1)) & kAllButSign<T>); }
  template <class V>
  JAX_OPS_INLINE V Key(V bits) const {
    const auto ordered = (Vector<Unsigned, sizeof(V)>)Mirror(bits);
    return (V)((kMin ? ~ordered : ordered) - nans);
  }
  template <class V>
  JAX_OPS_INLINE V Bits(V key) const {
    const auto ordered = (Vector<Unsigned, sizeof(V)>)key + nans;
    return Mirror((V)(kMin ? ~ordered : ordered));
  }
};

}  // namespace jax_ops::JAX_OPS_ISA
