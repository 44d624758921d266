"""Arithmetic that rounds where NumPy rounds, whatever XLA would like to rewrite."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._kernels.xla.at_most import at_most


@jax.custom_jvp
def rounded(value: Array) -> Array:
    """`value`, hidden from the compiler so that it cannot merge with the next operation.

    Without this, float32 `25 * 0.1 - 2` becomes one FMA and rounds to 1 instead of 0, and
    `(1 + 1e8) - 1e8` gives 1. Barriers and bitcasts do not stop either; a select does.
    """
    return jnp.where(value != value, np.array(np.nan, value.dtype), value)


rounded.defjvps(lambda tangent, _result, _value: tangent)


@jax.custom_jvp
def divide(x: Array, y: Array) -> Array:
    """A true division.

    XLA multiplies by the reciprocal of a constant or broadcast divisor, so that 45.5 / 7 rounds to
    7 instead of 6. This divisor is neither, even where `x` is a constant or a broadcast too.

    The outer select does the work of `rounded`, which would use the quotient twice. Before jax
    0.12, XLA then writes it to memory, and `quantize` takes four times as long.
    """
    invalid = (x != x) | (y != y)
    quotient = x / jnp.where(at_most(invalid), x, y)
    return jnp.where(invalid, np.array(np.nan, quotient.dtype), quotient)


@divide.defjvp
def _divide_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return divide(*primals), jax.jvp(jnp.divide, primals, tangents)[1]


@jax.custom_jvp
def _round_to_odd(x: Array) -> Array:
    """float64 to float32 such that a second rounding to a narrower float is still correct.

    XLA narrows float64 through float32, so `1 + 2**-11 + 2**-40` becomes float16 1.0 instead of
    1.00098. Truncating, and setting the last bit when anything was lost, breaks that false tie.
    """
    nearest = x.astype(jnp.float32)
    back = rounded(nearest).astype(x.dtype)
    bits = lax.bitcast_convert_type(nearest, jnp.uint32)
    truncated = bits - (abs(back) > abs(x)).astype(jnp.uint32)
    inexact = (back != x) & (x == x)
    return lax.bitcast_convert_type(truncated | inexact.astype(jnp.uint32), jnp.float32)


_round_to_odd.defjvps(lambda tangent, _result, _x: tangent.astype(jnp.float32))


def convert(x: Array, dtype: np.dtype) -> Array:
    """`x` in another dtype, rounded once. XLA's float to integer conversion already saturates."""
    if x.dtype == dtype or not jnp.issubdtype(dtype, jnp.floating):
        return lax.convert_element_type(x, dtype)
    if x.dtype == jnp.float64 and dtype.itemsize < 4:
        x = _round_to_odd(x)
    return lax.convert_element_type(x, dtype)


def working_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which values of `dtype` are computed: float32 for the narrower floats."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if narrow else dtype
