"""What the shapes of its operands make of a row program's values."""

import enum
import math
from collections.abc import Sequence

import numpy as np

from jax_ops._kernels.rows.program import RowProgram, Value


class Extent(enum.Flag):
    """What a value has one number for. That of a step is the union of its operands'."""

    SCALAR = 0
    ROW = enum.auto()
    COLUMN = enum.auto()
    ELEMENT = ROW | COLUMN


def merge_axes(
    shapes: Sequence[tuple[int, ...]], keep_last: bool, limit: float = math.inf
) -> list[tuple[int, ...]]:
    """The shapes with as few axes as their broadcasting allows: at least two, below `limit`."""
    full = np.broadcast_shapes(*shapes)
    groups: list[list[int]] = []
    previous = None
    for axis, length in enumerate(full):
        alone = keep_last and axis == len(full) - 1
        if length == 1 and not alone:
            continue
        present = [shape[axis] != 1 for shape in shapes]
        joins = present == previous and not alone
        if joins and length * math.prod(full[i] for i in groups[-1]) < limit:
            groups[-1].append(axis)
        else:
            groups.append([axis])
        previous = present
    groups = [[], [], *groups][-max(2, len(groups)) :]
    return [tuple(math.prod(shape[i] for i in group) for group in groups) for shape in shapes]


def extents(program: RowProgram, shapes: Sequence[tuple[int, ...]]) -> dict[Value, Extent]:
    """The extent of each value of an elementary program. `shapes` begin with those of its inputs.

    An input has extent `ROW` only if it differs in every row, so that it is worth streaming.
    """
    full = np.broadcast_shapes(*shapes)
    found = dict.fromkeys(program.values, Extent.SCALAR)
    for value, shape in zip(program.inputs, shapes, strict=False):
        found[value] |= Extent.ROW if shape[:-1] == full[:-1] else Extent.SCALAR
        found[value] |= Extent.COLUMN if shape[-1] == full[-1] else Extent.SCALAR
    for step in program.steps:
        for value in step.operands:
            found[step.result] |= Extent.ROW if step.reduces else found[value]
    return found
