"""The quantisation arithmetic, for XLA and for the inside of the row kernels.

Everything is float32 with each step rounded, and uses only what Mosaic GPU can lower.
"""

from collections.abc import Callable, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._kernels.dispatch.automatic import as_typed
from jax_ops._kernels.formats import CODES, E4M3, E5M2, E8M0, FLOAT32, Format
from jax_ops._kernels.xla.bounded import bounded
from jax_ops._kernels.xla.reduce import Kind
from jax_ops._kernels.xla.rounding import add, convert, divide, multiply, rounded, subtract

# What kind of number a slice's offset is, if it has one.
Offset = Literal["fractional", "integer"] | None
# Below this spread a row counts as zero, which keeps every multiplier and scale a normal float32.
SMALLEST_SPREAD = 2.0**-100
_MANTISSA = 23


def code(value: Array, dtype: np.dtype) -> Array:
    """Round to nearest even and saturate. Unclipped, 465 becomes NaN in float8_e4m3fn."""
    form = CODES[dtype]
    value = jnp.clip(value, form.low, form.high)
    return convert(nearest(value) if form.is_integer else value, dtype)


def nearest(value: Array) -> Array:
    return lax.round(value, lax.RoundingMethod.TO_NEAREST_EVEN)


def _f32(x: Array) -> Array:
    return convert(x, FLOAT32)


def _power_of_two(biased: Array) -> Array:
    return bounded(lax.bitcast_convert_type(biased << np.int32(_MANTISSA), FLOAT32), 0.0, np.inf)


def _in_normal_factors(scale: Array) -> tuple[Array, Array]:
    """An E8M0 scale as a product of two float32s.

    Byte 0 is a subnormal float32, which counts as zero, though 448 times it is a normal one.
    """
    byte = lax.bitcast_convert_type(scale, np.uint8).astype(np.int32)
    first = jnp.where(byte == 0, np.float32(0.5), np.float32(1))
    return jnp.where(byte == 255, np.nan, first), _power_of_two(jnp.maximum(byte, 1))


def position(x: Array, scale: Array, offset: Array | None) -> Array:
    """`x / scale + offset`: where `x` lies among the codes."""
    x = _f32(x)
    if scale.dtype == E8M0:
        first, scale = _in_normal_factors(scale)
        x = divide(x, first)
    value = divide(x, _f32(scale))
    return value if offset is None else add(value, _f32(offset))


def quantize(x: Array, scale: Array, offset: Array | None, dtype: np.dtype) -> Array:
    """The codes at the `position` of `x`. Those that have no NaN take 0 for it."""
    value = position(x, scale, offset)
    if CODES[dtype].is_integer or jnp.finfo(dtype).bits < 8:
        value = jnp.where(value != value, 0.0, value)
    return code(value, dtype)


def dequantize(
    values: Array,
    scale: Array,
    offset: Array | None,
    dtype: np.dtype,
    divisor: Array | None = None,
    may_be_infinite: bool = True,
) -> Array:
    """`(values - offset) * (scale / divisor)`, which saturates unless one of them is infinite.

    A code can stand for more than the value that it came from: -8 for float16 -65504 is -69871.
    """
    centred = _f32(values) if offset is None else subtract(_f32(values), _f32(offset))
    if scale.dtype == E8M0 and divisor is None:
        first, scale = _in_normal_factors(scale)
        centred = rounded(multiply(centred, first))
    step = whole_scale(scale, divisor)
    product = multiply(centred, step)
    limit = top = jnp.float32(min(float(jnp.finfo(own).max) for own in (dtype, FLOAT32)))
    if may_be_infinite:  # 0 times an infinity is NaN, and nothing exceeds that
        is_finite = offset is None and values.dtype != E5M2
        zero = jnp.float32(0) if is_finite else multiply(centred, jnp.float32(0))
        limit = top + lax.stop_gradient(rounded(multiply(zero, step)))
    if jnp.shape(limit) == product.shape:  # `where` broadcasts a sharding only with a shape
        limit = as_typed(limit, jax.typeof(product))
    result = _within(product, limit)
    if all(p is None or p.shape[-1:] in ((), (1,)) for p in (step, offset)):
        # One test for a whole run of codes, which a CPU kernel turns into a branch.
        result = jnp.where(abs(step) * _reach(values.dtype, offset) > top / 2, result, product)
    return convert(rounded(result), dtype)


def _within(x: Array, limit: Array) -> Array:
    """Two instructions on x86, where `jnp.clip` takes more to pass on a NaN in the limit."""
    x = jnp.where(x > limit, limit, x)
    return jnp.where(x < -limit, -limit, x)


def _reach(dtype: np.dtype, offset: Array | None) -> Array:
    """How far from the offset a finite code, or an integer of any width, can lie."""
    reach = jnp.float32(CODES[dtype].reach if dtype in CODES else 2.0**64)
    return reach if offset is None else reach + abs(_f32(offset))


def whole_scale(scale: Array, divisor: Array | None) -> Array:
    """Both levels of a scale as one float32."""
    return _f32(scale) if divisor is None else divide(_f32(scale), _f32(divisor))


def statistics(offset: Offset) -> tuple[Kind, ...]:
    """The reductions of `x` that `dynamic_quantize` takes, in order."""
    return ("min", "max") if offset else ("absmax",)


def dynamic_quantize(x: Array, stats: Sequence[Array], form: Format, offset: Offset) -> list[Array]:
    """Codes, scale and perhaps offset, from the `statistics` of each slice of `x`.

    With two levels of scales, `stats` ends with the factor of the `outer_scale`.
    """
    rule = _RULES[offset or form.scale]
    usable, value, *parameters = rule(_f32(x), form, *map(_f32, stats))
    value = jnp.where(usable, value, 0.0)
    value = bounded(nearest(value) if form.is_integer else value, form.low, form.high)
    return [convert(value, form.codes), *parameters]


# Each rule gives whether a slice can be coded, positions among the codes that round into their
# range if so, and the parameters.


def _with_float_scale(x: Array, form: Format, largest: Array) -> tuple[Array, ...]:
    usable, multiplier, scale = _scaling(largest, form.top)
    value = x * multiplier
    return usable, value if form.top == form.high else jnp.minimum(value, form.high), scale


def _with_power_of_two(x: Array, form: Format, largest: Array) -> tuple[Array, ...]:
    """The exponent is `ceil(log2(largest / top))`, in integers: a float `log2` can be one short."""
    top = np.float32(form.top).view(np.int32)
    above = lax.bitcast_convert_type(largest, np.int32) - top + np.int32(2**_MANTISSA - 1)
    byte = jnp.maximum((above >> np.int32(_MANTISSA)) + 127, 0)
    finite = largest < np.inf
    scale = lax.bitcast_convert_type(jnp.where(finite, byte, 255).astype(np.uint8), E8M0)
    return finite, x * _power_of_two(254 - byte), scale


def _with_two_levels(x: Array, form: Format, largest: Array, outer: Array) -> tuple[Array, ...]:
    """The codes use the rounded scale, so a slice's largest magnitude may saturate."""
    finite, top = largest < np.inf, CODES[E4M3].high
    relative = divide(divide(largest, jnp.float32(form.top)), outer)
    relative = bounded(jnp.where(finite, jnp.minimum(relative, top), 0.0), 0.0, top)
    scale = convert(relative, E4M3)
    step = rounded(multiply(_f32(scale), outer))
    value = jnp.clip(x * divide(jnp.float32(1), step), form.low, form.high)
    return step > 0, value, jnp.where(finite, scale, np.array(np.nan, E4M3))


def outer_scale(overall: Array, form: Format) -> tuple[Array, Array]:
    """The second level of scales, for an array with this largest finite magnitude.

    It is given as the factor that NVIDIA's rule names, and as the divisor that files store.
    """
    assert form.top
    usable, divisor, factor = _scaling(_f32(overall), form.top * CODES[E4M3].high)
    return jnp.where(usable, factor, 1.0), jnp.where(usable, divisor, 1.0)


def _with_fractional_offset(x: Array, form: Format, lo: Array, hi: Array) -> tuple[Array, ...]:
    constant = lo == hi
    lo = jnp.where(constant, jnp.minimum(lo, 0.0), lo)
    hi = jnp.where(constant, jnp.maximum(hi, 0.0), hi)
    wide, middle, (usable, multiplier, scale) = _spanning(form, lo, hi)
    pivot, anchor = jnp.where(wide, 0.0, hi), jnp.where(wide, middle, np.float32(form.high))
    value = nearest((x - pivot) * multiplier) + anchor
    return usable, value, scale, jnp.where(usable, anchor - rounded(pivot * multiplier), 0.0)


def _with_integer_offset(x: Array, form: Format, lo: Array, hi: Array) -> tuple[Array, ...]:
    lo, hi = jnp.minimum(lo, 0.0), jnp.maximum(hi, 0.0)
    wide, middle, (usable, _, scale) = _spanning(form, lo, hi)
    zero = jnp.where(wide, middle, form.low - nearest(divide(lo, scale)))
    value = jnp.minimum(nearest(divide(x, scale)) + zero, form.high)
    return usable, value, scale, jnp.where(usable, zero, 0.0)


def _spanning(form: Format, lo: Array, hi: Array) -> tuple[Array, np.float32, tuple[Array, ...]]:
    """Whether a slice is wide, the middle code, and the `_scaling` from `lo` to `hi`.

    The spread of a wide slice, as from -3e38 to 3e38, is no float32. It is coded symmetrically
    about the middle code.
    """
    steps = np.float32(form.high - form.low)
    wide, half = hi - lo == np.inf, steps // 2
    spread = jnp.where(wide, jnp.maximum(hi, -lo), hi - lo)
    return wide, np.float32(form.high - half), _scaling(spread, jnp.where(wide, half, steps))


# By the kind of offset, and without one by the dtype of the scale.
_RULES: dict[object, Callable[..., tuple[Array, ...]]] = {
    "fractional": _with_fractional_offset,
    "integer": _with_integer_offset,
    FLOAT32: _with_float_scale,
    E8M0: _with_power_of_two,
    E4M3: _with_two_levels,
}


def _scaling(spread: Array, steps: Array | float | None) -> tuple[Array, Array, Array]:
    """Whether a slice can be coded, its multiplier, and its scale."""
    finite = spread < np.inf
    usable = finite & (spread >= SMALLEST_SPREAD)
    scale = jnp.where(usable, divide(spread, jnp.float32(steps)), 0.0)
    return usable, divide(jnp.float32(steps), spread), jnp.where(finite, scale, np.nan)
