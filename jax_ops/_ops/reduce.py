"""Maximum, minimum and largest magnitude over any axes, and where the first two lie."""

import functools
import math
from collections.abc import Callable, Collection

import jax
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_ops._errors import ArgumentError, NarrowingError
from jax_ops._kernels.dispatch import primitive
from jax_ops._kernels.dispatch.job import Backend, Job
from jax_ops._kernels.jobs.arg_reduction import ArgReduction
from jax_ops._kernels.jobs.reduction import Reduction
from jax_ops._kernels.xla.reduce import Kind
from jax_ops._ops import arguments
from jax_ops._ops.arguments import FLOATS, ORDERED, Axes
from jax_ops._record import admit

_KINDS: dict[str, Kind] = {
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_absmax": "absmax",
    "reduce_argmax": "max",
    "reduce_argmin": "min",
}


def reduce_max(
    x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, implementation: str | None = None
) -> Array:
    """The exact maximum. A NaN anywhere in a slice gives NaN, and ties share the gradient equally.

    Args:
        x: Floats, integers, or bool, for which this is "any".
        axis: One axis or several; None for all, and () for none.
        keepdims: Whether the reduced axes stay, with length 1.
        implementation: "xla", "native" or "pallas", or None for the fastest that is known.

    >>> reduce_max(jnp.array([[1.0, 3], [jnp.nan, 2]]), axis=1).tolist()
    [3.0, nan]
    """
    return _reduce("reduce_max", _reduction, ORDERED, x, axis, keepdims, implementation)


def reduce_min(
    x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, implementation: str | None = None
) -> Array:
    """The exact minimum, as `reduce_max` gives the maximum.

    Args:
        x: Floats, integers, or bool, for which this is "all".
        axis: One axis or several; None for all, and () for none.
        keepdims: Whether the reduced axes stay, with length 1.
        implementation: "xla", "native" or "pallas", or None for the fastest that is known.

    >>> reduce_min(jnp.array([[1, 3], [0, 4]]), axis=0).tolist()
    [0, 3]
    """
    return _reduce("reduce_min", _reduction, ORDERED, x, axis, keepdims, implementation)


def reduce_absmax(
    x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, implementation: str | None = None
) -> Array:
    """`reduce_max(abs(x), axis)`, without writing `abs(x)` to memory.

    Args:
        x: Floats.
        axis: One axis or several; None for all, and () for none.
        keepdims: Whether the reduced axes stay, with length 1.
        implementation: "xla", "native" or "pallas", or None for the fastest that is known.

    >>> reduce_absmax(jnp.array([1.0, -3])).item()
    3.0
    """
    return _reduce("reduce_absmax", _reduction, FLOATS, x, axis, keepdims, implementation)


def reduce_argmax(
    x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, implementation: str | None = None
) -> Array:
    """The index of the maximum. As in NumPy, the first NaN wins, or else the first of equals.

    Args:
        x: Floats, integers or bool.
        axis: One axis, or None for an index into the flattened array.
        keepdims: Whether the reduced axes stay, with length 1.
        implementation: "xla", "native" or "pallas", or None for the fastest that is known.

    >>> reduce_argmax(jnp.array([[1, 3, 3], [5, 2, 0]]), axis=1).tolist()
    [1, 0]
    """
    return _reduce("reduce_argmax", _arg_reduction, ORDERED, x, axis, keepdims, implementation)


def reduce_argmin(
    x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, implementation: str | None = None
) -> Array:
    """The index of the minimum, as `reduce_argmax` gives that of the maximum.

    Args:
        x: Floats, integers or bool.
        axis: One axis, or None for an index into the flattened array.
        keepdims: Whether the reduced axes stay, with length 1.
        implementation: "xla", "native" or "pallas", or None for the fastest that is known.

    >>> reduce_argmin(jnp.array([[1, 3], [0, 2]])).item()
    2
    """
    return _reduce("reduce_argmin", _arg_reduction, ORDERED, x, axis, keepdims, implementation)


def _reduction(operator: str, shape: tuple[int, ...], axis: Axes) -> Reduction:
    return Reduction(_KINDS[operator], arguments.as_axes(operator, axis, shape))


def _arg_reduction(operator: str, shape: tuple[int, ...], axis: Axes) -> ArgReduction:
    axes = arguments.as_axes(operator, axis, shape)
    if axis is not None and len(axes) != 1:
        raise ArgumentError(f"{operator}: axis must be one axis or None, but got {axis!r}.")
    lengths, dtype = tuple(shape[i] for i in axes), jax.dtypes.canonicalize_dtype(int)
    count = math.prod(lengths)
    if not jax.export.is_symbolic_dim(count) and count > np.iinfo(dtype).max:
        raise NarrowingError(
            f"{operator}: int32 cannot count {count:,} elements, and JAX's 64-bit mode is off. "
            "Call it inside `with jax.enable_x64(True):`."
        )
    return ArgReduction(_KINDS[operator], axes, lengths, dtype)


def _reduce(
    operator: str,
    make_job: Callable[..., Reduction | ArgReduction],
    dtypes: Collection[np.dtype],
    x: ArrayLike,
    axis: Axes,
    keepdims: bool,
    implementation: str | None,
) -> Array:
    array = arguments.as_array(operator, "x", x, dtypes)
    job = make_job(operator, array.shape, axis)
    keepdims = arguments.as_flag(operator, "keepdims", keepdims)
    backend = arguments.as_implementation(operator, implementation)
    admit(operator, array, axes=job.axes)
    return _jitted(array, job, keepdims, backend)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _jitted(x: Array, job: Job, keepdims: bool, backend: Backend | None) -> Array:
    (result,) = primitive.bind(job, backend, x)
    return result if keepdims else lax.squeeze(result, job.reduced_axes(x.ndim))
