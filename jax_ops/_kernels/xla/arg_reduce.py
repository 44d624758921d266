"""The definition of argmax and argmin. Every result keeps the reduced axes."""

from collections.abc import Hashable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._kernels.xla.reduce import Kind, across_shards, plain


def keys(x: Array, kind: Kind) -> Array:
    """Integers in the order of `x`, with NaN at the end that is sought and one key for both zeros.

    Floats would not do, as XLA takes subnormal numbers for zero and may lose NaN.
    """
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    limits = np.iinfo(f"int{8 * x.dtype.itemsize}")
    bits = lax.bitcast_convert_type(x, limits.dtype)
    size, infinity = bits & limits.max, np.array(np.inf, x.dtype).view(limits.dtype)
    sought = limits.min if kind == "min" else limits.max
    return jnp.where(size > infinity, sought, jnp.where(bits < 0, -size, size))


def first(found: Array, axes: Sequence[int], dtype: np.dtype) -> Array:
    """The first position over `axes`, counted as if they were one, at which `found` holds."""
    position = jnp.zeros((), dtype)
    for axis in axes:
        along = [length if i == axis else 1 for i, length in enumerate(found.shape)]
        counts = lax.broadcasted_iota(dtype, along, axis)
        position = counts if axis == axes[0] else position * found.shape[axis] + counts
    return jnp.where(found, position, np.iinfo(dtype).max).min(tuple(axes), keepdims=True)


def locate(x: Array, kind: Kind, axes: tuple[int, ...], dtype: np.dtype) -> Array:
    ordered = keys(x, kind)
    return first(ordered == plain(ordered, kind, axes), axes, dtype)


def among_shards(best: Array, index: Array, kind: Kind, mesh_axes: tuple[Hashable, ...]) -> Array:
    """The first index of the best element, from each shard's best and its index in the whole."""
    ordered = keys(best, kind)
    wins = ordered == across_shards(ordered, kind, mesh_axes)
    return lax.pmin(jnp.where(wins, index, np.iinfo(index.dtype).max), mesh_axes)
