"""The axes along which a gather, a scatter or a dynamic slice can be cut."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._kernels.blocks.running import Fold, Link, Span, bind, resized, widened, zeros
from jax_ops._kernels.ir.steps import Step, Value


def _others(x: Value, *axes: int) -> list[int]:
    return [axis for axis in range(len(x.shape)) if axis not in axes]


def _is_wide(indices: Value) -> bool:
    """Whether the start of a block can be taken from them."""
    return indices.dtype in (np.int32, np.int64)


def of_gather(step: Step) -> Iterator[Link]:
    (x, indices), numbers = step.operands, step.params["dimension_numbers"]
    shared = dict(
        zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    for own, axis in enumerate(_others(step.result, *numbers.offset_dims)):
        yield Link((shared.get(own), own), (axis,))
    windows = _others(x, *numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    for own, axis in zip(windows, numbers.offset_dims, strict=True):
        if own not in numbers.start_index_map and x.shape[own] == step.result.shape[axis]:
            yield Link((own, None), (axis,), run=_gather_window)
    for own in numbers.start_index_map if _is_wide(indices) else ():
        if step.params["slice_sizes"][own] == 1:
            yield Link((own, None), (None,), _FIND)


def of_scatter(step: Step) -> Iterator[Link]:
    (x, indices, updates), numbers = step.operands, step.params["dimension_numbers"]
    shared = dict(
        zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims, strict=True)
    )
    for own, axis in enumerate(_others(updates, *numbers.update_window_dims)):
        if own in shared:
            yield Link((shared[own], own, axis), (shared[own],))
        elif step.name == "scatter-add":
            yield Link((None, own, axis), (None,), _ADD_UP)
    indexed = numbers.scatter_dims_to_operand_dims
    windows = _others(x, *numbers.inserted_window_dims, *numbers.operand_batching_dims)
    for own, axis in zip(windows, numbers.update_window_dims, strict=True):
        if own not in indexed and x.shape[own] == updates.shape[axis]:
            yield Link((own, None, axis), (own,))
    if _is_wide(indices) and step.params["mode"] != lax.GatherScatterMode.CLIP:
        for own in indexed:
            if own in numbers.inserted_window_dims:
                yield Link((own, None, None), (own,), run=_scatter_here)


def of_stored_slice(step: Step) -> Iterator[Link]:
    """A block of a slice is read straight from the array, of which a block may be far larger."""
    x, *starts = step.operands
    for axis, length in enumerate(x.shape):
        if step.result.shape[axis] == length and _is_wide(starts[axis]):
            yield Link((None,) * len(step.operands), (axis,), run=_slice_here)


def _slice_here(step: Step, link: Link, span: Span, operands: Sequence[Any]) -> list[Array]:
    (x, *starts), axis = operands, link.results[0]
    assert axis is not None
    starts[axis] = span.along(x.shape[axis])[0].astype(step.operands[1].dtype)
    sizes = resized(step.result.shape, axis, span)
    return [lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)]


def _gather_window(step: Step, link: Link, span: Span, operands: Sequence[Any]) -> list[Array]:
    sizes = resized(step.params["slice_sizes"], link.operands[0], span)
    return bind(step, operands, slice_sizes=sizes)


def _in_block(indices: Any, column: int, length: int, span: Span) -> tuple[Array, Array]:
    """Indices in which one column counts from the block's start, and which of them fall to it.

    One that is out of bounds falls to the nearest block, and is out of that on the same side.
    """
    indices, (first, size) = jnp.asarray(indices), span.along(length)
    own, first = jnp.clip(indices[..., column], -1, length), first.astype(indices.dtype)
    nearest = jnp.clip(own, 0, length - 1) - first
    return indices.at[..., column].set(own - first), (nearest >= 0) & (nearest < size)


def _find(step: Step, link: Link, span: Span, found: Array, operands: Sequence[Any]) -> Array:
    """Each block gives the elements that lie in it, as for `logits[arange(n), labels]`."""
    numbers, axis = step.params["dimension_numbers"], link.operands[0]
    assert axis is not None
    column, length = numbers.start_index_map.index(axis), step.operands[0].shape[axis]
    indices, is_here = _in_block(operands[1], column, length, span)
    is_promised = step.params["mode"] == lax.GatherScatterMode.PROMISE_IN_BOUNDS
    mode = lax.GatherScatterMode.CLIP if is_promised else step.params["mode"]
    (own,) = bind(step, [operands[0], indices], mode=mode, unique_indices=False)
    batch = _others(step.result, *numbers.offset_dims)
    return lax.select(lax.broadcast_in_dim(is_here, own.shape, batch), own, found)


def _scatter_here(step: Step, link: Link, span: Span, operands: Sequence[Any]) -> list[Array]:
    """Each block drops the updates that belong to others."""
    (x, indices, updates), axis = operands, link.operands[0]
    assert axis is not None
    column = step.params["dimension_numbers"].scatter_dims_to_operand_dims.index(axis)
    indices, _ = _in_block(indices, column, step.result.shape[axis], span)
    return bind(step, [x, indices, updates], mode=lax.GatherScatterMode.FILL_OR_DROP)


def _add_up(step: Step, link: Link, span: Span, total: Array, operands: Sequence[Any]) -> Array:
    numbers, mode = step.params["dimension_numbers"], step.params["mode"]
    return lax.scatter_add(total, operands[1], widened(operands[2]), numbers, mode=mode)


_FIND = Fold(lambda step, _: zeros(step.result), _find)
_ADD_UP = Fold(lambda step, whole: widened(whole(step.operands[0])), _add_up)
