"""The matmul of two quantised matrices: integer sums in int32, rescaled in float32.

The contraction is cut into chunks, within which every scale and offset is constant and no sum can
overflow. Weights with a scale for each column make one chunk, and so one `dot` on their own buffer.
"""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._kernels.formats import CODES, E2M1, FLOAT32
from jax_ops._kernels.xla.coded import Coded, stretch
from jax_ops._kernels.xla.rounding import rounded


def matmul(x: Coded, w: Coded, shards: int = 1, across: tuple[Hashable, ...] = ()) -> Array:
    """[..., K] by [K, N], in float32.

    Either XLA may split K over as many as `shards` devices, or this is one shard of a K that is
    split `across` mesh axes.
    """
    if across and is_one_integer_sum(x, w, parts := lax.axis_size(across)):
        x, w, count = _per_line(x, -1), _per_line(w, 0), np.int32(len(w.values) * parts)
        return _chunk_product(x, w, count, across)
    if x.scale is None:
        total = dot(x.values, w.dequantized(), FLOAT32)
    else:
        total = _of_codes(_per_line(x, -1), _per_line(w, 0), shards)
    return lax.psum(total, across) if across else total


def chunk_length(x: Coded, w: Coded) -> int:
    """How many terms of a sum share all their scales and offsets."""
    depth = x.values.shape[-1]
    return math.gcd(*(size for size in (x.block(-1), w.block(-2)) if size < depth)) or depth


def longest_sum(x: Coded, w: Coded) -> float:
    """How many products of centred codes int32 always holds: 131,071 with no offsets."""
    if not (_is_integer(x) and _is_integer(w)):
        return math.inf
    plain = (side.offset is None and side.values.dtype != np.uint8 for side in (x, w))
    return (2**31 - 1) // math.prod(128 if is_plain else 255 for is_plain in plain)


def is_one_integer_sum(x: Coded, w: Coded, parts: int) -> bool:
    """Whether int32 holds the whole matmul of operands of which these are one of `parts`."""
    depth = x.values.shape[-1] * parts
    return depth <= min(x.block(-1), w.block(-2)) and depth <= longest_sum(x, w) < math.inf


def _of_codes(x: Coded, w: Coded, shards: int) -> Array:
    depth, group_size = len(w.values), chunk_length(x, w)
    groups = -(-depth // group_size)
    pieces = 1
    while math.ceil(group_size / pieces) > longest_sum(x, w):
        pieces *= 2
    if groups * pieces == 1:
        return _chunk_product(x, w, np.int32(group_size))

    length = math.ceil(group_size / pieces)
    in_groups = np.minimum(depth - group_size * np.arange(groups), group_size)
    counts = np.clip(in_groups[:, None] - length * np.arange(pieces), 0, length)
    cuts = _Cuts(groups, group_size, pieces, length)
    chunks = (
        _chunks(x, x.values.ndim - 1, cuts),
        _chunks(w, 0, cuts),
        jnp.asarray(counts.ravel(), np.int32),
    )
    return _sum_of_chunks(chunks, groups * pieces, math.gcd(groups * pieces, shards))


def dot(x: Array, w: Array, dtype: Any, sharding: Any = None) -> Array:
    """[..., K] by [K, N], summed in `dtype`. A GPU must not shorten the floats or their sums.

    Without a precision, `jax.default_matmul_precision("F16_F16_F16")` would sum int8 in float16.
    """
    is_integer = jnp.issubdtype(dtype, jnp.integer)
    precision = lax.Precision.DEFAULT if is_integer else lax.Precision.HIGHEST
    axes = ((x.ndim - 1,), (0,)), ((), ())
    return lax.dot_general(x, w, axes, precision, dtype, out_sharding=sharding)


def _is_integer(operand: Coded) -> bool:
    """Twice a float4_e2m1fn code is an integer."""
    return jnp.issubdtype(operand.values.dtype, jnp.integer) or operand.values.dtype == E2M1


def _per_line(operand: Coded, contracted: int) -> Coded:
    """`operand` in bytes, with float32 parameters that broadcast along all uncontracted axes."""
    values = operand.values
    others = (axis for axis in range(values.ndim) if axis != contracted % values.ndim)
    operand = operand.with_whole_scale().spread(others)
    scale, offset = jax.tree.map(lambda p: p.astype(FLOAT32), (operand.scale, operand.offset))
    if values.dtype == E2M1:
        values, scale = (2 * values.astype(jnp.float32)).astype(jnp.int8), scale / 2
        offset = None if offset is None else 2 * offset
    elif values.dtype in (jnp.int4, jnp.uint4):  # XLA has no dot of them
        values = values.astype(jnp.int8)
    if offset is None and values.dtype == jnp.uint8:
        offset = jnp.zeros_like(scale)
    return Coded(values, scale, offset, None, operand.blocks)


class _Cuts(NamedTuple):
    """K is so many `groups` of this `size`, each of which is `pieces` chunks of this `length`."""

    groups: int
    size: int
    pieces: int
    length: int


def _chunks(operand: Coded, axis: int, cuts: _Cuts) -> Coded:
    """The chunks of `operand` along a new first axis.

    A short group, and a group's last piece, are filled up with the code that `_split` turns into 0.
    """

    def cut(array: Array, parts: int) -> Array:
        shape = array.shape
        return array.reshape(*shape[:axis], parts, shape[axis] // parts, *shape[axis + 1 :])

    def filled(values: Array, along: int, length: int) -> Array:
        padding = [(0, length - n if i == along else 0) for i, n in enumerate(values.shape)]
        return jnp.pad(values, padding, constant_values=128 if values.dtype == jnp.uint8 else 0)

    shape, count = operand.values.shape, cuts.groups * cuts.pieces
    values = cut(filled(operand.values, axis, cuts.groups * cuts.size), cuts.groups)
    values = filled(values, axis + 1, cuts.pieces * cuts.length)
    values = values.reshape(*shape[:axis], count, cuts.length, *shape[axis + 1 :])
    times = -(-operand.block(axis) // cuts.size) * cuts.pieces
    scale, offset = jax.tree.map(
        lambda p: cut(stretch(p, axis, times, count), count), (operand.scale, operand.offset)
    )
    chunks = Coded(values, scale, offset, None, ())
    return jax.tree.map(lambda array: jnp.moveaxis(array, axis, 0), chunks)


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


def _chunk_product(x: Coded, w: Coded, count: Any, across: tuple[Hashable, ...] = ()) -> Array:
    """The matmul of one chunk, whose first `count` positions are no padding."""
    if _is_integer(x) and _is_integer(w):
        total = _integer_sums(x, w, count, lambda part: lax.psum(part, across) if across else part)
    elif any(_is_integer(side) or side.offset is not None for side in (x, w)):
        weights = _centred(w)
        if x.offset is not None and w.offset is not None:  # so padding is zero on neither side
            weights = jnp.where(lax.iota(np.int32, len(weights))[:, None] < count, weights, 0.0)
        total = dot(_centred(x), weights, jnp.float32)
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
    values, offset = operand.values, operand.offset
    if offset is None:
        return values, None, None
    low, high = CODES[values.dtype].low, CODES[values.dtype].high
    nearest = jnp.clip(jnp.round(lax.stop_gradient(offset)), low, high)
    if values.dtype == jnp.uint8:
        values = lax.bitcast_convert_type(values ^ np.uint8(128), jnp.int8)
    return values, (nearest - (low + 128)).astype(jnp.int32), offset - nearest


def _integer_sums(x: Coded, w: Coded, count: Any, whole: Callable[[Array], Array]) -> Array:
    """The sums of `(x.values - x.offset) * (w.values - w.offset)`, in float32.

    Multiplied out in float32, the terms cancel: a sparse row of ReLU outputs has nearly every code
    at its offset, -128. So the whole part of each offset is taken off in int32, where wrapping on
    the way is harmless. No term that remains exceeds the true products by more than a factor of 4.
    `whole` adds up the devices' parts of a sum.
    """
    a, a_zero, a_rest = _split(x)
    b, b_zero, b_rest = _split(w)
    exact = whole(_integer_dot(a, b))
    corrections = []
    if w.offset is not None:
        b_zero, b_rest = _as_row(b_zero, exact), _as_row(b_rest, exact)
        row_sums = whole(a.sum(-1, jnp.int32, keepdims=True))
        if x.offset is not None:
            row_sums -= count * a_zero
        exact -= row_sums * b_zero
        corrections.append(rounded(row_sums.astype(jnp.float32) * b_rest))
    if x.offset is not None:
        column_sums = _as_row(whole(_column_sums(b)), exact)
        exact -= a_zero * column_sums
        if w.offset is None:
            columns = column_sums.astype(jnp.float32)
        else:
            centred = (column_sums - count * b_zero).astype(jnp.float32)
            columns = centred - rounded(count.astype(jnp.float32) * b_rest)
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
