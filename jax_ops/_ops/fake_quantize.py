"""Quantisation that a network can be trained through."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.typing import ArrayLike, DTypeLike

from jax_ops._errors import ArgumentError, ShapeError
from jax_ops._kernels.formats import FLOAT32, Format
from jax_ops._kernels.xla import quantize as xla
from jax_ops._kernels.xla.groups import count
from jax_ops._ops import arguments, dynamic, quantize
from jax_ops._ops.arguments import FLOATS, Axes
from jax_ops._ops.fused_once import fused_once
from jax_ops._ops.in_groups import in_groups
from jax_ops._ops.scheme import (
    Scheme,
    as_format,
    as_groups,
    as_method,
    as_offset,
    as_scale_dtype,
    as_scheme,
)
from jax_ops._record import admit

_NAME = "fake_quantize"


def fake_quantize(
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
    scale: ArrayLike | None = None,
    offset: ArrayLike | None = None,
) -> Array:
    """The round trip through codes, in the dtype of `x`, with a gradient to train by.

    Without `scale` it is `dynamic_quantize(x, ...).dequantize(x.dtype)`, with the gradient of the
    identity. With `scale` it is the round trip through `quantize`, and `x` has gradient 1 where its
    code lies in the range and 0 where it saturates.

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
        scale: A given step, which gets the learned-step gradient. It broadcasts against `x`, or
            with `group_size` against its groups.
        offset: A given offset, likewise. `integer_offset` rounds it first.

    >>> total = lambda x: fake_quantize(x, dtype="int4", scale=0.5).sum()
    >>> value, gradient = jax.value_and_grad(total)(jnp.array([0.4, 9]))
    >>> value.item(), gradient.tolist()
    (4.0, [1.0, 0.0])
    """
    array = arguments.as_array(_NAME, "x", x, FLOATS)
    form = as_format(_NAME, dtype)
    kind = as_offset(_NAME, form, asymmetric, integer_offset)
    backend = arguments.as_implementation(_NAME, implementation)
    chosen: dict[str, Any] = {
        "method": as_method(_NAME, method),
        "scale_dtype": as_scale_dtype(_NAME, form, scale_dtype),
    }
    if scale is None:
        if offset is not None:
            raise ArgumentError(f"{_NAME}: an offset needs a scale. Pass both, or neither.")
        scheme = as_scheme(_NAME, array, axis, form, kind, group_size)._replace(**chosen)
        dynamic.admit_scheme(array, scheme)
        return _in_place_of(array, dynamic.round_trip(lax.stop_gradient(array), scheme, backend))

    if form.block:
        raise ArgumentError(
            f"{_NAME}: {form} makes its own scales. With a scale, pass dtype='{form.codes}'."
        )
    if chosen["method"] != "range" or scale_dtype is not None:
        raise ArgumentError(
            f"{_NAME}: method and scale_dtype say how to make a scale, but one is given. Leave "
            "them out, or the scale."
        )
    if kind and offset is None:
        raise ArgumentError(f"{_NAME}: with a scale, asymmetric or integer_offset needs an offset.")
    by_default = isinstance(axis, int) and axis == -1 and group_size is None
    axes, sizes = ((), None) if by_default else as_groups(_NAME, array, axis, group_size, form)
    blocks = Scheme(axes, form, kind, sizes).blocks(array.shape)
    parameters = _parameters(array, blocks, scale, offset)
    admit("quantize", array, *parameters, dtype=form.codes, group_size=sizes)
    fused = fused_once(round_trip, backend, 3, 4, 5, 6)
    return fused(array, *parameters, form, tuple(blocks), kind == "integer", backend is None)


def _parameters(x: Array, blocks: list[int], scale: Any, offset: Any) -> tuple[Any, Any]:
    shape = tuple(
        n if size == 1 else count(n, size) for n, size in zip(x.shape, blocks, strict=True)
    )
    try:
        return quantize.as_parameters(_NAME, jax.ShapeDtypeStruct(shape, x.dtype), scale, offset)
    except ShapeError as error:
        if shape == x.shape:
            raise
        raise ShapeError(
            f"{error} That shape has one place for each slice or group of x, which is {x.shape}."
        ) from None


@jax.custom_jvp
def _in_place_of(x: Array, result: Array) -> Array:
    """`result`, with the tangent of `x`. `x + stop_gradient(result - x)` would round twice."""
    return result


@_in_place_of.defjvp
def _in_place_of_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return _in_place_of(*primals), tangents[0]


def round_trip(
    x: Array,
    scale: Array,
    offset: Any,
    form: Format,
    blocks: tuple[int, ...],
    to_code: bool,
    wants_kernel: bool,
) -> Array:
    scale, offset = jax.tree.map(lambda own: own.astype(FLOAT32), (scale, offset))
    if to_code:
        code = jnp.clip(xla.nearest(lax.stop_gradient(offset)), form.low, form.high)
        offset = _in_place_of(offset, code)
    return in_groups(_NAME, _learned_step, (form,), x, (scale, offset), blocks, wants_kernel)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _learned_step(form: Format, x: Array, scale: Array, offset: Array | None) -> Array:
    return xla.dequantize(xla.quantize(x, scale, offset, form.codes), scale, offset, x.dtype)


@functools.partial(_learned_step.defjvp, symbolic_zeros=True)
def _learned_step_jvp(form: Format, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """The derivative if rounding had gradient 1, and saturating 0.

    An integer code saturates once it is rounded, as in torch. A NaN counts as inside the range, so
    that it shows in the scale's gradient.
    """
    x, scale, offset = lax.stop_gradient(primals)
    x_dot, scale_dot, offset_dot = (None if type(t) is SymbolicZero else t for t in tangents)
    position = xla.position(x, scale, offset)
    landing = xla.nearest(position) if form.is_integer else position
    outside = (landing < form.low) | (landing > form.high)
    terms = []
    if x_dot is not None:
        terms.append(jnp.where(outside, 0.0, x_dot.astype(FLOAT32)))
    if scale_dot is not None:
        code = xla.quantize(x, scale, offset, form.codes).astype(FLOAT32)
        terms.append(
            (code - jnp.where(outside, 0.0 if offset is None else offset, position)) * scale_dot
        )
    if offset_dot is not None:
        terms.append(jnp.where(outside, -scale, 0.0) * offset_dot)
    tangent = functools.reduce(jnp.add, terms) if terms else jnp.zeros_like(position)
    return _learned_step(form, *primals), tangent.astype(x.dtype)
