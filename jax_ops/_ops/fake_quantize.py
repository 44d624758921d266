"""Quantisation that a network can be trained through."""

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_ops._ops import arguments
from jax_ops._ops.arguments import FLOATS, Axes
from jax_ops._ops.quantize import quantize_as


def fake_quantize(
    x: ArrayLike,
    axis: Axes = -1,
    *,
    asymmetric: bool = False,
    dtype: DTypeLike = jnp.int8,
    group_size: int | None = None,
    implementation: str | None = None,
) -> Array:
    """`dynamic_quantize(x, ...).dequantize(x.dtype)`, with the gradient of the identity.

    `dtype` is the code type; the result has the dtype of `x`. The scale comes from the values
    themselves, so nothing is clipped and every element gets its gradient.
    """
    operator = "fake_quantize"
    array = arguments.as_array(operator, "x", x, FLOATS)
    frozen = lax.stop_gradient(array)
    coded = quantize_as(operator, frozen, axis, asymmetric, dtype, group_size, implementation)
    return _in_place_of(array, coded.dequantize(array.dtype))


@jax.custom_jvp
def _in_place_of(x: Array, result: Array) -> Array:
    """`result`, with the tangent of `x`. `x + stop_gradient(result - x)` would round twice."""
    return result


@_in_place_of.defjvp
def _in_place_of_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return _in_place_of(*primals), tangents[0]
