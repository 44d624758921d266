"""Indexing codes together with the parameters of their blocks."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._ops import arguments


def take(arrays: Sequence[Any], blocks: Sequence[int], index: Any) -> tuple[list[Any], list[int]]:
    """The codes at `index` and their parameters, and the sizes on the axes that are still grouped.

    A slice that starts inside a group gets smaller groups, down to single elements with a step.
    """
    values, *parameters = jax.tree.map(jnp.asarray, list(arrays))
    entries = [as_entry(entry) for entry in (index if isinstance(index, tuple) else (index,))]
    taken = values[tuple(entries)]  # JAX refuses what is no index
    entries = [part for entry in entries for part in without_mask(entry)]
    axes = _axes_of(entries, values.ndim)
    sizes = {
        axis: _size_after(entry, values.shape[axis], blocks[axis])
        for entry, axis in zip(entries, axes, strict=True)
        if axis is not None and isinstance(entry, slice)
    }

    def of_parameter(parameter: Array) -> Array:
        own = list(entries)
        for i, axis in enumerate(axes):
            if axis is None:
                continue
            length, groups = values.shape[axis], parameter.shape[axis]
            if groups == length:
                continue
            block = length if groups == 1 else blocks[axis]
            if axis in sizes:
                kept = range(length)[entries[i]][:: sizes[axis]]
                parameter = parameter if groups == 1 else _pick(parameter, kept, block, axis)
                own[i] = slice(None)
            else:
                own[i] = _group_of(entries[i], length, block)
        return parameter[tuple(own)]

    named = set(axes)
    remaining = (
        (sizes[axis], len(range(n)[entries[axes.index(axis)]]))
        if axis in sizes
        else (blocks[axis], n)
        for axis, n in enumerate(values.shape)
        if axis in sizes or axis not in named
    )
    grouped = [size for size, n in remaining if 1 < size < n]
    return [taken, *jax.tree.map(of_parameter, parameters)], grouped


def as_entry(entry: Any) -> Any:
    if isinstance(entry, list | range):
        return np.asarray(entry) if len(entry) else np.zeros(0, np.int32)
    return arguments.from_foreign("an index", entry) if arguments.is_foreign(entry) else entry


def is_bool(entry: Any) -> bool:
    return isinstance(entry, bool) or getattr(entry, "dtype", None) == np.bool_


def without_mask(entry: Any) -> Sequence[Any]:
    return np.nonzero(np.asarray(entry)) if is_bool(entry) and np.ndim(entry) else [entry]


def _axes_of(entries: Sequence[Any], ndim: int) -> list[int | None]:
    """The axis that each entry indexes. `...`, None and a single bool have none."""
    real = [not (entry is None or entry is ... or is_bool(entry)) for entry in entries]
    axes: list[int | None] = []
    axis = 0
    for entry, is_real in zip(entries, real, strict=True):
        axes.append(axis if is_real else None)
        axis += ndim - sum(real) if entry is ... else is_real
    return axes


def _size_after(entry: slice, length: int, block: int) -> int:
    kept = range(length)[entry]
    if not kept or kept[0] // block == kept[-1] // block:
        return max(len(kept), 1)
    return math.gcd(kept.start, block) if kept.step == 1 else 1


def _pick(parameter: Array, firsts: range, block: int, axis: int) -> Array:
    """The parameters of the elements at `firsts`."""
    if firsts.step == block:
        start = firsts.start // block
        return lax.slice_in_dim(parameter, start, start + len(firsts), axis=axis)
    return jnp.take(parameter, np.array(firsts, np.int32) // block, axis)


def _group_of(entry: Any, length: int, block: int) -> Any:
    """Indices wrap and clamp among the elements, not among the groups."""
    if isinstance(entry, int | np.integer):
        return min(max(int(entry) + length * (entry < 0), 0), length - 1) // block
    return (lax.iota(np.int32, length) // block)[entry]
