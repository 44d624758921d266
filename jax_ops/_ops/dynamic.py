"""Quantisation with scales that come from the values."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_ops._errors import ArgumentError
from jax_ops._kernels.dispatch import primitive
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.jobs.quantization import Quantization
from jax_ops._kernels.jobs.reduction import Reduction
from jax_ops._kernels.jobs.short_groups import ShortQuantization
from jax_ops._kernels.xla import quantize as xla
from jax_ops._kernels.xla.groups import Grouping
from jax_ops._kernels.xla.least_squares import Coded
from jax_ops._ops import arguments, search
from jax_ops._ops.arguments import FLOATS, Axes
from jax_ops._ops.fused_once import fused_once
from jax_ops._ops.quantized_array import QuantizedArray
from jax_ops._ops.scheme import Scheme, as_format, as_method, as_offset, as_scale_dtype, as_scheme
from jax_ops._record import admit


def dynamic_quantize(
    x: ArrayLike,
    axis: Axes = -1,
    *,
    asymmetric: bool = False,
    dtype: DTypeLike = jnp.int8,
    group_size: Axes = None,
    implementation: str | None = None,
    integer_offset: bool = False,
    method: str = "range",
    scale_dtype: DTypeLike | None = None,
) -> QuantizedArray:
    """Quantise each slice with a scale taken from its own values, in float32.

    A slice with NaN or an infinity gets a NaN scale.

    Args:
        x: Floats.
        axis: The axis or axes whose values share a scale, or None for one scale in all.
        asymmetric: Whether each slice also gets an offset. Unsigned codes need one, and float codes
            take none.
        dtype: A code type of 8 or 4 bits, or "mxfp8", "mxfp4" or "nvfp4", which have groups and
            scales of their own.
        group_size: One length, or one for each of the axes, to split them into groups with a scale
            each. The last group may be short.
        implementation: "xla", "native" or "pallas", or None for the fastest that is known.
        integer_offset: Whether the offset is a code, so that 0 comes back exactly.
        method: "range" spans each slice's extremes. "mse" searches for the scale, of either sign,
            and the offset with the least squared error.
        scale_dtype: float16 or bfloat16 in place of float32, for the scales and any fractional
            offsets. The codes are made with the rounded ones.

    >>> q = dynamic_quantize(jnp.array([[254.0, -20], [1, 127]]))
    >>> q.values.tolist(), q.scale.tolist()
    ([[127, -10], [1, 127]], [[2.0], [1.0]])
    """
    operator = "dynamic_quantize"
    array = arguments.as_array(operator, "x", x, FLOATS)
    scheme = as_options(
        operator,
        array,
        axis,
        asymmetric=asymmetric,
        dtype=dtype,
        group_size=group_size,
        integer_offset=integer_offset,
        method=method,
        scale_dtype=scale_dtype,
    )
    backend = arguments.as_implementation(operator, implementation)
    admit_scheme(array, scheme)
    return quantized(array, scheme, backend)


def as_options(
    operator: str,
    x: Any,
    /,
    axis: Any = -1,
    *,
    asymmetric: Any = False,
    dtype: Any = jnp.int8,
    group_size: Any = None,
    integer_offset: Any = False,
    method: Any = "range",
    scale_dtype: Any = None,
    **unknown: Any,
) -> Scheme:
    """The options of `dynamic_quantize` but `implementation`, checked for the array `x`."""
    if unknown:
        raise ArgumentError(
            f"{operator}: unknown option {', '.join(map(repr, unknown))}; the options are those of "
            "dynamic_quantize."
        )
    form = as_format(operator, dtype)
    offset = as_offset(operator, form, asymmetric, integer_offset)
    return as_scheme(operator, x, axis, form, offset, group_size)._replace(
        method=as_method(operator, method), scale_dtype=as_scale_dtype(operator, form, scale_dtype)
    )


def admit_scheme(x: Array, scheme: Scheme) -> None:
    sizes = scheme.sizes
    chosen: dict[str, Any] = {"method": scheme.method, "scale_dtype": scheme.scale_dtype}
    admit(
        "dynamic_quantize",
        x,
        axes=scheme.axes,
        asymmetric=bool(scheme.offset),
        dtype=str(scheme.form),
        group_size=sizes[0] if sizes and len(sizes) == 1 else sizes,
        integer_offset=scheme.offset == "integer",
        **{name: own for name, own in chosen.items() if own != Scheme._field_defaults[name]},
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def quantized(
    x: Array, scheme: Scheme, backend: Backend | None, importance: Array | None = None
) -> QuantizedArray:
    """Under "mse", `importance` weights each element's squared error.

    It is float32, not negative, and of the rank of `x`, against which it broadcasts.
    """
    grouping, (codes, scale, offset, divisor) = _coded(x, scheme, backend, importance)
    return QuantizedArray(
        grouping.join(codes),
        grouping.apart(scale),
        None if offset is None else grouping.apart(offset).astype(scheme.offset_dtype),
        group_size=scheme.blocks(x.shape) if scheme.sizes else None,
        divisor=None if divisor is None else grouping.apart(divisor),
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def round_trip(x: Array, scheme: Scheme, backend: Backend | None) -> Array:
    if scheme.method == "range":
        grouping, job, operands = _job(x, scheme, backend, True)
        return grouping.join(primitive.bind(job, backend, *operands)[0])
    grouping, (codes, scale, offset, divisor) = _coded(x, scheme, backend, None)
    back = fused_once(xla.dequantize, backend, 3)
    return grouping.join(back(codes, scale, offset, x.dtype, divisor))


def _coded(
    x: Array, scheme: Scheme, backend: Backend | None, importance: Array | None
) -> tuple[Grouping, Coded]:
    grouping, job, operands = _job(x, scheme, backend, False)
    codes, scale, *offset = primitive.bind(job, backend, *operands)
    split, *outer = operands
    coded = Coded(codes, scale, offset[0] if offset else None, outer[1] if outer else None)
    if scheme.method == "mse":
        assert isinstance(job, Quantization)
        weight = grouping.weights(lax.stop_gradient(importance))
        coded = search.improve(split, weight, coded, job.axes, job.form, job.offset, backend)
    return grouping, coded


def _job(
    x: Array, scheme: Scheme, backend: Backend | None, back: bool
) -> tuple[Grouping, Quantization | ShortQuantization, list[Array]]:
    """The groups that are split off, the job that spans the ranges, and its operands.

    A search needs all groups split, and takes so long that a padded copy is little beside it.
    """
    blocks = scheme.blocks(x.shape)
    every = Grouping.of(x.shape, blocks)
    grouping, short = every.in_two() if scheme.method == "range" else (every, ())
    axes = tuple(grouping.within(axis) for axis in scheme.axes if blocks[axis] != 1)
    operands = [grouping.split(x)]
    if scheme.form.has_two_levels:
        outer = xla.outer_scale(_largest_finite(lax.stop_gradient(x), backend), scheme.form)
        operands += map(grouping.beside, outer)
    job = Quantization(axes, scheme.form, scheme.offset, back, scheme.scale_dtype)
    return grouping, ShortQuantization(short, job) if any(short) else job, operands


def _largest_finite(x: Array, backend: Backend | None) -> Array:
    """So that a NaN or an infinity spoils only its own group."""
    if x.size == 0:
        return jnp.zeros((1,) * x.ndim, x.dtype)
    of_rows = fused_once(largest_finite_magnitude, backend)(x)
    return primitive.bind(Reduction("max", tuple(range(x.ndim))), backend, of_rows)[0]


def largest_finite_magnitude(x: Array) -> Array:
    """Of each row, found among the bits: in 16-bit integers a vector takes twice as many."""
    integers = np.dtype(f"int{8 * x.dtype.itemsize}")
    bits = lax.bitcast_convert_type(x, integers) & integers.type(np.iinfo(integers).max)
    finite = jnp.where(bits < np.array(np.inf, x.dtype).view(integers), bits, 0)
    return lax.bitcast_convert_type(finite.max(-1, keepdims=True), x.dtype)
