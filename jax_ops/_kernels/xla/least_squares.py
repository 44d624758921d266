"""The passes over the elements that a search for the least squared error makes.

Each is a chain over the last `rank` axes, which hold a slice, and keeps them. A `weight` is None or
broadcasts against `x`. Errors are relative to the slice's largest magnitude, so none overflows.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from jax_ops._kernels.formats import FLOAT32, Format
from jax_ops._kernels.xla import quantize as xla
from jax_ops._kernels.xla.rounding import convert, divide

# A new error must be lower by more than the rounding of two sums could explain.
_SURELY_LOWER = 1 - 2.0**-13


class Coded(NamedTuple):
    codes: Array
    scale: Array
    offset: Any
    divisor: Any


class Survey(NamedTuple):
    """The slices, and their `error` with the codes that are to be beaten.

    Codes that reach less far than from `inner_lo` to `inner_hi` lose by one clipped element alone.
    """

    lo: Array
    hi: Array
    largest: Array
    error: Array
    inner_lo: Array
    inner_hi: Array
    mean: Array


def _last(x: Array, rank: int) -> tuple[int, ...]:
    return tuple(range(x.ndim - rank, x.ndim))


def _total(terms: Array, weight: Any, rank: int) -> Array:
    return jnp.sum(terms if weight is None else terms * weight, _last(terms, rank), keepdims=True)


def _error(x: Array, weight: Any, coded: Coded, largest: Array, rank: int) -> Array:
    back = xla.dequantize(*coded[:3], FLOAT32, coded.divisor, may_be_infinite=False)
    return _total(jnp.square(divide(x - back, largest)), weight, rank)


def survey(x: Array, weight: Any, count: Array, coded: Coded, rank: int) -> Survey:
    """`count` is the sum of a slice's weights."""
    x, axes = convert(x, FLOAT32), _last(x, rank)
    lo, hi = jnp.min(x, axes, keepdims=True), jnp.max(x, axes, keepdims=True)
    largest = jnp.maximum(-lo, hi)
    error = _error(x, weight, coded, largest, rank)
    mean = _total(divide(x, largest), weight, rank) / count * largest
    margin = jnp.sqrt(error if weight is None else error / weight) * largest
    inner_lo = jnp.min(x + margin, axes, keepdims=True)
    inner_hi = jnp.max(x - margin, axes, keepdims=True)
    return Survey(lo, hi, largest, error, inner_lo, inner_hi, mean)


def moments(
    x: Array, weight: Any, step: Array, offset: Any, form: Format, is_free: bool, rank: int
) -> list[Array]:
    """The sums of `r * r`, `r * k` and `k * k`, and if the offset `is_free` of `r` and `k`.

    `r` is an element's error in steps. `k` is its code, counted from the offset, or if that is free
    from the middle code.
    """
    position = convert(x, FLOAT32) / step
    position = position if offset is None else position + offset
    if form.is_integer:
        code = xla.nearest(jnp.clip(position, form.low, form.high))
    else:
        code = convert(xla.code(position, form.codes), FLOAT32)
    r = position - code
    k = code if offset is None else code - (form.middle if is_free else offset)
    return [_total(terms, weight, rank) for terms in (r * r, r * k, k * k, *[r, k] * is_free)]


def settle(
    x: Array, weight: Any, old: Coded, scale: Array, offset: Any, known: Survey, rank: int
) -> tuple[Array, Array]:
    """The codes, and whether they are those of this scale and offset, which must beat the `old`."""
    x, dtype = convert(x, FLOAT32), old.codes.dtype
    codes = xla.quantize(x, xla.whole_scale(scale, old.divisor), offset, dtype)
    error = _error(x, weight, Coded(codes, scale, offset, old.divisor), known.largest, rank)
    wins = error < known.error * _SURELY_LOWER
    chosen = jnp.where(wins, convert(codes, FLOAT32), convert(old.codes, FLOAT32))
    return convert(chosen, dtype), wins
