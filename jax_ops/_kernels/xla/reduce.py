"""The definition of max, min and absmax. Every result keeps the reduced axes."""

from collections.abc import Hashable
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._kernels.formats import working_dtype

Kind = Literal["max", "min", "absmax"]


def plain(x: Array, kind: Kind, axes: tuple[int, ...]) -> Array:
    """The reduction as `jnp` writes it. Right only where the compiler's max keeps NaN."""
    reducer = jnp.min if kind == "min" else jnp.max
    return reducer(abs(x) if kind == "absmax" else x, axes, keepdims=True)


def keeping_nan(x: Array, kind: Kind, axes: tuple[int, ...]) -> Array:
    """The reduction, right on every platform and however XLA partitions it.

    XLA:CPU before jax 0.12.1 loses one NaN among 4096 ones, and its all-reduce gives 3 for
    [NaN, 1, 2, 3] on four devices in every version. So NaN is looked for separately.
    """
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return plain(x, kind, axes)
    if kind == "absmax":
        # XLA:CPU would write all of abs(x) to memory before reducing it.
        result = jnp.maximum(abs(plain(x, "max", axes)), abs(plain(x, "min", axes)))
    else:
        result = plain(x, kind, axes)
    return jnp.where(jnp.any(x != x, axes, keepdims=True), np.array(np.nan, x.dtype), result)


def across_shards(partial: Array, kind: Kind, mesh_axes: tuple[Hashable, ...]) -> Array:
    """Combine the results of the shards in one all-reduce.

    `lax.pmax` loses NaN, so floats travel as integers of the same order, with NaN at the far end.
    """
    if not mesh_axes:
        return partial
    all_reduce = lax.pmin if kind == "min" else lax.pmax
    if partial.dtype == jnp.bool_:
        return all_reduce(partial.astype(jnp.int32), mesh_axes) != 0
    if not jnp.issubdtype(partial.dtype, jnp.floating):
        return all_reduce(partial, mesh_axes)
    wide = partial.astype(working_dtype(partial.dtype))
    limits = np.iinfo(f"int{8 * wide.dtype.itemsize}")

    def mirror_negatives(bits: Array) -> Array:
        return jnp.where(bits < 0, bits ^ limits.max, bits)

    keys = mirror_negatives(lax.bitcast_convert_type(wide, limits.dtype))
    keys = jnp.where(wide != wide, limits.min if kind == "min" else limits.max, keys)
    bits = mirror_negatives(all_reduce(keys, mesh_axes))
    return lax.bitcast_convert_type(bits, wide.dtype).astype(partial.dtype)


def tangent(x: Array, x_dot: Array, result: Array, kind: Kind, axes: tuple[int, ...]) -> Array:
    """The tangent of the reduction, which ties share equally.

    Ties are counted in float32: 70,000 of them overflow float16 and would zero the gradient.
    Tangents are picked, not multiplied by 0, because a loser's may be infinite. Where the result is
    NaN, so is the gradient of the whole slice.
    """
    wide = working_dtype(x.dtype)
    broken = result != result
    ties = ((abs(x) if kind == "absmax" else x) == result) | broken
    share = jnp.where(broken, np.nan, 1 / jnp.sum(ties.astype(wide), axes, keepdims=True))
    picked = jnp.where(ties, x_dot.astype(wide), 0)
    if kind == "absmax":
        picked = jnp.where(x < 0, -picked, picked)
    return jnp.sum(picked * share, axes, keepdims=True).astype(x.dtype)
