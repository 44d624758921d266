"""Maximum, minimum and largest magnitude over any axes."""

import functools
from collections.abc import Collection

import jax
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ops._kernels.dispatch import primitive
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.jobs.reduction import Reduction
from jax_ops._kernels.xla.reduce import Kind
from jax_ops._ops import arguments
from jax_ops._ops.arguments import FLOATS, ORDERED, Axes
from jax_ops._products.target import admit


def reduce_max(
    x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, implementation: str | None = None
) -> Array:
    """The exact maximum over `axis`: None for all axes, () for none.

    A NaN anywhere in a slice gives NaN. For bool this is "any". Ties share the gradient equally.
    """
    return _reduce("max", ORDERED, x, axis, keepdims, implementation)


def reduce_min(
    x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, implementation: str | None = None
) -> Array:
    """The exact minimum over `axis`, as `reduce_max` gives the maximum. For bool this is "all"."""
    return _reduce("min", ORDERED, x, axis, keepdims, implementation)


def reduce_absmax(
    x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, implementation: str | None = None
) -> Array:
    """`reduce_max(abs(x), axis)` for floats, without writing `abs(x)` to memory."""
    return _reduce("absmax", FLOATS, x, axis, keepdims, implementation)


def _reduce(
    kind: Kind,
    dtypes: Collection[np.dtype],
    x: ArrayLike,
    axis: Axes,
    keepdims: bool,
    implementation: str | None,
) -> Array:
    operator = f"reduce_{kind}"
    array = arguments.as_array(operator, "x", x, dtypes)
    axes = arguments.as_axes(operator, axis, array.shape)
    keepdims = arguments.as_flag(operator, "keepdims", keepdims)
    backend = arguments.as_implementation(operator, implementation)
    admit(operator, array, axes=axes)
    return _jitted(array, kind, axes, keepdims, backend)


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _jitted(
    x: Array, kind: Kind, axes: tuple[int, ...], keepdims: bool, backend: Backend | None
) -> Array:
    (result,) = primitive.bind(Reduction(kind, axes), backend, x)
    return result if keepdims else lax.squeeze(result, axes)
