"""The loops of a score kernel: over units, blocks, rounds and tiles."""

import functools
from collections.abc import Callable, Sequence

from jax_ops._kernels.cpu.llvm.function import Function, Stage
from jax_ops._kernels.cpu.llvm.targets import Target
from jax_ops._kernels.cpu.llvm.vector import Vector
from jax_ops._kernels.cpu.scores import estimate, rows
from jax_ops._kernels.cpu.scores.layout import Layout
from jax_ops._kernels.cpu.scores.matrices import Count
from jax_ops._kernels.cpu.scores.places import At, Block, Places
from jax_ops._kernels.cpu.scores.tiles import Tile, mask_inputs, stored_length
from jax_ops._kernels.ir.steps import Value
from jax_ops._kernels.passes import costs, inexact
from jax_ops._kernels.passes.rounds import Round


def write(layout: Layout, target: Target) -> tuple[Function, list[Stage]]:
    """The code of a kernel, and its stages."""
    code, work = Function(target), costs.in_bytes(estimate.of(layout))
    writer = _Writer(code, layout)
    unit = writer.segment if layout.segments else writer.chunk
    code.loop(code.argument("begin"), code.argument("end"), 1, unit)
    if not layout.segments:
        return code, [Stage(layout.positions * layout.chunks, work)]
    blocks, rounds = layout.positions * layout.blocks, len(layout.rounds.all)
    return code, [
        *[Stage(layout.segments, work // (blocks * rounds))] * rounds,
        Stage(1, 0),
    ] * blocks


def _digits(number: Vector, lengths: Sequence[int]) -> list[Vector]:
    found: list[Vector] = []
    for length in reversed(lengths):
        found.insert(0, number % length)
        number //= length
    return found


class _Writer(Places):
    def _position(self, number: Vector) -> At:
        outer = self.layout.outer
        return dict(zip(outer, _digits(number, [self.layout.frame[i] for i in outer]), strict=True))

    def _block(self, at: At, number: Vector, segment: Count, chunk: Count) -> Block:
        layout = self.layout
        *stacked, own = _digits(number, layout.block_grid)
        first = (own * layout.block).apply("min", layout.rows - layout.block)
        at = {**at, **dict(zip(layout.stacked, stacked, strict=True)), self.program.row_axis: first}
        repeated = own * layout.block - first if layout.rows % layout.block else 0
        return Block(at, repeated, segment, chunk)

    def _tiles(self, block: Block, body: Callable[[Tile], None]) -> None:
        tiles, segments = self.layout.tiles, self.layout.segments
        ends = [(block.segment + n) * tiles // segments for n in (0, 1)] if segments else [0, tiles]
        self.code.loop(ends[0], ends[1], 1, lambda number: body(Tile(self, block, number)))

    def segment(self, number: Vector) -> None:
        """A stage is one round of one block, or the end of the block."""
        layout, code = self.layout, self.code
        lengths = layout.positions, layout.blocks, len(layout.rounds.all) + 1
        position, block_number, stage = _digits(code.argument("stage"), lengths)
        block = self._block(self._position(position), block_number, number, 0)
        for i, own in enumerate(layout.rounds.all):
            with code.when(stage.equals(i)):
                rows.prepare(self, block, own)
                self._round(block, own, block_number.equals(0))
        with code.when(stage.equals(len(layout.rounds.all))):
            rows.finish(self, block)

    def chunk(self, number: Vector) -> None:
        """The blocks take turns among the chunks, as a causal mask makes the later ones longer."""
        layout, outputs = self.layout, self.program.column_outputs
        position, chunk = _digits(number, (layout.positions, layout.chunks))
        at = self._position(position)

        def begin(tile: Tile) -> None:
            for x in layout.column_factors:
                tile.pack(x)
            for i in outputs:
                tile.clear(i)

        def end(tile: Tile) -> None:
            for i in outputs:
                tile.flush(i)

        def run(block_number: Vector) -> None:
            block, is_first = self._block(at, block_number, 0, chunk), block_number.equals(chunk)
            if layout.masks:
                self._with_masks(block)
            for own in () if layout.masks else layout.rounds.all:
                rows.prepare(self, block, own)
                self._round(block, own, is_first)
            rows.finish(self, block)

        if layout.masks:
            self._forget(list(layout.column_factors))
        if layout.whole:
            self._tiles(Block(at), begin)
        self.code.loop(chunk, layout.blocks, layout.chunks, run)
        if layout.whole and outputs:
            self._tiles(Block(at, chunk=chunk), end)

    def _round(self, block: Block, own: Round, is_first: Vector) -> None:
        is_last = own is self.layout.rounds.all[-1]
        outputs = self.program.column_outputs if is_last and not self.layout.whole else []

        def run(tile: Tile) -> None:
            for i in outputs:
                tile.clear(i)
            tile.run(own, tile.length)
            for i in outputs:
                tile.flush(i, is_first)

        self._tiles(block, run)

    def _forget(self, values: Sequence[Value]) -> None:
        for x in values:
            self.fill(self.magnitude(x), 8, 0)

    def _measure_inputs(self, block: Block) -> None:
        """Start the magnitudes of the rows' factors, and find those of the columns' numbers."""
        program = self.program
        self._forget([matmul.first for matmul in program.scores.values()])
        self._forget([matmul.factor for matmul in program.column_matmuls.values()])

        def measure(x: Value, column: Vector) -> None:
            bits = self.operand(x, block.at, 0, program.column_axis).load(0, column, 1)
            self.measure(x, self.converter.from_bits(bits, x.dtype))

        for x in filter(inexact.is_float, program.inputs):
            if (
                program.is_wide(x)
                and program.row_axis not in program.varies[x]
                and not self.depth(x)
            ):
                self._forget([x])
                self.code.loop(0, self.layout.columns, 1, functools.partial(measure, x))

    def _with_masks(self, block: Block) -> None:
        """Skip the dead columns. Unless that is proved right before the last round, start again."""
        code, (*rounds, last) = self.code, self.layout.rounds.all

        def find(tile: Tile) -> None:
            code.store(stored_length(self, tile.number).address, tile.live_length())

        def revive(tile: Tile) -> None:
            code.store(stored_length(self, tile.number).address, code.index(tile.length))

        def run(own: Round, tile: Tile) -> None:
            length = stored_length(self, tile.number).load(0, 0, 1)
            with code.when(length > 0):
                tile.run(own, length)

        def attempt(is_second: Vector) -> list[Vector]:
            for own in rounds:
                rows.prepare(self, block, own)
                self._tiles(block, functools.partial(run, own))
            rows.prepare(self, block, last)
            is_done = is_second | rows.may_skip_all(self, block)
            with code.when(~is_done):
                self._tiles(block, revive)
            return [is_done]

        def unless_done(number: Vector, is_done: Vector) -> list[Vector]:
            return code.changed_when(~is_done, [is_done], lambda: attempt(number.equals(1)))

        self._measure_inputs(block)
        rows.keep(self, block, mask_inputs(self)[0])
        self._tiles(block, find)
        code.loop(0, 2, 1, unless_done, [code.constant(False, bool)])
        self._tiles(block, functools.partial(run, last))
