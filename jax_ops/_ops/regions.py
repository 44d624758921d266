"""What an index selects for an update, in a form that codes and scales can share.

The selected elements are *arranged* with a first axis for the points that integers and arrays name,
and then each axis of the array: at length 1 if they index it, and else as long as its slice.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._errors import ArgumentError, ShapeError
from jax_ops._kernels.xla.groups import count
from jax_ops._ops import indexing

NAME = "QuantizedArray.at"
_DynamicSlice = type(jax.ds(0, 1))
_FARTHEST = np.iinfo(np.int32).max


class Run(NamedTuple):
    """A slice, but for its start. One from `jax.ds` is dropped whole if it `may_not_fit`."""

    length: int
    step: int
    may_not_fit: bool = False


class Region(NamedTuple):
    """All of an index that is no array.

    `runs` has a `Run` for each axis, or None where integers or arrays index it. Those broadcast to
    `points`. The `indexed` axes are all that are not taken whole. NumPy's result has the `shape`,
    in which the points begin at axis `first`. `sources` has for each of its axes the one of the
    array that it slices, or None.
    """

    runs: tuple[Run | None, ...]
    indexed: tuple[int, ...]
    points: tuple[int, ...]
    shape: tuple[int, ...]
    first: int
    sources: tuple[int | None, ...]

    def arranged(self, x: Array, shape: Sequence[int]) -> Array:
        """`x` once it is broadcast to `shape`: NumPy's, or that with groups for elements."""
        x = jnp.broadcast_to(x.reshape(x.shape[max(x.ndim - len(shape), 0) :]), shape)
        own = range(self.first, self.first + len(self.points))
        sliced = {axis: x.shape[i] for i, axis in enumerate(self.sources) if axis is not None}
        lengths = (sliced.get(axis, 1) for axis in range(len(self.runs)))
        return jnp.moveaxis(x, own, range(len(own))).reshape(math.prod(self.points), *lengths)


def read(index: Any, shape: tuple[int, ...], blocks: Sequence[int]) -> tuple[Region, list[Any]]:
    """The region, and for each axis the start of its slice or else its integers."""
    entries, is_together = _entries(index, shape)
    runs: list[Run | None] = []
    starts, picks, first = [], [], None
    result: list[tuple[int, int | None]] = []
    for entry in entries:
        axis = len(runs)
        if entry is None:
            result.append((1, None))
        elif isinstance(entry, slice | _DynamicSlice):
            start, run = _as_run(entry, axis, shape[axis], blocks[axis])
            result.append((run.length, axis))
            runs.append(run)
            starts.append(start)
        else:
            first = len(result) if first is None else first
            picks.append((int(entry),) if indexing.is_bool(entry) else np.shape(entry))
            if not indexing.is_bool(entry):
                if blocks[axis] != 1:
                    _refuse_part(axis, shape[axis], blocks[axis], "an integer or an array")
                runs.append(None)
                starts.append(_as_integers(entry))
    try:
        points = jnp.broadcast_shapes(*picks)
    except (TypeError, ValueError):
        raise ShapeError(f"{NAME}: indices of shapes {picks} do not broadcast.") from None
    first = first if first and is_together else 0
    result[first:first] = ((n, None) for n in points)
    lengths, sources = tuple(n for n, _ in result), tuple(axis for _, axis in result)
    indexed = tuple(axis for axis, run in enumerate(runs) if run != Run(shape[axis], 1))
    return Region(tuple(runs), indexed, points, lengths, first, sources), starts


def _entries(index: Any, shape: tuple[int, ...]) -> tuple[list[Any], bool]:
    """The entries with no masks and no `...`, and whether the integers and arrays are adjacent."""
    given = [indexing.as_entry(entry) for entry in (index if isinstance(index, tuple) else [index])]
    if sum(entry is ... for entry in given) > 1:
        raise ArgumentError(f"{NAME}: an index may have only one `...`.")
    given += [] if any(entry is ... for entry in given) else [...]
    widths = [
        0 if entry is None or entry is ... else np.ndim(entry) if indexing.is_bool(entry) else 1
        for entry in given
    ]
    if sum(widths) > len(shape):
        raise ShapeError(f"{NAME}: {sum(widths)} indices are too many for shape {shape}.")
    entries, picking, axis = [], [], 0
    for place, (entry, width) in enumerate(zip(given, widths, strict=True)):
        if entry is ...:
            width = len(shape) - sum(widths)
            entries += [slice(None)] * width
        else:
            if indexing.is_bool(entry):
                _check_mask(entry, shape[axis : axis + width])
            entries += indexing.without_mask(entry)
            picking += [] if isinstance(entry, slice | _DynamicSlice | None) else [place]
        axis += width
    return entries, not picking or picking[-1] - picking[0] < len(picking)


def _check_mask(mask: Any, shape: tuple[int, ...]) -> None:
    if isinstance(mask, jax.core.Tracer):
        raise ArgumentError(
            f"{NAME}: a mask must be known while tracing. Pass positions, and one that is too "
            "large for a write that is to be dropped."
        )
    if np.shape(mask) != shape:
        raise ShapeError(f"{NAME}: a mask of shape {np.shape(mask)} indexes axes of {shape}.")


def _as_integers(entry: Any) -> Any:
    """As int32, into which no large number may wrap."""
    if isinstance(entry, int):
        return np.int32(max(-_FARTHEST, min(entry, _FARTHEST)))
    if not hasattr(entry, "dtype") or not jnp.issubdtype(entry.dtype, jnp.integer):
        raise ArgumentError(
            f"{NAME}: an index must be made of integers, slices, masks, None and `...`, but has "
            f"{getattr(entry, 'dtype', None) or repr(entry)}."
        )
    if jnp.iinfo(entry.dtype).max > _FARTHEST:
        entry = entry.clip(max(jnp.iinfo(entry.dtype).min, -_FARTHEST), _FARTHEST)
    return entry.astype(np.int32)


def _as_run(entry: Any, axis: int, length: int, block: int) -> tuple[Any, Run]:
    if isinstance(entry, slice):
        if all(part is None for part in (entry.start, entry.stop, entry.step)):
            return np.int32(0), Run(length, 1)
        try:
            kept = range(length)[entry]
        except (TypeError, ValueError) as error:
            raise ArgumentError(
                f"{NAME}: a slice needs integers that are known while tracing, and a step that is "
                "not 0. For a traced start, use jax.ds(start, size)."
            ) from error
        start, run = _as_integers(kept.start), Run(len(kept), kept.step if len(kept) > 1 else 1)
    else:
        if not isinstance(entry.size, int | np.integer) or np.ndim(entry.start):
            raise ArgumentError(f"{NAME}: jax.ds needs one start, and a size that is not traced.")
        start, run = _as_integers(entry.start), Run(int(entry.size), entry.stride, True)
    if block != 1 and run.length:
        if isinstance(start, jax.core.Tracer):
            _refuse_part(axis, length, block, "a traced start")
        begin = int(start) + length * int(start < 0)
        low, high = sorted((begin, begin + (run.length - 1) * run.step))
        if abs(run.step) != 1 or low % block or ((high + 1) % block and high + 1 != length):
            _refuse_part(axis, length, block, "this slice")
    return start, run


def _refuse_part(axis: int, length: int, block: int, cause: str) -> None:
    raise ShapeError(
        f"{NAME}: the {length} elements of axis {axis} share scales in groups of {block}, and "
        f"{cause} may cover part of a group. Index that axis with a slice of whole groups that is "
        "known while tracing, or quantise along another."
    )


def positions(
    region: Region, starts: Sequence[Array], shape: tuple[int, ...], blocks: Sequence[int]
) -> list[Array]:
    """For each axis, where the arranged blocks of this size go, or -1 for nowhere.

    A grouped slice runs forwards. Of equal points only the last goes anywhere, as in NumPy.
    """
    found = {}
    for axis, (run, start) in enumerate(zip(region.runs, starts, strict=True)):
        n, block = shape[axis], blocks[axis]
        start = jnp.where(start < 0, start + n, start)
        if run is None:
            at = jnp.broadcast_to(start, region.points).ravel()
            found[axis] = jnp.where((at >= 0) & (at < n), at, -1)
            continue
        last = start + (run.length - 1) * run.step
        at = lax.iota(np.int32, run.length if block == 1 else count(run.length, block))
        at = start + at * run.step if block == 1 else jnp.minimum(start, last) // block + at
        fits = (start >= 0) & (start < n) & ((last < n) if run.step == 1 else (at < n))
        found[axis] = jnp.where(fits, at, -1) if run.may_not_fit else at
    picked = [axis for axis, run in enumerate(region.runs) if run is None]
    if picked and region.points:
        is_last = _is_last([found[axis] for axis in picked])
        found[picked[0]] = jnp.where(is_last, found[picked[0]], -1)
    rank = 1 + len(shape)
    return [
        lax.expand_dims(at, [i for i in range(rank) if i != (0 if axis in picked else axis + 1)])
        for axis, at in found.items()
    ]


def _is_last(keys: list[Array]) -> Array:
    """XLA may let any of two writes win, and so pair one row's codes with another's scale."""
    *ordered, origin = lax.sort([*keys, lax.iota(np.int32, keys[0].size)], num_keys=len(keys) + 1)
    differs = jnp.stack([key[1:] != key[:-1] for key in ordered]).any(0)
    return jnp.zeros(origin.shape, bool).at[origin].set(jnp.append(differs, True))
