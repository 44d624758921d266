"""What the shapes of its operands make of a row program: its loops, its buffers and its values."""

import enum
import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from jax_ops._kernels.ir.program import Result, RowProgram, Shape, View, positions
from jax_ops._kernels.ir.steps import Value


class Extent(enum.Flag):
    """What a value has one number for. That of a step is the union of its operands'."""

    SCALAR = 0
    ROW = enum.auto()
    COLUMN = enum.auto()
    ELEMENT = ROW | COLUMN


class Access(NamedTuple):
    """An input or an output: `arrays[array][at]`, which has this `shape`."""

    array: int
    at: tuple[int | slice, ...]
    shape: Shape
    overhangs: bool


class Placement(NamedTuple):
    """Where an operand or a result lies in a larger array, whose `shape` that is. In elements."""

    shape: Shape
    offset: int
    strides: tuple[int, ...]


class Geometry:
    """A program for operands of given shapes, on as few axes as their broadcasting allows.

    `shape` is the frame, of at least two axes and with each below `limit` if merging can be. The
    `arrays` are the operands and then the results. They also have the axes of parts, so `kept`
    gives their axis for each of the frame's. A column reduction has its unreduced shape, and a
    kernel may reduce those in `chunked` along the frame's `chunk_axis`, a chunk of rows at a time.
    With strided rows it reduces them along all the `inner_axes` instead.
    With `placements`, one for each of the `arrays`, all are parts of larger ones.
    """

    def __init__(
        self,
        program: RowProgram,
        shapes: Sequence[Shape],
        limit: float = math.inf,
        placements: Sequence[Placement] = (),
    ):
        self.program, self.full, self._placed = program, program.frame(shapes), placements
        unreduced = [result.shape(self.full, reduced=False) for result in program.results]
        self._runs = self._merge([*shapes, *(r.shape(self.full) for r in program.results)], limit)
        self.kept = [i for i, run in enumerate(self._runs) if not self._holds_parts(run)]
        self.shape = tuple(self.merged(self.full)[i] for i in self.kept)
        self.arrays = [self.merged(shape) for shape in (*shapes, *unreduced)]
        self.operands = len(shapes)
        self.placements = [
            own._replace(strides=tuple(own.strides[run[-1]] if run else 0 for run in self._runs))
            for own in placements
        ]
        self.inputs = [self._access(view, view.array) for view in program.views]
        self.outputs = [self._access(view, len(shapes) + view.array) for view in program.places]
        self.group_axes = self._among(program.groups)
        self.groups = math.prod(self.shape[axis] for axis in self.group_axes)
        self.inner_axes = self._among(range(program.ndim - 1 - program.inner, program.ndim - 1))

        in_one_unit = set(() if program.inner else self.group_axes)
        reduced = {
            len(shapes) + number: set(self._among(result.reduced)) - in_one_unit
            for number, result in enumerate(program.results)
            if result.wide
        }
        counts = Counter(axis for axes in reduced.values() for axis in axes if not program.inner)
        self.chunk_axis = max(
            sorted(counts), key=lambda a: (counts[a], self.shape[a]), default=None
        )
        along = {self.chunk_axis, *self.inner_axes}
        self.chunked = [array for array, axes in reduced.items() if axes & along]

    def _holds_parts(self, run: Sequence[int]) -> bool:
        return bool(run) and self.full[run[0]] == 1 and run[0] != self.program.ndim - 1

    def _merge(self, shapes: Sequence[Shape], limit: float) -> list[list[int]]:
        program, last = self.program, self.program.ndim - 1
        reduces_columns = any(result.reduced for result in program.results)
        counts_columns = program.reduces or program.column or program.cut_axes or reduces_columns
        keeps_row = counts_columns or program.inner or self._placed
        alone = {*program.cut_axes, *([last] if keeps_row else [])}
        runs: list[list[int]] = []
        previous = None
        for axis, length in enumerate(self.full):
            if length == 1 and axis not in alone:
                continue
            roles = axis in program.groups, axis >= last - program.inner
            kind = None if axis in alone else [*roles, *(s[axis] != 1 for s in shapes)]
            if (
                kind
                and kind == previous
                and length * math.prod(self.full[i] for i in runs[-1]) < limit
                and all(
                    shape[axis] == 1 or own.strides[runs[-1][-1]] == length * own.strides[axis]
                    for own, shape in zip(self._placed, shapes, strict=False)
                )
            ):
                runs[-1].append(axis)
            else:
                runs.append([axis])
            previous = kind
        missing = 2 - sum(not self._holds_parts(run) for run in runs)
        return [*([] for _ in range(missing)), *runs]

    def merged(self, shape: Shape) -> Shape:
        """The shape of an operand or a result on the merged axes."""
        return tuple(math.prod(shape[axis] for axis in run) for run in self._runs)

    def _among(self, axes: Sequence[int]) -> list[int]:
        """The axes of the merged frame that some of the program's have become."""
        return [i for i, at in enumerate(self.kept) if any(a in axes for a in self._runs[at])]

    def _access(self, view: View, array: int) -> Access:
        slices = [
            view.slices.get(run[0], slice(None)) if run else slice(None) for run in self._runs
        ]
        index = tuple(s if i in self.kept else s.start or 0 for i, s in enumerate(slices))
        shape = tuple(len(positions(slices[i], self.arrays[array][i])) for i in self.kept)
        whole = self.arrays[array]
        return Access(array, index, shape, View(array, dict(enumerate(slices))).overhangs(whole))

    def result_at(self, array: int) -> Result:
        return self.program.results[array - self.operands]

    def in_chunks(self, array: int, chunks: int) -> Shape:
        """The shape of an array, with this length along the chunk axis if it is `chunked`."""
        shape = list(self.arrays[array])
        if array in self.chunked and self.chunk_axis is not None:
            shape[self.kept[self.chunk_axis]] = chunks
        elif array in self.chunked:
            first, *others = self.inner_axes
            shape[first:-1] = chunks, *(1 for _ in others)
        return tuple(shape)

    @functools.cached_property
    def read(self) -> dict[Value, Access]:
        """The inputs that a kernel reads from memory."""
        pairs = zip(self.program.inputs, self.inputs, strict=True)
        return {value: access for value, access in pairs if value is not self.program.column}

    @functools.cached_property
    def buffers(self) -> dict[int, Value]:
        """The arrays that a kernel takes and makes, each with a value of its dtype."""
        pairs = (*self.read.items(), *zip(self.program.outputs, self.outputs, strict=True))
        return dict(sorted({access.array: value for value, access in pairs}.items()))

    @functools.cached_property
    def wide_outputs(self) -> list[int]:
        return [i for i, access in enumerate(self.outputs) if access.shape[-1] == self.shape[-1]]

    @functools.cached_property
    def extents(self) -> dict[Value, Extent]:
        """The extent of each value of an elementary program.

        An input has extent `ROW` only if it differs in every row, so that it is worth streaming.
        """
        found = dict.fromkeys(self.program.values, Extent.SCALAR)
        for value, (_, _, shape, _) in zip(self.program.inputs, self.inputs, strict=True):
            found[value] |= Extent.ROW if shape[:-1] == self.shape[:-1] else Extent.SCALAR
            found[value] |= Extent.COLUMN if shape[-1] == self.shape[-1] else Extent.SCALAR
        for step in self.program.steps:
            for value in step.operands:
                found[step.result] |= Extent.ROW if step.reduces else found[value]
        return found

    @functools.cached_property
    def wide(self) -> set[Value]:
        return {value for value, extent in self.extents.items() if Extent.COLUMN in extent}
