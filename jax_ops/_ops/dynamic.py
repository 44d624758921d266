"""Quantisation with scales that come from the values."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_ops._kernels.dispatch import primitive
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.jobs.quantization import Quantization
from jax_ops._kernels.jobs.reduction import Reduction
from jax_ops._kernels.xla import quantize as xla
from jax_ops._ops import arguments
from jax_ops._ops.arguments import FLOATS, Axes
from jax_ops._ops.fuse import fuse
from jax_ops._ops.groups import Grouping
from jax_ops._ops.quantized_array import QuantizedArray
from jax_ops._ops.scheme import Scheme, as_format, as_offset, as_scheme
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

    >>> q = dynamic_quantize(jnp.array([[254.0, -20], [1, 127]]))
    >>> q.values.tolist(), q.scale.tolist()
    ([[127, -10], [1, 127]], [[2.0], [1.0]])
    """
    operator = "dynamic_quantize"
    array = arguments.as_array(operator, "x", x, FLOATS)
    form = as_format(operator, dtype)
    offset = as_offset(operator, form, asymmetric, integer_offset)
    scheme = as_scheme(operator, array, axis, form, offset, group_size)
    backend = arguments.as_implementation(operator, implementation)
    admit_scheme(array, scheme)
    return quantized(array, scheme, backend)


def admit_scheme(x: Array, scheme: Scheme) -> None:
    sizes = scheme.sizes
    admit(
        "dynamic_quantize",
        x,
        axes=scheme.axes,
        asymmetric=bool(scheme.offset),
        dtype=str(scheme.form),
        group_size=sizes[0] if sizes and len(sizes) == 1 else sizes,
        integer_offset=scheme.offset == "integer",
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def quantized(x: Array, scheme: Scheme, backend: Backend | None) -> QuantizedArray:
    grouping, divisor, (codes, *parameters) = _run(x, scheme, backend, False)
    return QuantizedArray(
        grouping.join(codes),
        *map(grouping.apart, parameters),
        group_size=scheme.blocks(x.shape) if scheme.sizes else None,
        divisor=divisor,
    )


@functools.partial(jax.jit, static_argnums=(1, 2))
def round_trip(x: Array, scheme: Scheme, backend: Backend | None) -> Array:
    grouping, _, (result,) = _run(x, scheme, backend, True)
    return grouping.join(result)


def _run(
    x: Array, scheme: Scheme, backend: Backend | None, back: bool
) -> tuple[Grouping, Array | None, list[Array]]:
    """The groups, the divisor if the format has one, and the job's results."""
    blocks = scheme.blocks(x.shape)
    grouping = Grouping.of(x.shape, blocks)
    axes = tuple(grouping.within(axis) for axis in scheme.axes if blocks[axis] != 1)
    divisor, operands = None, [grouping.split(x)]
    if scheme.form.has_two_levels:
        factor, divisor = xla.outer_scale(
            _largest_finite(lax.stop_gradient(x), backend), scheme.form
        )
        operands += map(grouping.beside, (factor, divisor))
    job = Quantization(axes, scheme.form, scheme.offset, back)
    return grouping, divisor, primitive.bind(job, backend, *operands)


def _largest_finite(x: Array, backend: Backend | None) -> Array:
    """So that a NaN or an infinity spoils only its own group."""
    if x.size == 0:
        return jnp.zeros((1,) * x.ndim, x.dtype)
    of_rows = _fused(backend)(x)
    return primitive.bind(Reduction("max", tuple(range(x.ndim))), backend, of_rows)[0]


@functools.cache
def _fused(backend: Backend | None) -> Callable[[Array], Array]:
    return fuse(largest_finite_magnitude, implementation=backend)


def largest_finite_magnitude(x: Array) -> Array:
    """Of each row, found among the bits: in 16-bit integers a vector takes twice as many."""
    integers = np.dtype(f"int{8 * x.dtype.itemsize}")
    bits = lax.bitcast_convert_type(x, integers) & integers.type(np.iinfo(integers).max)
    finite = jnp.where(bits < np.array(np.inf, x.dtype).view(integers), bits, 0)
    return lax.bitcast_convert_type(finite.max(-1, keepdims=True), x.dtype)
