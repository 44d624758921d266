"""The block sizes of a `QuantizedArray`: inferred from its shapes, or else stated in its pytree.

A stated size is a key such as "128 in 192", in a dict without leaves. It names its axis by length
and not by position, so it holds when vmap or scan add and remove other axes. And it is a part of
the tree's structure, so a checkpoint stores it beside the arrays.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jax_ops._errors import ArgumentError, ShapeError
from jax_ops._ops import arguments
from jax_ops._ops.groups import count
from jax_ops._ops.scheme import as_size

Shape = tuple[int, ...]
Stated = Mapping[str, Any] | None
_NAME = "QuantizedArray"


def _is_grouped(length: int, groups: int) -> bool:
    return groups not in (0, 1, length)


def _inferred(length: int, groups: int) -> int | None:
    if groups == length:
        return 1
    return length // groups if groups and not length % groups else None


def stated(values: Any, scale: Any, group_size: Any) -> Stated:
    """What must be stored of the constructor's `group_size`. None for blocks that are equal."""
    if group_size is None or isinstance(group_size, Mapping):  # as a checkpoint gives it back
        return group_size
    shape, counts = np.shape(values), np.shape(scale)
    if not shape and not hasattr(values, "shape"):
        raise ArgumentError(
            f"{_NAME}: group_size needs values and a scale that have shapes, but got "
            f"{type(values).__name__}. For axes or shardings, jax.tree.map over the array."
        )
    if arguments.is_several(group_size):
        sizes = list(group_size)
    else:
        size = as_size(_NAME, group_size)
        axes = zip(shape, counts, strict=False)
        sizes = [size if _is_grouped(*axis) else None for axis in axes]
        if size not in sizes and not any(n <= size for n in shape) and size != 1:
            sizes = [size] * len(shape)  # no axis has such groups
    if not len(shape) == len(counts) == len(sizes):
        raise ShapeError(
            f"{_NAME}: values have shape {shape}, the scale {counts} and group_size is "
            f"{group_size}, but each needs one length for each axis."
        )
    grouped = []
    for length, groups, size in zip(shape, counts, sizes, strict=True):
        is_plain = size in (1, length) and _inferred(length, groups) == size
        if size is None or is_plain or length == 0:
            continue
        size = as_size(_NAME, size)
        if count(length, size) != groups:
            raise ShapeError(
                f"{_NAME}: {length} values in groups of {size} need {count(length, size)} scales, "
                f"but the scale has shape {counts} and the values {shape}."
            )
        grouped += [(size, length)] * _is_grouped(length, groups)
    short = {length for size, length in grouped if length % size}
    text = ", ".join(f"{size} in {length}" for size, length in grouped if length in short)
    return {text: None} if text else None


def of_grouped_axes(shape: Shape, counts: Shape, sizes: Sequence[int]) -> list[int | None]:
    """A `group_size` from the sizes of only those axes that have several groups of several."""
    remaining = iter(sizes)
    return [next(remaining) if _is_grouped(*a) else None for a in zip(shape, counts, strict=True)]


def resolve(operator: str, shape: Shape, counts: Shape, known: Stated) -> Shape:
    """The length of a block on each axis, for values and a scale of these shapes."""
    pending = [(int(a), int(b)) for a, b in re.findall(r"(\d+) in (\d+)", " ".join(known or ()))]
    lengths = {length for _, length in pending}
    sizes = []
    for length, groups in zip(shape, counts, strict=False):
        size = _inferred(length, groups)
        if _is_grouped(length, groups) and length in lengths:
            size, own = pending.pop(0) if pending else (1, 0)
            size = size if own == length and count(length, size) == groups else None
        sizes.append(size)
    if known and (pending or None in sizes):
        raise ShapeError(
            f"{operator}: the array was made with groups of {', '.join(known)}, which values of "
            f"shape {shape} and a scale of shape {counts} do not have. Index or transpose the "
            "QuantizedArray itself, and shard it along axes whose groups are equal."
        )
    if len(shape) != len(counts) or None in sizes:
        raise ShapeError(
            f"{operator}: a scale of shape {counts} does not fit values of shape {shape}. It must "
            "have the same rank, and lengths that divide theirs. If the last group is short, "
            "pass group_size to QuantizedArray."
        )
    return tuple(size for size in sizes if size is not None)
