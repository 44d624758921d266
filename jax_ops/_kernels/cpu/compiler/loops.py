"""The loops of a kernel: over units of work, over the rows of a block, and along a row."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jax_ops._kernels.cpu.compiler import dtypes, steps
from jax_ops._kernels.cpu.compiler.ir import INDEX, Function, Vector
from jax_ops._kernels.cpu.compiler.layout import (
    SEGMENT,
    SUM_LANES,
    Layout,
    ceil_power_of_two,
)
from jax_ops._kernels.cpu.compiler.memory import Cursor, Memory, Row
from jax_ops._kernels.cpu.compiler.steps import Accumulator
from jax_ops._kernels.cpu.compiler.targets import Target
from jax_ops._kernels.rows.bounds import UNBOUNDED, bounds, never_nan
from jax_ops._kernels.rows.program import Step, Value
from jax_ops._kernels.rows.shapes import Extent
from jax_ops._kernels.rows.sweeps import Sweep

# `Entry` in src/rows.h.
_HEADER = """\
define void @rows(ptr noalias %buffers, ptr noalias %scratch, i64 %stage, i64 %begin, i64 %end,
                  ptr %library, i1 %aligned) nounwind "min-legal-vector-width"="512" {
entry:"""
# One line of IR takes about as long, for each element, as reading this many bytes from memory.
_BYTES_PER_LINE = 0.15
_Values = dict[Value, Vector]


class Stage(NamedTuple):
    """Units of work that threads may share. `work` is their time, as bytes read from memory."""

    units: int
    work: int


def write(layout: Layout, target: Target) -> tuple[str, list[Stage]]:
    """The LLVM module of a kernel, and its stages."""
    writer = _Writer(layout, target)
    stages = writer.by_segments() if layout.split else writer.by_blocks()
    code = writer.code
    return "\n".join([*code.declarations, _HEADER, *code.lines, "ret void", "}"]), stages


class _Writer:
    def __init__(self, layout: Layout, target: Target) -> None:
        self.layout, self.program = layout, layout.program
        self.code = Function(target)
        self.code.lines += steps.LIBRARY_ARGUMENTS
        self.converter = dtypes.Converter(target.has_float16)
        self.memory = Memory(self.code, layout, self.converter)
        self.bounds, self.never_nan = bounds(self.program), never_nan(self.program)
        self.magnitudes = {step.result for step in self.program.steps if step.name == "abs"}
        self.stages: list[Stage] = []
        self.lines_per_element = 0

    def by_blocks(self) -> list[Stage]:
        layout = self.layout

        def block(unit: Vector) -> None:
            first = unit * layout.block
            count = (
                (layout.rows - first).apply("min", layout.block)
                if layout.rows % layout.block
                else layout.block
            )

            def each_row(work: Callable[[Row], None]) -> None:
                self.code.loop(0, count, 1, lambda at: work(Row(first + at, at)))

            each_row(self.memory.take_numbers)
            for sweep in layout.sweeps:
                self._prologue(sweep, self.code.index(0), layout.block)
                if sweep.reductions or sweep.outputs:
                    each_row(functools.partial(self._whole_row, sweep))
            each_row(self.memory.give_numbers)

        self._stage(-(-layout.rows // layout.block), block)
        return self.stages

    def by_segments(self) -> list[Stage]:
        layout = self.layout

        def between(before: Sweep | None, sweep: Sweep, unit: Vector) -> None:
            row = Row(unit, unit)
            if before is None:
                self.memory.take_numbers(row)
            else:
                self._reduce(
                    before, row, lambda sums, at: [self.memory.partial(s, row, at) for s in sums]
                )
            self._prologue(sweep, unit, 1)
            if sweep is layout.sweeps[-1]:
                self.memory.give_numbers(row)

        def segment(sweep: Sweep, unit: Vector) -> None:
            number, at = unit // layout.segments, unit % layout.segments
            row, sums = Row(number, number), self._accumulators(sweep)
            for accumulator, x in zip(sums, self._segment(sweep, row, sums, at), strict=True):
                self.memory.set_partial(accumulator, row, at, x)

        for before, sweep in zip([None, *layout.sweeps], layout.sweeps, strict=False):
            self._stage(layout.rows, functools.partial(between, before, sweep))
            if sweep.reductions or sweep.outputs:
                self._stage(layout.rows * layout.segments, functools.partial(segment, sweep))
        return self.stages

    def _stage(self, units: int, unit: Callable[[Vector], None]) -> None:
        stage, begin, end = (
            Vector(self.code, INDEX, 1, f"%{n}") for n in ("stage", "begin", "end")
        )
        self.lines_per_element = 0
        with self.code.when(stage.equals(len(self.stages))):
            self.code.loop(begin, end, 1, unit)
            if self.memory.streams:
                self.code.fence()
        cost = (
            self.lines_per_element
            and self.memory.bytes_per_element + _BYTES_PER_LINE * self.lines_per_element
        )
        self.stages.append(Stage(units, int(cost * math.prod(self.layout.shape))))

    def _read(self, value: Value, values: _Values, lanes: int) -> Vector:
        return values[value] if value in values else self.memory.constant(value, lanes)

    def _evaluate(self, todo: Sequence[Step], values: _Values, lanes: int) -> None:
        for step in todo:
            operands = [self._read(x, values, lanes) for x in step.operands]
            first = step.operands[0]
            known = self.bounds.get(first, UNBOUNDED), first not in self.never_nan
            values[step.result] = steps.evaluate(step, operands, self.converter, known)

    def _numbers_for(self, todo: Sequence[Step], more: Sequence[Value] = ()) -> list[Value]:
        """The values with one number a row that these steps take from their slots."""
        made = {step.result for step in todo}
        used = dict.fromkeys([*(x for step in todo for x in step.operands), *more])
        waiting = (x for x in used if x in self.layout.slots and x not in made)
        return [x for x in waiting if Extent.COLUMN not in self.layout.extents[x]]

    def _prologue(self, sweep: Sweep, at: Vector, lanes: int) -> None:
        """Compute the new numbers of `lanes` rows at once. Rows past the end compute rubbish."""
        values = {x: self.memory.recall(x, at, lanes) for x in self._numbers_for(sweep.prologue)}
        self._evaluate(sweep.prologue, values, lanes)
        for step in sweep.prologue:
            if step.result in self.layout.slots:
                self.memory.keep(step.result, at, values[step.result])

    def _accumulators(self, sweep: Sweep) -> list[Accumulator]:
        return [Accumulator(s, s.operands[0] in self.magnitudes) for s in sweep.reductions]

    def _whole_row(self, sweep: Sweep, row: Row) -> None:
        self._reduce(sweep, row, functools.partial(self._segment, sweep, row))

    def _reduce(self, sweep: Sweep, row: Row, of_segment: Callable[..., list[Vector]]) -> None:
        """Combine the results of a row's segments in order, and keep the totals."""
        sums = self._accumulators(sweep)

        def add(at: Vector, *totals: Vector) -> list[Vector]:
            parts = zip(sums, totals, of_segment(sums, at), strict=True)
            return [s.combine(total, x.astype(s.total_dtype)) for s, total, x in parts]

        if self.layout.segments == 1:
            totals = of_segment(sums, self.code.index(0))
        else:
            empty = [self.code.constant(s.identity, s.total_dtype, 1) for s in sums]
            totals = self.code.loop(0, self.layout.segments, 1, add, empty)
        for accumulator, total in zip(sums, totals, strict=True):
            result = accumulator.step.result
            self.memory.keep(result, row.slot, self.converter.convert(total, result.dtype))

    def _segment(self, sweep: Sweep, row: Row, sums: list[Accumulator], at: Vector) -> list[Vector]:
        """Sweep one segment of a row, and give the results of its reductions."""
        layout, code = self.layout, self.code
        lanes, width = layout.lanes, layout.width
        outputs = [self.program.outputs[i] for i in sweep.outputs]
        reduced = [step.operands[0] for step in sweep.reductions]
        numbers = {
            x: self.memory.recall(x, row.slot, 1).shuffle([0] * lanes)
            for x in self._numbers_for(sweep.steps, [*outputs, *reduced])
        }
        # Narrow vectors take turns at the partial sums of a wide one.
        turns = max(1, min(SUM_LANES, ceil_power_of_two(width)) // lanes)
        owners = [s for s in sums for _ in range(turns if s.is_ordered else 1)]
        partials = [code.constant(s.identity, s.dtype, lanes) for s in owners]
        cursor = Cursor(self.memory, sweep, row)

        def by_owner(partials: Sequence[Vector]) -> list[list[Vector]]:
            return [[x for x, o in zip(partials, owners, strict=True) if o is s] for s in sums]

        def visit(count: int, column: Vector, *partials: Vector) -> list[Vector]:
            start = len(code.lines)
            values = numbers | cursor.read(column, count)
            self._evaluate(sweep.steps, values, lanes)
            cursor.write(column, count, lambda x: self._read(x, values, lanes))
            following = []
            for s, (first, *others) in zip(sums, by_owner(partials), strict=True):
                x = self._read(s.step.operands[0], values, lanes).astype(s.dtype)
                x = x.resized(count).resized(lanes, s.identity)
                following += [*others, s.combine(first, x)]
            self.lines_per_element += (
                len(code.lines) - start if count == lanes or width < lanes else 0
            )
            return following

        whole, left_over = width // lanes * lanes, width % lanes
        last = at.equals(layout.segments - 1)
        if whole:
            begin, end = (
                (0, whole)
                if layout.segments == 1
                else (at * SEGMENT, last.select(whole, (at + 1) * SEGMENT))
            )
            partials = code.loop(begin, end, lanes, functools.partial(visit, lanes), partials)
        if left_over:
            finish = functools.partial(visit, left_over, code.index(whole), *partials)
            partials = (
                finish() if layout.segments == 1 else code.changed_when(last, partials, finish)
            )
        return [s.finish(own) for s, own in zip(sums, by_owner(partials), strict=True)]
