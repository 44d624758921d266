"""The loops for strided rows: over blocks, over tiles along the rows, and over vectors of rows."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jax_ops._kernels.cpu.llvm.function import Function, Stage
from jax_ops._kernels.cpu.llvm.targets import Target
from jax_ops._kernels.cpu.llvm.vector import Vector
from jax_ops._kernels.cpu.rows.accumulators import Accumulator
from jax_ops._kernels.cpu.rows.layout import BLOCK_ROWS, CACHE_LINE
from jax_ops._kernels.cpu.rows.memory import Buffer, Row
from jax_ops._kernels.cpu.rows.strided_layout import SEGMENT, TILE, StridedLayout
from jax_ops._kernels.cpu.rows.writer import Writer
from jax_ops._kernels.ir.reducers import PROD
from jax_ops._kernels.ir.steps import Step, Value
from jax_ops._kernels.passes.sweeps import Sweep


class _Block(NamedTuple):
    """`size` rows, from the `first` on. It is this `unit` of all the blocks."""

    unit: Vector
    first: Row
    size: Vector

    def row(self, at: Vector) -> Row:
        return Row(self.first.number + at, self.first.slot + at)


def write(layout: StridedLayout, target: Target) -> tuple[Function, list[Stage]]:
    """The code of a kernel, and its stages."""
    writer = _Writer(layout, target)
    return writer.code, writer.by_segments() if layout.split else writer.by_blocks()


def _accumulator(step: Step) -> Accumulator:
    sums = Accumulator(step.reducer, step.result.dtype)
    if step.reducer is PROD:  # a tile's product might leave the range
        sums.dtype = sums.total_dtype
    return sums


class _Writer(Writer):
    layout: StridedLayout

    def by_blocks(self) -> list[Stage]:
        layout = self.layout

        def run(unit: Vector) -> None:
            block = self._block(unit)
            for before, sweep in zip([None, *layout.sweeps], layout.sweeps, strict=False):
                self._between(before, sweep, block)
                if sweep.reductions or sweep.outputs:
                    work = functools.partial(self._segment, sweep, block)
                    self.code.loop(0, layout.segments, 1, work)

        self._stage(layout.blocks, run)
        return self.stages

    def by_segments(self) -> list[Stage]:
        layout = self.layout

        def between(before: Sweep | None, sweep: Sweep, unit: Vector) -> None:
            self._between(before, sweep, self._block(unit))

        def segment(sweep: Sweep, unit: Vector) -> None:
            self._segment(sweep, self._block(unit // layout.segments), unit % layout.segments)

        for before, sweep in zip([None, *layout.sweeps], layout.sweeps, strict=False):
            self._stage(layout.blocks, functools.partial(between, before, sweep))
            if sweep.reductions or sweep.outputs:
                self._stage(layout.blocks * layout.segments, functools.partial(segment, sweep))
        return self.stages

    def _block(self, unit: Vector) -> _Block:
        layout = self.layout
        start = unit % layout.chunks * layout.block
        slot = unit * (layout.pitch + BLOCK_ROWS) if layout.split else self.code.index(0)
        size = (self.code.index(layout.span) - start).apply("min", layout.block)
        return _Block(unit, Row(unit // layout.chunks * layout.span + start, slot), size)

    def _vectors(self, block: _Block, work: Callable[[int, Vector], None]) -> None:
        """Give `work` the number of rows and the first one, for each vector of a block."""
        code, lanes = self.code, self.layout.lanes
        whole, left_over = block.size // lanes * lanes, self.layout.span % lanes
        if self.layout.span >= lanes:
            with code.when(whole > 0):
                code.loop(0, whole, lanes, functools.partial(work, lanes))
        if left_over:
            with code.when(whole < block.size):
                work(left_over, whole)

    def _is_abreast(self, buffer: Buffer) -> bool:
        """Whether a buffer has an element for each of the rows that lie side by side."""
        lengths = (buffer.shape[axis] for axis in self.layout.geometry.inner_axes)
        return math.prod(lengths) == self.layout.span

    def _move(self, copy: Callable[..., None], buffers: Sequence[Buffer], block: _Block) -> None:
        if dense := [b for b in buffers if self._is_abreast(b)]:
            self._vectors(block, lambda count, at: copy(dense, block.row(at), count))
        if others := [b for b in buffers if not self._is_abreast(b)]:
            self.code.loop(0, block.size, 1, lambda at: copy(others, block.row(at)))

    def _between(self, before: Sweep | None, sweep: Sweep, block: _Block) -> None:
        """The work on each row's numbers that comes ahead of a sweep."""
        layout, code, first = self.layout, self.code, block.first.slot
        if before is None:
            self._move(self.memory.take_numbers, self.taken, block)

        def numbers(at: Vector) -> None:
            for step in before.reductions if before else ():
                self._total(step, first + at)
            self._prologue(sweep, layout.lanes, first + at)

        code.loop(0, block.size, layout.lanes, numbers)
        for step in sweep.over_groups:
            work = functools.partial(self._over_groups, step)
            code.loop(first, first + block.size, layout.geometry.groups, work)
        if sweep is layout.sweeps[-1]:
            self._move(self.memory.give_numbers, self.given, block)

    def _partial(self, step: Step, segment: Vector, slot: Vector) -> str:
        size = _accumulator(step).total_dtype.itemsize
        position = (segment * self.layout.held + slot) * size
        return self.code.address(self.memory.slots, position + self.layout.partials[step.result])

    def _total(self, step: Step, slot: Vector) -> None:
        sums, code, lanes = _accumulator(step), self.code, self.layout.lanes

        def add(segment: Vector, total: Vector) -> list[Vector]:
            x = code.load(self._partial(step, segment, slot), sums.total_dtype, lanes)
            return [sums.combine(total, x)]

        empty = code.constant(sums.identity, sums.total_dtype, lanes)
        (total,) = code.loop(0, self.layout.segments, 1, add, [empty])
        self.memory.keep(step.result, slot, sums.result(total, self.converter))

    def _segment(self, sweep: Sweep, block: _Block, segment: Vector) -> None:
        layout, code, memory = self.layout, self.code, self.memory
        used = [memory.inputs[x] for x in sweep.reads if x in memory.inputs]
        used += (memory.outputs[i] for i in sweep.outputs)
        starts = {b.array: self._start(b, block) for b in used}

        def clear(at: Vector) -> None:
            for step in sweep.reductions:
                sums = _accumulator(step)
                empty = code.constant(sums.identity, sums.total_dtype, layout.lanes)
                code.store(self._partial(step, segment, block.first.slot + at), empty)

        def tile(first: Vector) -> None:
            ends = first, (first + TILE).apply("min", layout.width)
            self._vectors(block, functools.partial(self._tile, sweep, block, starts, segment, ends))

        code.loop(0, block.size, layout.lanes, clear)
        code.loop(
            segment * SEGMENT, ((segment + 1) * SEGMENT).apply("min", layout.width), TILE, tile
        )

    def _start(self, buffer: Buffer, block: _Block) -> str:
        if buffer.array in self.layout.geometry.chunked:
            return self.code.address(buffer.base, buffer.bytes_of(block.unit * self.layout.width))
        return self.memory.start(buffer, block.first.number)

    def _tile(
        self,
        sweep: Sweep,
        block: _Block,
        starts: dict[int, str],
        segment: Vector,
        ends: tuple[Vector, Vector],
        count: int,
        at: Vector,
    ) -> None:
        """Sweep a tile of the vector of `count` rows that begins `at` this one of the block."""
        layout, code, memory = self.layout, self.code, self.memory
        lanes, slot = layout.lanes, block.first.slot + at
        outputs = [memory.outputs[i] for i in sweep.outputs]
        reduced = [step.operands[0] for step in sweep.reductions]
        wanted = self._numbers_for(sweep.steps, [*(b.value for b in outputs), *reduced])
        numbers = {x: memory.recall(x, slot, lanes) for x in wanted}
        sums = list(map(_accumulator, sweep.reductions))

        def address(buffer: Buffer, column: Vector) -> str:
            is_abreast = self._is_abreast(buffer) and buffer.array not in layout.geometry.chunked
            offset = column * buffer.strides[-1] + (at if is_abreast else 0)
            return code.address(starts[buffer.array], buffer.bytes_of(offset))

        def fetch(buffer: Buffer, column: Vector) -> None:
            ahead = address(buffer, column + TILE)
            for line in range(0, buffer.bytes_of(count), CACHE_LINE):
                code.prefetch(code.address(ahead, line))

        def read(value: Value, column: Vector) -> Vector:
            if value is self.program.column:
                return column.astype(np.int32).splat(lanes)
            if not (buffer := memory.inputs.get(value)):
                return memory.recall(value, column * layout.pitch + at, lanes)
            if not self._is_abreast(buffer):
                return memory.load(buffer, address(buffer, column), 1, 1).splat(lanes)
            fetch(buffer, column)
            return memory.load(buffer, address(buffer, column), count, lanes)

        def visit(column: Vector, *partials: Vector) -> list[Vector]:
            start = len(code.lines)
            values = numbers | {x: read(x, column) for x in sweep.reads}
            self._evaluate(sweep.steps, values, lanes)
            for value in sweep.keeps:
                memory.keep(value, column * layout.pitch + at, values[value])
            for buffer in outputs:
                x, place = self._read(buffer.value, values, lanes), address(buffer, column)
                if buffer.array in layout.geometry.chunked:
                    x = self._across(buffer, place, x.resized(count), at)
                else:
                    fetch(buffer, column)
                    x = x.resized(count)
                code.store(place, self.converter.to_bits(x, buffer.dtype))
            elements = (self._read(x, values, lanes) for x in reduced)
            parts = zip(sums, partials, elements, strict=True)
            following = [s.combine(partial, x.astype(s.dtype)) for s, partial, x in parts]
            self.lines_per_element += (
                len(code.lines) - start if count == min(lanes, layout.span) else 0
            )
            return following

        empty = [code.constant(s.identity, s.dtype, lanes) for s in sums]
        found = code.loop(*ends, 1, visit, empty)
        for step, s, x in zip(sweep.reductions, sums, found, strict=True):
            place = self._partial(step, segment, slot)
            total = code.load(place, s.total_dtype, lanes)
            code.store(place, s.combine(total, x.astype(s.total_dtype)))

    def _across(self, buffer: Buffer, place: str, x: Vector, at: Vector) -> Vector:
        """A column reduction of the block so far: the lanes of `x`, and what `place` holds."""
        reducer = self.layout.geometry.result_at(buffer.array).reducer
        assert reducer
        sums = Accumulator(reducer, x.dtype)
        total = sums.finish([x.astype(sums.dtype).resized(self.layout.lanes, sums.identity)])
        earlier = self.memory.load(buffer, place, 1, 1).astype(sums.dtype)
        return at.equals(0).select(total, sums.combine(earlier, total)).astype(x.dtype)
