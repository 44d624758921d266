"""Steps that pick or place one element of each row, as comparisons with its position."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._kernels.formats import working_dtype
from jax_ops._kernels.frontend.counting import counted_axis
from jax_ops._kernels.ir.steps import Step, Value

_EXTREMES = {"argmax": lax.reduce_max, "argmin": lax.reduce_min}


def arg_extreme(step: Step, x: Array) -> Array:
    """The first position that holds NaN, or else the extreme."""
    (axis,) = step.params["axes"]
    extreme = lax.expand_dims(_EXTREMES[step.name](x, (axis,)), (axis,))
    positions = lax.broadcasted_iota(np.int32, x.shape, axis)
    found = jnp.where((x == extreme) | (x != x), positions, np.int32(x.shape[axis]))
    return lax.reduce_min(found, (axis,)).astype(step.result.dtype)


class Pick(NamedTuple):
    """An index into `axis`, which is the last axis of `indices` at `component`.

    For each other axis of the indices, and for each axis of the picked elements, `of_indices` and
    `of_picked` give the operand's axis that runs with it. One of length 1 may have None.
    """

    axis: int
    component: int
    of_indices: list[int | None]
    of_picked: list[int | None]


def find_pick(step: Step, makers: Mapping[Value, Step]) -> Pick | None:
    """How a gather or a scatter reaches one element of each row, if it does."""
    if step.name == "scatter" and step.params["update_jaxpr"] is not None:
        return None  # `.at[...].apply(f)`
    x, indices, *updates = step.operands
    picked = updates[0] if updates else step.result
    window, dropped, indexed, batch, index_batch = tuple(step.params["dimension_numbers"])[:5]
    runs_with: dict[int, int] = dict(zip(index_batch, batch, strict=True))
    chosen = []
    for component, axis in enumerate(indexed):
        along = counted_axis(indices, component, makers) if len(indexed) > 1 else None
        if along is None or along in runs_with or indices.shape[along] != x.shape[axis]:
            chosen.append((axis, component))
        else:
            runs_with[along] = axis
    if len(chosen) != 1:
        return None
    ((axis, component),) = chosen
    of_indices = [runs_with.get(i) for i in range(len(indices.shape) - 1)]
    sliced = (i for i in range(len(x.shape)) if i not in (*dropped, *batch))
    others = iter(of_indices)
    of_picked = [next(sliced) if i in window else next(others) for i in range(len(picked.shape))]
    for position, own in enumerate(of_picked):
        if own == axis or (own in runs_with.values() and position in window):
            of_picked[position] = None
    lengths = [1 if i is None else x.shape[i] for i in of_picked]
    in_row = x.shape[axis] == 1 or all(n == 1 for n in x.shape[axis + 1 :])
    is_whole = tuple(lengths) == picked.shape and picked.size * x.shape[axis] == x.size
    return Pick(axis, component, of_indices, of_picked) if in_row and is_whole else None


def _beside(x: Array, small: Array, axes: Sequence[int | None]) -> Array:
    """`small`, whose axes run with these `axes` of `x`, broadcast against `x`."""
    small = lax.squeeze(small, [i for i, axis in enumerate(axes) if axis is None])
    kept = [axis for axis in axes if axis is not None]
    return lax.broadcast_in_dim(lax.transpose(small, np.argsort(kept)), x.shape, sorted(kept))


def _index(step: Step, pick: Pick, x: Array, indices: Array) -> tuple[Array, Array]:
    """The index of each row, and whether it counts."""
    index = lax.index_in_dim(indices, pick.component, -1, keepdims=False)
    index = index.astype(np.int32) if index.dtype.itemsize < 4 else index
    clipped = jnp.clip(index, 0, x.shape[pick.axis] - 1)
    modes = lax.GatherScatterMode
    clips = step.params["mode"] == modes.CLIP or (
        step.name == "gather" and step.params["mode"] == modes.PROMISE_IN_BOUNDS
    )
    return clipped.astype(np.int32), jnp.ones(index.shape, bool) if clips else clipped == index


def _hits(pick: Pick, x: Array, index: Array) -> Array:
    return lax.broadcasted_iota(np.int32, x.shape, pick.axis) == _beside(x, index, pick.of_indices)


def _gather(step: Step, pick: Pick, x: Array, indices: Array) -> Array:
    """The element's bits are summed with zeros, as a sum of floats would lose -0."""
    index, counts = _index(step, pick, x, indices)
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    whole = np.dtype(f"int{max(32, 8 * x.dtype.itemsize)}")
    bits = x.astype(working_dtype(x.dtype)).view(whole) if is_float else x.astype(whole)
    picked = jnp.where(_hits(pick, x, index), bits, 0).sum(pick.axis, whole, keepdims=True)
    picked = (picked.view(working_dtype(x.dtype)) if is_float else picked).astype(x.dtype)
    if step.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        filling = np.array(step.params["fill_value"], x.dtype)
        picked = jnp.where(_beside(picked, counts, pick.of_indices), picked, filling)
    order = [axis for axis in pick.of_picked if axis is not None]
    order += (axis for axis in range(x.ndim) if axis not in order)
    return lax.transpose(picked, order).reshape(step.result.shape)


def _scatter(step: Step, pick: Pick, x: Array, indices: Array, updates: Array) -> Array:
    index, counts = _index(step, pick, x, indices)
    updates = _beside(x, updates, pick.of_picked)
    hits = _hits(pick, x, jnp.where(counts, index, np.int32(-1)))
    return jnp.where(hits, updates if step.name == "scatter" else x + updates, x)


def formula(step: Step, pick: Pick) -> Callable[..., Array]:
    """A gather or a scatter as a function of its operands, in simpler steps."""
    return functools.partial(_gather if step.name == "gather" else _scatter, step, pick)
