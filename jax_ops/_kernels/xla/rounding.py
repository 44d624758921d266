"""Arithmetic that rounds where NumPy rounds, whatever XLA would like to rewrite."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._kernels.xla.opaque import opaque


@jax.custom_jvp
def rounded(value: Array) -> Array:
    """`value`, hidden from the compiler so that it cannot merge with the next operation.

    Without this, float32 `25 * 0.1 - 2` becomes one FMA and rounds to 1 instead of 0, and
    `(1 + 1e8) - 1e8` gives 1. Barriers and bitcasts do not stop either; a select does.
    """
    return jnp.where(value != value, np.array(np.nan, value.dtype), value)


rounded.defjvps(lambda tangent, _result, _value: tangent)


def _hidden(x: Array, y: Array) -> tuple[Array, Array]:
    """Two operands in their joint shape, of which XLA knows nothing.

    It would multiply by the reciprocal of a constant or broadcast divisor, so that 45.5 / 7 rounds
    to 7 instead of 6. It would also leave `-0.0 + 0` negative, and make `float(False) * inf` zero.
    """
    nowhere, nan = opaque((x != y) & False), np.array(np.nan, x.dtype)
    return jnp.where(nowhere, nan, x), jnp.where(nowhere, nan, y)


def _as_written(formula: Callable[..., Array]) -> Callable[..., Array]:
    """`formula` of two operands, which XLA must compute as it stands."""

    @jax.custom_jvp
    def exact(x: Array, y: Array) -> Array:
        return formula(*_hidden(x, y))

    @exact.defjvp
    def _(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
        return exact(*primals), jax.jvp(formula, primals, tangents)[1]

    return lambda x, y: (exact if jnp.issubdtype(x.dtype, jnp.floating) else formula)(x, y)


add, subtract, multiply = map(_as_written, (jnp.add, jnp.subtract, jnp.multiply))


@jax.custom_jvp
def divide(x: Array, y: Array) -> Array:
    """A true division.

    The select does the work of `rounded`, which would use the quotient twice. Before jax 0.12, XLA
    then writes it to memory, and `quantize` takes four times as long.
    """
    quotient = jnp.divide(*_hidden(x, y))
    return jnp.where((x != x) | (y != y), np.array(np.nan, quotient.dtype), quotient)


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
    back = opaque(nearest).astype(x.dtype)
    bits = lax.bitcast_convert_type(nearest, jnp.uint32)
    truncated = bits - (abs(back) > abs(x)).astype(jnp.uint32)
    inexact = (back != x) & (x == x)
    return lax.bitcast_convert_type(truncated | inexact.astype(jnp.uint32), jnp.float32)


_round_to_odd.defjvps(lambda tangent, _result, _x: tangent.astype(jnp.float32))


def _shorten_to_odd(x: Array) -> Array:
    """An integer that float32 holds exactly, and that rounds to the same bfloat16 as `x`.

    XLA goes through float32, so `2**24 + 2**16 + 1` becomes 2**24 instead of `2**24 + 2**17`. Each
    round keeps 11 to 24 bits of the numbers in its range, and sets the last if it drops any.
    """
    size = jnp.where(x < 0, ~x, x)
    for top in range(24, 8 * x.dtype.itemsize, 14):
        low = x.dtype.type(2 ** (top - 10) - 1)
        x = jnp.where(size >= x.dtype.type(2**top), (x | (x & low) + low) & ~low, x)
    return x


def convert(x: Array, dtype: np.dtype) -> Array:
    """`x` in another dtype, rounded once. XLA's float to integer conversion already saturates.

    XLA:GPU merges a chain of casts into one, so a cast to bfloat16 and back would be a copy.
    """
    if x.dtype == dtype or not jnp.issubdtype(dtype, jnp.floating):
        return lax.convert_element_type(x, dtype)
    if x.dtype == jnp.float64 and dtype.itemsize < 4:
        x = _round_to_odd(x)
    elif dtype == jnp.bfloat16 and jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize > 2:
        x = _shorten_to_odd(x)
    result = lax.convert_element_type(x, dtype)
    widens = jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize < dtype.itemsize
    return result if widens else opaque(result)
