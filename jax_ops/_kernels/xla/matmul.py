"""The product of two quantised matrices: integer sums in int32, rescaled in float32.

The contraction is cut into chunks, within which every scale and offset is constant and no sum can
overflow. Weights with a scale for each column make one chunk, and so one `dot` on their own buffer.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._kernels.formats import FORMATS
from jax_ops._kernels.xla.rounding import rounded


class Coded(NamedTuple):
    """`(values - offset) * scale`, with the shapes that `QuantizedArray` allows."""

    values: Array
    scale: Array
    offset: Array | None


def product(x: Coded, w: Coded, shards: int) -> Array:
    """[..., K] by [K, N], in float32. K may be split over as many as `shards` devices."""
    x, w = _per_line(x, x.values.ndim - 1), _per_line(w, 0)
    groups = math.lcm(x.scale.shape[-1], w.scale.shape[0])
    group_size = w.values.shape[0] // groups
    pieces = 1
    while math.ceil(group_size / pieces) > _longest_sum(x, w):
        pieces *= 2
    if groups * pieces == 1:
        return _chunk_product(x, w, np.int32(group_size))

    length = math.ceil(group_size / pieces)
    counts = np.clip(group_size - length * np.arange(pieces), 0, length).astype(np.int32)
    chunks = (
        _chunks(x, x.values.ndim - 1, groups, pieces, length),
        _chunks(w, 0, groups, pieces, length),
        jnp.tile(counts, groups),
    )
    return _sum_of_chunks(chunks, groups * pieces, math.gcd(groups * pieces, shards))


def dot(x: Array, w: Array, dtype: Any, sharding: Any = None) -> Array:
    """[..., K] by [K, N], summed in `dtype`. A GPU must not shorten the floats or their sums."""
    precision = None if jnp.issubdtype(dtype, jnp.integer) else lax.Precision.HIGHEST
    axes = ((x.ndim - 1,), (0,)), ((), ())
    return lax.dot_general(x, w, axes, precision, dtype, out_sharding=sharding)


def _is_integer(operand: Coded) -> bool:
    return jnp.issubdtype(operand.values.dtype, jnp.integer)


def _stretch(parameter: Array, axis: int, length: int) -> Array:
    have = parameter.shape[axis]
    return parameter if have == length else jnp.repeat(parameter, length // have, axis)


def _per_line(operand: Coded, contracted: int) -> Coded:
    """`operand` with float32 parameters that broadcast along every axis but the contracted one."""

    def spread(parameter: Array) -> Array:
        for axis, length in enumerate(operand.values.shape):
            if axis != contracted and parameter.shape[axis] != 1:
                parameter = _stretch(parameter, axis, length)
        return parameter.astype(jnp.float32)

    values, scale, offset = operand
    if offset is None and values.dtype == jnp.uint8:
        offset = jnp.zeros_like(scale)
    return Coded(values, *jax.tree.map(spread, (scale, offset)))


def _longest_sum(x: Coded, w: Coded) -> float:
    """How many products of centred codes int32 always holds: 131,071 with no offsets."""
    if not (_is_integer(x) and _is_integer(w)):
        return math.inf
    return (2**31 - 1) // math.prod(128 if side.offset is None else 255 for side in (x, w))


def _chunks(operand: Coded, axis: int, groups: int, pieces: int, length: int) -> Coded:
    """The chunks of `operand` along a new first axis.

    A group's last piece is filled up with the code that `_split` turns into 0.
    """

    def cut(array: Array, parts: int) -> Array:
        shape = array.shape
        return array.reshape(*shape[:axis], parts, shape[axis] // parts, *shape[axis + 1 :])

    shape = operand.values.shape
    values = cut(operand.values, groups)
    padding = [(0, 0)] * values.ndim
    padding[axis + 1] = (0, pieces * length - values.shape[axis + 1])
    values = jnp.pad(values, padding, constant_values=128 if values.dtype == jnp.uint8 else 0)
    count = groups * pieces
    values = values.reshape(*shape[:axis], count, length, *shape[axis + 1 :])
    parameters = jax.tree.map(lambda p: cut(_stretch(p, axis, count), count), operand[1:])
    return jax.tree.map(lambda array: jnp.moveaxis(array, axis, 0), Coded(values, *parameters))


def _sum_of_chunks(chunks: Any, count: int, lanes: int) -> Array:
    """Add up the chunks' products, one at a time in each of `lanes` runs of neighbours.

    All at once they would take `count` times the memory of the result. A loop along a sharded axis
    would gather it, so each device that may hold a part of the contraction gets a lane.
    """
    steps = count // lanes
    chunks = jax.tree.map(lambda array: array.reshape(lanes, steps, *array.shape[1:]), chunks)

    def products(step: Any) -> Array:
        picked = jax.tree.map(lambda array: lax.dynamic_index_in_dim(array, step, 1, False), chunks)
        if lanes == 1:
            return _chunk_product(*jax.tree.map(lambda array: array[0], picked))[None]
        return jax.vmap(_chunk_product)(*picked)

    # Only the type of the first product is used: inside shard_map it names the varying axes.
    start = jnp.zeros_like(products(0))
    totals, _ = lax.scan(
        lambda total, step: (total + products(step), None), start, np.arange(steps, dtype=np.int32)
    )
    return totals.sum(0)


def _chunk_product(x: Coded, w: Coded, count: Any) -> Array:
    """The product of one chunk, whose first `count` positions are no padding."""
    if _is_integer(x) and _is_integer(w):
        total = _integer_sums(x, w, count)
    elif any(_is_integer(side) or side.offset is not None for side in (x, w)):
        total = dot(_centred(x), _centred(w), jnp.float32)
    else:
        total = dot(x.values, w.values, jnp.float32)
    return _rescale(total, x.scale, _as_row(w.scale, total))


def _as_row(row: Array, like: Array) -> Array:
    """[1, N] with the rank of `like`."""
    return row.reshape(*[1] * (like.ndim - 1), row.shape[-1])


def _centred(operand: Coded) -> Array:
    values = operand.values.astype(jnp.float32)
    return values if operand.offset is None else values - operand.offset


def _rescale(total: Array, first: Array, second: Array) -> Array:
    """`total * first * second`, the smaller scale first.

    Any fixed order leaves float32's range for some results that lie inside it: 1e36 by 1e-30
    overflows from left to right, and the product of the scales is flushed for 1e-18 by 1e-18.
    """
    ordered = abs(first) < abs(second)
    smaller, larger = jnp.where(ordered, first, second), jnp.where(ordered, second, first)
    return rounded(rounded(total * smaller) * larger)


def _split(operand: Coded) -> tuple[Array, Any, Any]:
    """int8 codes, the code nearest to the offset, and the rest of the offset.

    uint8 is shifted, because XLA:CPU widens a whole uint8 operand to int32 before a dot.
    """
    values, _, offset = operand
    if offset is None:
        return values, None, None
    low, high = FORMATS[values.dtype].low, FORMATS[values.dtype].high
    nearest = jnp.clip(jnp.round(lax.stop_gradient(offset)), low, high)
    if values.dtype == jnp.uint8:
        values = lax.bitcast_convert_type(values ^ np.uint8(128), jnp.int8)
    return values, (nearest - (low + 128)).astype(jnp.int32), offset - nearest


def _integer_sums(x: Coded, w: Coded, count: Any) -> Array:
    """The sums of `(x.values - x.offset) * (w.values - w.offset)`, in float32.

    Multiplied out in float32, the terms cancel: a sparse row of ReLU outputs has nearly every code
    at its offset, -128. So the whole part of each offset is taken off in int32, where wrapping on
    the way is harmless. No term that remains exceeds the true products by more than a factor of 4.
    """
    a, a_zero, a_rest = _split(x)
    b, b_zero, b_rest = _split(w)
    exact = _integer_dot(a, b)
    corrections = []
    if w.offset is not None:
        b_zero, b_rest = _as_row(b_zero, exact), _as_row(b_rest, exact)
        row_sums = a.sum(-1, jnp.int32, keepdims=True)
        if x.offset is not None:
            row_sums -= count * a_zero
        exact -= row_sums * b_zero
        corrections.append(rounded(row_sums.astype(jnp.float32) * b_rest))
    if x.offset is not None:
        column_sums = _as_row(_column_sums(b), exact)
        exact -= a_zero * column_sums
        if w.offset is None:
            columns = column_sums.astype(jnp.float32)
        else:
            whole = (column_sums - count * b_zero).astype(jnp.float32)
            columns = whole - rounded(count.astype(jnp.float32) * b_rest)
        corrections.append(rounded(a_rest * columns))
    total = exact.astype(jnp.float32)
    for correction in corrections:
        total = rounded(total - correction)
    return total


def _column_sums(codes: Array) -> Array:
    """`codes.sum(0)`, for which XLA:CPU would write all of [4096, 4096] to memory as int32."""
    return _integer_dot(jnp.ones((1, codes.shape[0]), jnp.int8), codes)


def _integer_dot(x: Array, w: Array) -> Array:
    """From jax 0.12.1, XLA:CPU fuses what makes `w` into a dot of one row, and cannot compile that.

    int8 [1, 64] by the transpose of [16, 64] fails with "Failed to translate module to LLVM IR".
    """
    if x.shape[:-1] == (1,):
        w = lax.platform_dependent(w, cpu=lax.optimization_barrier, default=lambda w: w)
    return dot(x, w, jnp.int32)
