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
from jax_ops._kernels.jobs.location import Location
from jax_ops._kernels.jobs.reduction import Reduction
from jax_ops._kernels.xla.reduce import Kind
from jax_ops._ops import arguments
from jax_ops._ops.arguments import FLOATS, ORDERED, Axes
from jax_ops._products.target import admit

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
    """The exact maximum over `axis`: None for all axes, () for none.

    A NaN anywhere in a slice gives NaN. For bool this is "any". Ties share the gradient equally.
    """
    return _reduce("reduce_max", _reduction, ORDERED, x, axis, keepdims, implementation)


def reduce_min(
    x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, implementation: str | None = None
) -> Array:
    """The exact minimum over `axis`, as `reduce_max` gives the maximum. For bool this is "all"."""
    return _reduce("reduce_min", _reduction, ORDERED, x, axis, keepdims, implementation)


def reduce_absmax(
    x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, implementation: str | None = None
) -> Array:
    """`reduce_max(abs(x), axis)` for floats, without writing `abs(x)` to memory."""
    return _reduce("reduce_absmax", _reduction, FLOATS, x, axis, keepdims, implementation)


def reduce_argmax(
    x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, implementation: str | None = None
) -> Array:
    """The index of the maximum along one `axis`, or with None in the flattened array.

    As in NumPy, the first of equal elements wins, and the first NaN wins over any number.
    """
    return _reduce("reduce_argmax", _location, ORDERED, x, axis, keepdims, implementation)


def reduce_argmin(
    x: ArrayLike, axis: Axes = None, *, keepdims: bool = False, implementation: str | None = None
) -> Array:
    """The index of the minimum, as `reduce_argmax` gives that of the maximum."""
    return _reduce("reduce_argmin", _location, ORDERED, x, axis, keepdims, implementation)


def _reduction(operator: str, shape: tuple[int, ...], axis: Axes) -> Reduction:
    return Reduction(_KINDS[operator], arguments.as_axes(operator, axis, shape))


def _location(operator: str, shape: tuple[int, ...], axis: Axes) -> Location:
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
    return Location(_KINDS[operator], axes, lengths, dtype)


def _reduce(
    operator: str,
    make_job: Callable[..., Reduction | Location],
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
