"""Dynamic quantisation with 16-bit scales. The codes are made with the parameters as stored.

A scale rounds up, so that nothing clips and no slice is lost to a scale of 0. One that would
overflow saturates, and then so do the codes.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._kernels.formats import FLOAT32, Format
from jax_ops._kernels.xla import quantize as xla
from jax_ops._kernels.xla.rounding import add, convert, divide, multiply, rounded, subtract

_HALF = np.float32(0.5)


def largest(dtype: np.dtype) -> np.float32:
    return np.float32(jnp.finfo(dtype).max)


def rounded_up(scale: Array, dtype: np.dtype) -> Array:
    """As float32, the least number of `dtype` that is no smaller, or else its largest."""
    info = jnp.finfo(dtype)
    scale = jnp.minimum(scale, largest(dtype))
    dropped = np.int32(2 ** (jnp.finfo(FLOAT32).nmant - info.nmant) - 1)
    bits = (lax.bitcast_convert_type(scale, np.int32) + dropped) & ~dropped
    result = lax.bitcast_convert_type(bits, FLOAT32)
    if info.minexp == jnp.finfo(FLOAT32).minexp:
        return result
    least = np.float32(info.smallest_subnormal)
    return jnp.where(scale < np.float32(info.tiny), jnp.ceil(scale * (1 / least)) * least, result)


def rounded_to(x: Array, dtype: np.dtype) -> Array:
    """As float32, the nearest finite number of `dtype`."""
    return convert(convert(jnp.clip(x, -largest(dtype), largest(dtype)), dtype), FLOAT32)


def dynamic_quantize(
    x: Array, stats: Sequence[Array], form: Format, offset: xla.Offset, dtype: np.dtype
) -> list[Array]:
    """Codes, and a scale and perhaps an offset of `dtype`, from the `statistics` of each slice."""
    stats = [convert(each, FLOAT32) for each in stats]
    if offset:
        lo, hi = stats
        finite = (lo > -np.inf) & (hi < np.inf)
        spread, scale, zero = _spanning(form, offset, dtype, lo, hi)
    else:
        (spread,), zero = stats, None
        finite = spread < np.inf
        scale = rounded_up(divide(spread, jnp.float32(form.top)), dtype)
    usable = finite & (spread >= xla.SMALLEST_SPREAD)
    codes = xla.code(jnp.where(usable, xla.position(x, scale, zero), 0.0), form.codes)
    parameters = [jnp.where(finite, jnp.where(usable, scale, 0.0), np.nan)]
    parameters += [] if zero is None else [jnp.where(usable, zero, 0.0)]
    return [codes, *(convert(each, dtype) for each in parameters)]


def _spanning(
    form: Format, offset: xla.Offset, dtype: np.dtype, lo: Array, hi: Array
) -> tuple[Array, Array, Array]:
    """The spread of a slice, and the scale and the offset that cover it."""
    widens = (lo == hi) | (offset == "integer")
    lo = jnp.where(widens, jnp.minimum(lo, 0.0), lo)
    hi = jnp.where(widens, jnp.maximum(hi, 0.0), hi)
    spread, steps = hi - lo, np.float32(form.high - form.low)
    if (span := float(steps) * float(largest(dtype))) < float(largest(FLOAT32)):
        # Of a slice that no scale spans, the part that is nearest to 0.
        hi = jnp.minimum(hi, jnp.maximum(lo, np.float32(-span / 2)) + np.float32(span))
        lo = jnp.maximum(lo, hi - np.float32(span))
    top, bottom = multiply(hi, _HALF), multiply(lo, _HALF)  # their difference cannot overflow
    radius, middle = rounded(subtract(top, bottom)), rounded(add(top, bottom))
    if offset == "integer":
        scale = rounded_up(divide(radius, steps / 2), dtype)
        zero = jnp.clip(form.low - xla.nearest(divide(lo, scale)), form.low, form.high)
        return spread, scale, zero
    # Far from 0 the offset is large. The scale leaves room for its rounding, and keeps it finite.
    slack = rounded(multiply(abs(middle), np.float32(jnp.finfo(dtype).eps) / 2))
    least = divide(abs(middle), largest(dtype) / 2)
    scale = rounded_up(jnp.maximum(divide(radius + slack, steps / 2), least), dtype)
    zero = subtract(add(jnp.float32(form.low), divide(slack, scale)), divide(lo, scale))
    return spread, scale, rounded_to(zero, dtype)
