"""Steps on all pairs that are neither maps nor reductions, said with those."""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._kernels.formats import accumulating_dtype
from jax_ops._kernels.frontend import decompose
from jax_ops._kernels.frontend.moves import MOST_PARTS
from jax_ops._kernels.ir.steps import JobStep, Step, Value
from jax_ops._kernels.passes import inexact

# A matmul is a formula if its rows, its columns or its terms are at most so many.
FEW = 16


def sides(step: Step) -> tuple[int, int, int]:
    """The rows, the columns and the terms of a matmul."""
    (contracted, _), (batch, _) = step.params["dimension_numbers"]
    x, y = step.operands
    terms, count = (math.prod(x.shape[i] for i in axes) for axes in (contracted, batch))
    return x.size // (terms * count), y.size // (terms * count), terms


def _matmul(step: Step, x: Array, y: Array) -> Array:
    contracted, batch = step.params["dimension_numbers"]
    dtype, arrays = accumulating_dtype(step.result.dtype), (x, y)
    free = [
        [i for i in range(z.ndim) if i not in (*contracted[n], *batch[n])]
        for n, z in enumerate(arrays)
    ]

    def spread(n: int) -> Array:
        first = len(batch[0]) + (0 if n else len(free[0]))
        ordered = lax.transpose(arrays[n], (*batch[n], *free[n], *contracted[n]))
        return lax.expand_dims(ordered, range(first, first + len(free[1 - n]))).astype(dtype)

    terms = lax.mul(spread(0), spread(1))
    summed = range(terms.ndim - len(contracted[0]), terms.ndim)
    return lax.reduce_sum(terms, summed).astype(step.result.dtype)


def _listed_axis(step: Step) -> int | None:
    """The short axis that a gather or a scatter indexes with a short list, as `d[..., [1, 0]]`."""
    x, indices, *updates = step.operands
    window, dropped, indexed, batch = tuple(step.params["dimension_numbers"])[:4]
    if len(indexed) != 1 or dropped != indexed or batch or len(indices.shape) != 2:
        return None
    (axis,), picked = indexed, (updates or step.results)[0]
    shape = *x.shape[:axis], indices.shape[0], *x.shape[axis + 1 :]
    is_short = max(x.shape[axis], indices.shape[0]) <= MOST_PARTS
    return axis if is_short and picked.shape == shape and axis not in window else None


def _listed(step: Step, axis: int, x: Array, indices: Array, *updates: Array) -> Array:
    modes, length = lax.GatherScatterMode, x.shape[axis]
    indices = indices[:, 0].astype(jnp.promote_types(indices.dtype, jnp.int32))
    if step.params["mode"] != modes.FILL_OR_DROP and (
        not updates or step.params["mode"] == modes.CLIP
    ):
        indices = jnp.clip(indices, 0, length - 1)

    def beside(positions: Array) -> Array:
        return lax.expand_dims(positions, [i for i in range(x.ndim) if i != axis])

    if updates:
        for n, update in enumerate(jnp.split(updates[0], len(indices), axis)):
            x = jnp.where(
                beside(jnp.arange(length, dtype=indices.dtype) == indices[n]), x + update, x
            )
        return x
    found = jnp.asarray(step.params["fill_value"] or 0, x.dtype)
    for n, part in enumerate(jnp.split(x, length, axis)):
        found = jnp.where(beside(indices == n), part, found)
    return found


def _windows(step: Step) -> list[list[range]]:
    """The positions along each axis that a slice or a split takes, for each result."""
    params, shape = step.params, step.operands[0].shape
    if step.name == "slice":
        strides = params["strides"] or [1] * len(shape)
        return [list(map(range, params["start_indices"], params["limit_indices"], strides))]
    ends = itertools.pairwise(itertools.accumulate(params["sizes"], initial=0))
    return [
        [range(*own) if i == params["axis"] else range(n) for i, n in enumerate(shape)]
        for own in ends
    ]


def thins(step: Step, axes: Collection[int]) -> bool:
    """Whether a step cuts a single position of floats out of one of these axes."""
    is_cut = step.name in ("slice", "split") and inexact.is_float(step.operands[0])
    return is_cut and any(x.shape[axis] == 1 for x in step.results for axis in axes)


def _cut(step: Step, x: Array) -> list[Array]:
    """A single position is the maximum along its axis, where all the others are -inf."""

    def window(x: Array, cuts: Sequence[range]) -> Array:
        for axis, cut in sorted(enumerate(cuts), key=lambda own: len(own[1]) == 1):
            if len(cut) == 1 and x.shape[axis] > FEW:
                is_taken = lax.broadcasted_iota(np.int32, x.shape, axis) == cut.start
                x = jnp.where(is_taken, x, -np.inf).max(axis, keepdims=True)
            elif len(cut) != x.shape[axis]:
                x = lax.slice_in_dim(x, cut.start, cut.stop, cut.step, axis)
        return x

    return [window(x, cuts) for cuts in _windows(step)]


def formula(step: Step, makers: Mapping[Value, Step]) -> Callable[..., Array | list[Array]] | None:
    """A function of its operands that does the work of a step, if there is one."""
    if step.name == "dot_general":
        is_plain = not isinstance(
            step.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset
        )
        is_number = all(jnp.issubdtype(x.dtype, jnp.number) for x in step.values)
        is_narrow = is_plain and is_number and min(sides(step)) <= FEW
        return functools.partial(_matmul, step) if is_narrow else None
    if step.name in ("slice", "split"):
        return functools.partial(_cut, step)
    if step.name in ("gather", "scatter-add") and (axis := _listed_axis(step)) is not None:
        return functools.partial(_listed, step, axis)
    if isinstance(step, JobStep):
        return step.job.definition
    return decompose.formula(step, makers)
