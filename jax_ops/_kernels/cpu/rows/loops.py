"""The loops of a kernel: over units of work, over the rows of a block, and along a row."""

import functools
import math
from collections.abc import Callable, Sequence

from jax_ops._kernels.cpu.llvm.function import Function, Stage
from jax_ops._kernels.cpu.llvm.targets import Target
from jax_ops._kernels.cpu.llvm.vector import BOOL, Vector
from jax_ops._kernels.cpu.rows import accumulators
from jax_ops._kernels.cpu.rows.accumulators import Accumulator
from jax_ops._kernels.cpu.rows.cursor import Cursor
from jax_ops._kernels.cpu.rows.layout import (
    SEGMENT,
    SUM_LANES,
    Layout,
    ceil_power_of_two,
)
from jax_ops._kernels.cpu.rows.memory import Buffer, Row
from jax_ops._kernels.cpu.rows.writer import Writer
from jax_ops._kernels.passes.interior import interior
from jax_ops._kernels.passes.sweeps import Sweep


def write(layout: Layout, target: Target) -> tuple[Function, list[Stage]]:
    """The code of a kernel, and its stages."""
    writer = _Writer(layout, target)
    return writer.code, writer.by_segments() if layout.split else writer.by_blocks()


class _Writer(Writer):
    def _runs(self, length: int) -> tuple[int, Callable[[Vector], tuple[Vector, Vector]]]:
        """How many runs of rows the threads share, and the first row and the end of each.

        A run has `length` rows, or with a column reduction all the rows of a chunk.
        """
        layout, axis = self.layout, self.layout.geometry.chunk_axis
        if axis is None:
            return -(-layout.rows // length), lambda run: (
                run * length,
                ((run + 1) * length).apply("min", layout.rows),
            )
        along, inner = layout.shape[axis], math.prod(layout.shape[axis + 1 : -1])

        def ends(run: Vector) -> tuple[Vector, Vector]:
            before, first = run // layout.chunks * along, run % layout.chunks * layout.chunk
            end = (first + layout.chunk).apply("min", along)
            return (before + first) * inner, (before + end) * inner

        return math.prod(layout.shape[:axis]) * layout.chunks, ends

    def by_blocks(self) -> list[Stage]:
        layout, code = self.layout, self.code
        runs, ends = self._runs(layout.block)
        lanes, memory = layout.abreast, self.memory
        abreast = functools.partial(code.loop, 0, layout.block, lanes)

        def block(end: Vector, first: Vector) -> None:
            count = (end - first).apply("min", layout.block) if layout.block > 1 else 1

            def each_row(work: Callable[[Row], None]) -> None:
                code.loop(0, count, 1, lambda at: work(Row(first + at, at)))

            def move(copy: Callable[..., None], buffers: list[Buffer]) -> None:
                """Whole vectors of numbers where they lie side by side and the block is full."""
                dense = [b for b in buffers if memory.is_dense(b) and not layout.block % lanes]
                if others := [b for b in buffers if b not in dense]:
                    each_row(functools.partial(copy, others))
                if dense:
                    code.either(
                        code.index(count).equals(layout.block),
                        lambda: abreast(lambda at: copy(dense, Row(first + at, at), lanes)),
                        lambda: each_row(functools.partial(copy, dense)),
                    )

            move(memory.take_numbers, self.taken)
            for sweep in layout.sweeps:
                abreast(functools.partial(self._prologue, sweep, lanes))
                for step in sweep.over_groups:
                    self._over_groups(step, code.index(0))
                if sweep.reductions or sweep.outputs:
                    each_row(functools.partial(self._whole_row, sweep))
                if sweep.reductions and layout.segments == 1:
                    abreast(functools.partial(self._totals, sweep))
            move(memory.give_numbers, self.given)

        def run(unit: Vector) -> None:
            first, end = ends(unit)
            code.loop(first, end, layout.block, functools.partial(block, end))

        self._stage(runs, run)
        return self.stages

    def by_segments(self) -> list[Stage]:
        layout, code, memory = self.layout, self.code, self.memory
        runs, ends = self._runs(1)

        def partials(sweep: Sweep, row: Row, sums: list[Accumulator], at: Vector) -> list[Vector]:
            pairs = zip(sweep.reductions, sums, strict=True)
            return [code.load(memory.partial(s.result, row, at), a.dtype, 1) for s, a in pairs]

        def between(before: Sweep | None, sweep: Sweep, unit: Vector) -> None:
            row = Row(unit, unit)
            if before is None:
                memory.take_numbers(self.taken, row)
            else:
                self._reduce(before, row, functools.partial(partials, before, row))
            self._prologue(sweep, 1, unit)
            if sweep is layout.sweeps[-1]:
                memory.give_numbers(self.given, row)

        def segment(sweep: Sweep, at: Vector, number: Vector) -> None:
            row = Row(number, number)
            found = self._segment(sweep, row, self._accumulators(sweep), at)
            for step, x in zip(sweep.reductions, found, strict=True):
                code.store(memory.partial(step.result, row, at), x)

        def run(sweep: Sweep, unit: Vector) -> None:
            work = functools.partial(segment, sweep, unit % layout.segments)
            code.loop(*ends(unit // layout.segments), 1, work)

        for before, sweep in zip([None, *layout.sweeps], layout.sweeps, strict=False):
            self._stage(layout.rows, functools.partial(between, before, sweep))
            if sweep.reductions or sweep.outputs:
                self._stage(runs * layout.segments, functools.partial(run, sweep))
        return self.stages

    def _accumulators(self, sweep: Sweep) -> list[Accumulator]:
        return [accumulators.for_step(step, self.program) for step in sweep.reductions]

    def _open_lanes(self, sums: Accumulator) -> int:
        """The lanes that a row of one segment leaves to be finished together with other rows'."""
        in_register = self.code.target.register_bytes // sums.dtype.itemsize
        return min(self.layout.abreast, self.layout.lanes, in_register)

    def _whole_row(self, sweep: Sweep, row: Row) -> None:
        if self.layout.segments > 1:
            return self._reduce(sweep, row, functools.partial(self._segment, sweep, row))
        found = self._segment(sweep, row, self._accumulators(sweep), self.code.index(0), False)
        for step, x in zip(sweep.reductions, found, strict=True):
            size = x.count * x.dtype.itemsize
            self.code.store(self.memory.lanes_of(step.result, row.slot, size), x)

    def _totals(self, sweep: Sweep, at: Vector) -> None:
        """Finish the reductions of the rows abreast. Rows past the end give rubbish."""
        for step, sums in zip(sweep.reductions, self._accumulators(sweep), strict=True):
            lanes = self._open_lanes(sums)
            size = lanes * sums.dtype.itemsize
            for first in range(0, self.layout.abreast, lanes):
                places = (
                    self.memory.lanes_of(step.result, at + (first + i), size) for i in range(lanes)
                )
                total = sums.finish_together([self.code.load(p, sums.dtype, lanes) for p in places])
                self.memory.keep(step.result, at + first, sums.result(total, self.converter))

    def _reduce(self, sweep: Sweep, row: Row, of_segment: Callable[..., list[Vector]]) -> None:
        """Combine the results of a row's segments in order, and keep the totals."""
        sums = self._accumulators(sweep)

        def add(at: Vector, *totals: Vector) -> list[Vector]:
            parts = zip(sums, totals, of_segment(sums, at), strict=True)
            return [s.combine(total, x.astype(s.total_dtype)) for s, total, x in parts]

        empty = [self.code.constant(s.identity, s.total_dtype, 1) for s in sums]
        totals = self.code.loop(0, self.layout.segments, 1, add, empty)
        for step, s, total in zip(sweep.reductions, sums, totals, strict=True):
            self.memory.keep(step.result, row.slot, s.result(total, self.converter))

    def _segment(
        self, sweep: Sweep, row: Row, sums: list[Accumulator], at: Vector, finish: bool = True
    ) -> list[Vector]:
        """Sweep one segment of a row. Its reductions `finish`, or leave their `_open_lanes`."""
        layout, code = self.layout, self.code
        lanes, width = layout.lanes, layout.width
        outputs = [self.program.outputs[i] for i in sweep.outputs]
        reduced = [step.operands[0] for step in sweep.reductions]
        numbers = {
            x: self.memory.recall(x, row.slot, 1).splat(lanes)
            for x in self._numbers_for(sweep.steps, [*outputs, *reduced])
        }
        # Narrow vectors take turns at the partial sums of a wide one.
        turns = max(1, min(SUM_LANES, ceil_power_of_two(width)) // lanes)
        owners = [s for s in sums for _ in range(turns if s.is_ordered else 1)]
        partials = [code.constant(s.identity, s.dtype, lanes) for s in owners]
        cursor = Cursor(self.memory, sweep, row)

        def by_owner(partials: Sequence[Vector]) -> list[list[Vector]]:
            return [[x for x, o in zip(partials, owners, strict=True) if o is s] for s in sums]

        # Most of a stencil's row needs neither the tests of its edges nor guarded loads.
        inner = interior(sweep.steps, self.program.column, width, lanes)
        is_stencil = any(buffer.overhangs for buffer in cursor.inputs)
        has_interior = is_stencil and 2 * (inner.end - inner.begin) >= width
        safe_length = cursor.safe_length(inner.begin, inner.end) if has_interior else None

        def visit_whole(column: Vector, *partials: Vector) -> list[Vector]:
            anywhere = functools.partial(visit, lanes, column, *partials)
            if safe_length is None:
                return anywhere()
            is_inner = column - inner.begin < safe_length
            return code.either(is_inner, functools.partial(anywhere, is_inner=True), anywhere)

        def visit(
            count: int, column: Vector, *partials: Vector, is_inner: bool = False
        ) -> list[Vector]:
            start, known = len(code.lines), inner.known if is_inner else {}
            values = numbers | cursor.read(column, count, is_inner)
            values |= {x: code.constant(answer, BOOL, lanes) for x, answer in known.items()}
            self._evaluate([s for s in sweep.steps if s.result not in known], values, lanes)
            cursor.write(column, count, lambda x: self._read(x, values, lanes))
            following = []
            for s, value, (first, *others) in zip(sums, reduced, by_owner(partials), strict=True):
                x = s.element(self._read(value, values, lanes), self.converter)
                x = x.resized(count).resized(lanes, s.identity)
                following += [*others, s.advance(first, x)]
            if is_inner == has_interior and (count == lanes or width < lanes):
                self.lines_per_element += len(code.lines) - start
            return following

        whole, left_over = width // lanes * lanes, width % lanes
        last = at.equals(layout.segments - 1)
        if whole:
            begin, end = (
                (0, whole)
                if layout.segments == 1
                else (at * SEGMENT, last.select(whole, (at + 1) * SEGMENT))
            )
            partials = code.loop(begin, end, lanes, visit_whole, partials)
        if left_over:
            rest = functools.partial(visit, left_over, code.index(whole), *partials)
            partials = rest() if layout.segments == 1 else code.changed_when(last, partials, rest)
        pairs = zip(sums, by_owner(partials), strict=True)
        return [s.finish(own, 1 if finish else self._open_lanes(s)) for s, own in pairs]
