"""The definition of max, min and absmax. Every result keeps the reduced axes."""

import math
from collections.abc import Hashable
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._kernels.formats import working_dtype
from jax_ops._kernels.xla.collapse import collapse, kept_shape

# The lanes of a first reduction, for long and for shorter runs, and the most that it may reduce.
_LANES, _MOST_FUSED = (16, 8), 32
# Rows that are longer than this lie in other pages, and memory serves only so many at once.
_NEAR, _STREAMS = 256, 16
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


def _integers(dtype: np.dtype) -> np.iinfo:
    return np.iinfo(f"int{8 * dtype.itemsize}")


def _mirrored(bits: Array) -> Array:
    """Negative floats grow as their bits fall, and these as they rise."""
    limits = _integers(bits.dtype)
    return bits ^ ((bits >> limits.dtype.type(limits.bits - 1)) & limits.dtype.type(limits.max))


def _nans(dtype: np.dtype) -> np.integer:
    """How many there are of each sign."""
    return _integers(dtype).dtype.type(2 ** jnp.finfo(dtype).nmant - 1)


def _keys(x: Array, kind: Kind) -> Array:
    """Integers whose maximum is the reduction, as in `cpu/src/simd_orders.h`. NaN is largest."""
    limits = _integers(x.dtype)
    bits = lax.bitcast_convert_type(x, limits.dtype)
    if kind == "absmax":
        return bits & limits.dtype.type(limits.max)
    return (~_mirrored(bits) if kind == "min" else _mirrored(bits)) - _nans(x.dtype)


def _from_keys(keys: Array, kind: Kind, dtype: np.dtype) -> Array:
    if kind != "absmax":
        keys += _nans(dtype)
        keys = _mirrored(~keys if kind == "min" else keys)
    return lax.bitcast_convert_type(keys, dtype)


def in_one_pass(x: Array, kind: Kind, axes: tuple[int, ...]) -> Array:
    """`keeping_nan` of floats for XLA:CPU, on one device and a known shape.

    XLA:CPU stores the operand of any reduction of over 32 elements. So a first one takes no more
    than that, with neighbours in memory in the lanes of a vector, and makes the keys as it goes.
    """
    lengths = collapse(x.shape, axes)
    reduced = tuple(range(1, len(lengths), 2))
    at = max(reduced, key=lambda axis: (min(lengths[axis], _MOST_FUSED), axis))
    outer, length, inner = math.prod(lengths[:at]), lengths[at], math.prod(lengths[at + 1 :])
    lanes = -(-next((n for n in _LANES if length * inner >= n * n), 1) // inner)
    runs = -(-length // (lanes * (_MOST_FUSED if inner <= _NEAR else _STREAMS)))
    run = length // (runs * lanes)
    head, rest = jnp.split(x.reshape(outer, length, inner), [runs * run * lanes], 1)

    def finish(keys: Array) -> Array:
        return keys.reshape(*lengths[:at], -1, *lengths[at + 1 :]).max(reduced)

    keys = _keys(head.reshape(outer, runs, run, lanes * inner), kind).max(2)
    keys = finish(lax.optimization_barrier(keys))  # or XLA would merge the two reductions again
    keys = jnp.maximum(keys, finish(_keys(rest, kind))) if rest.size else keys
    return _from_keys(keys, kind, x.dtype).reshape(kept_shape(x.shape, axes))


def across_shards(partial: Array, kind: Kind, mesh_axes: tuple[Hashable, ...]) -> Array:
    """Combine the results of the shards in one all-reduce.

    `lax.pmax` loses NaN, so floats travel as integer keys.
    """
    if not mesh_axes:
        return partial
    all_reduce = lax.pmin if kind == "min" else lax.pmax
    if partial.dtype == jnp.bool_:
        return all_reduce(partial.astype(jnp.int32), mesh_axes) != 0
    if not jnp.issubdtype(partial.dtype, jnp.floating):
        return all_reduce(partial, mesh_axes)
    wide = partial.astype(working_dtype(partial.dtype))
    keys = lax.pmax(_keys(wide, kind), mesh_axes)
    return _from_keys(keys, kind, wide.dtype).astype(partial.dtype)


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
