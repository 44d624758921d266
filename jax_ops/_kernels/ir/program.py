"""Row programs: a function as a flat list of steps that fit any number of rows.

Every value is, for one row, either *wide* (one element per position of the last axis) or a single
number. Reshapes and broadcasts are gone, and a row that is cut or joined is several values. So the
steps can be replayed on one row in a GPU kernel, on a block of rows, or on a shard.
"""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

import numpy as np

from jax_ops._kernels.ir.printing import Printer
from jax_ops._kernels.ir.reducers import Reducer
from jax_ops._kernels.ir.rewrite import Code, Key, Rule, rewrite
from jax_ops._kernels.ir.steps import Step, Value, live_steps

Shape = tuple[int, ...]
_T = TypeVar("_T")


def in_memory(axes: Sequence[_T], inner: int) -> tuple[_T, ...]:
    """An entry for each axis, with that of the row moved in front of so many `inner` ones."""
    *leading, row = axes
    leading.insert(len(leading) - inner, row)
    return tuple(leading)


def row_last(axes: Sequence[_T], inner: int) -> tuple[_T, ...]:
    """The opposite."""
    others = list(axes)
    row = others.pop(-1 - inner)
    return *others, row


class View(NamedTuple):
    """The numbered array, sliced along some axes. Only the last axis may have a step.

    A slice with a start and a stop counts both from the array's beginning, and may reach past
    either end. Nothing depends on what is read there.
    """

    array: int
    slices: Mapping[int, slice]

    def shape(self, whole: Shape) -> Shape:
        return tuple(
            len(positions(self.slices.get(i, slice(None)), n)) for i, n in enumerate(whole)
        )

    def overhangs(self, whole: Shape) -> bool:
        cuts = ((positions(cut, whole[axis]), whole[axis]) for axis, cut in self.slices.items())
        return any(own.start < 0 or own.stop > length for own, length in cuts)


def positions(cut: slice, length: int) -> range:
    return range(cut.start or 0, length if cut.stop is None else cut.stop, cut.step or 1)


def part_slices(parts: Mapping[int, int], last: int) -> list[dict[int, slice]]:
    """Each part of an array that has so many along each axis. On the `last` they take turns."""
    choices = (
        [slice(i, None, count) if axis == last else slice(i, i + 1) for i in range(count)]
        for axis, count in parts.items()
    )
    return [dict(zip(parts, chosen, strict=True)) for chosen in itertools.product(*choices)]


@dataclass(frozen=True)
class Result:
    """An array that a program makes, from one output for each of its `parts`.

    With a `reducer` it is a *column reduction* of its outputs, over the leading axes in `reduced`.
    """

    dtype: np.dtype
    wide: bool
    parts: Mapping[int, int] = field(default_factory=dict)
    reducer: Reducer | None = None
    reduced: tuple[int, ...] = ()

    @property
    def count(self) -> int:
        return math.prod(self.parts.values())

    def shape(self, frame: Shape, reduced: bool = True) -> Shape:
        """The shape of the array, or what it would be if it were not `reduced`."""
        lengths = (*frame[:-1], frame[-1] if self.wide else 1)
        return tuple(
            1 if reduced and axis in self.reduced else n * self.parts.get(axis, 1)
            for axis, n in enumerate(lengths)
        )


@dataclass(frozen=True, eq=False, repr=False)
class RowProgram:
    """Steps in execution order. Constants are scalars, and every step feeds an output.

    Operands and results have `ndim` axes. Each input is a view of an operand, and these views
    broadcast to the *frame*. The input `column` holds 0, 1, 2 and so on along the row, so a kernel
    need not read it. The rows along the axes in `groups` are the groups of one longer row.

    The rows are *strided* if the last leading axes, `inner` of them, follow the row in memory. An
    array that has the row then has all of those or none. Every shape here still has the row last.
    """

    inputs: tuple[Value, ...]
    views: tuple[View, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Value, ...]
    results: tuple[Result, ...]
    ndim: int
    column: Value | None = None
    groups: tuple[int, ...] = ()
    inner: int = 0

    @functools.cached_property
    def reduces(self) -> bool:
        return any(step.reduces for step in self.steps)

    @functools.cached_property
    def values(self) -> list[Value]:
        """Inputs, constants and the results of steps."""
        used = (value for step in self.steps for value in step.values)
        return list(dict.fromkeys((*self.inputs, *used, *self.outputs)))

    @functools.cached_property
    def positions(self) -> dict[Value, int]:
        """For each value that a step makes, the number of that step."""
        return {value: i for i, step in enumerate(self.steps) for value in step.results}

    @functools.cached_property
    def places(self) -> list[View]:
        """For each output, the part of a result that it is."""
        return [
            View(number, slices)
            for number, result in enumerate(self.results)
            for slices in part_slices(result.parts, self.ndim - 1)
        ]

    @functools.cached_property
    def cut_axes(self) -> tuple[int, ...]:
        """The axes along which an operand or a result may be longer than the frame."""
        return tuple(sorted({axis for view in (*self.views, *self.places) for axis in view.slices}))

    @functools.cached_property
    def unread(self) -> int | None:
        """The operand that holds the `column`."""
        return self.views[self.inputs.index(self.column)].array if self.column else None

    def frame(self, shapes: Sequence[Shape]) -> Shape:
        """The frame for operands of these shapes."""
        return np.broadcast_shapes(*(view.shape(shapes[view.array]) for view in self.views))

    def rewritten(
        self, rule: Rule, key: Key | None = None, inputs: Mapping[Value, Value] | None = None
    ) -> "RowProgram":
        """The program through the rewrite driver, perhaps with other values for some `inputs`."""
        steps, outputs = rewrite(Code(self.steps, self.outputs), rule, key, inputs)
        taken = tuple((inputs or {}).get(x, x) for x in self.inputs)
        live = tuple(live_steps(steps, outputs))
        return replace(self, inputs=taken, steps=live, outputs=tuple(outputs))

    def __str__(self) -> str:
        return "\n".join(Printer(self).lines())

    def __repr__(self) -> str:
        """What a jaxpr shows."""
        return f"RowProgram({len(self.steps)} steps)"
