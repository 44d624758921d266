"""The quantisation arithmetic, for XLA and for the inside of the GPU kernels.

Everything is float32 with each step rounded, and uses only what Mosaic GPU can lower.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._kernels.formats import FORMATS
from jax_ops._kernels.xla.reduce import Kind
from jax_ops._kernels.xla.rounding import add, convert, divide, multiply, rounded, subtract

# Below this spread a row counts as zero, which keeps every multiplier and scale a normal float32.
_SMALLEST_SPREAD = 2.0**-100


def _code(value: Array, dtype: np.dtype) -> Array:
    """Round to nearest even and saturate. Unclipped, 465 becomes NaN in float8_e4m3fn."""
    if jnp.issubdtype(dtype, jnp.integer):
        value = _round(value)
    return convert(jnp.clip(value, FORMATS[dtype].low, FORMATS[dtype].high), dtype)


def _round(value: Array) -> Array:
    return lax.round(value, lax.RoundingMethod.TO_NEAREST_EVEN)


def _f32(x: Array) -> Array:
    return convert(x, np.dtype(np.float32))


def quantize(x: Array, scale: Array, offset: Array | None, dtype: np.dtype) -> Array:
    """`code(x / scale + offset)`."""
    value = divide(_f32(x), _f32(scale))
    if offset is not None:
        value = add(value, _f32(offset))
    if jnp.issubdtype(dtype, jnp.integer):
        value = jnp.where(value != value, 0.0, value)
    return _code(value, dtype)


def dequantize(values: Array, scale: Array, offset: Array | None, dtype: np.dtype) -> Array:
    """`(values - offset) * scale`."""
    centred = _f32(values) if offset is None else subtract(_f32(values), _f32(offset))
    return convert(rounded(multiply(centred, _f32(scale))), dtype)


def statistics(asymmetric: bool) -> tuple[Kind, ...]:
    """The reductions of `x` that `dynamic_quantize` takes, in order."""
    return ("min", "max") if asymmetric else ("absmax",)


def dynamic_quantize(x: Array, stats: Sequence[Array], dtype: np.dtype) -> list[Array]:
    """Codes, scale and (if asymmetric) offset, from the `statistics` of each row of `x`."""
    top = FORMATS[dtype].high
    if len(stats) == 1:
        usable, multiplier, scale = _scaling(_f32(stats[0]), top)
        return [_code(jnp.where(usable, _f32(x) * multiplier, 0.0), dtype), scale]
    lo, hi = map(_f32, stats)
    constant = lo == hi
    lo = jnp.where(constant, jnp.minimum(lo, 0.0), lo)
    hi = jnp.where(constant, jnp.maximum(hi, 0.0), hi)
    usable, multiplier, scale = _scaling(hi - lo, 255.0)
    value = _round((_f32(x) - hi) * multiplier) + top
    offset = top - rounded(hi * multiplier)
    return [_code(jnp.where(usable, value, 0.0), dtype), scale, jnp.where(usable, offset, 0.0)]


def _scaling(spread: Array, steps: float) -> tuple[Array, Array, Array]:
    """Whether a row can be coded, its multiplier, and its scale."""
    finite = spread < np.inf
    usable = finite & (spread >= _SMALLEST_SPREAD)
    scale = jnp.where(usable, divide(spread, jnp.float32(steps)), 0.0)
    return usable, divide(jnp.float32(steps), spread), jnp.where(finite, scale, np.nan)
