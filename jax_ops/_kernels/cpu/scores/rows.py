"""What a score kernel does once for each row of a block: before a round, and after the last."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from jax_ops._kernels.cpu.llvm import dtypes
from jax_ops._kernels.cpu.llvm.vector import Vector
from jax_ops._kernels.cpu.scores.matrices import Matrix, copy, each
from jax_ops._kernels.cpu.scores.places import Block, Places, accumulator
from jax_ops._kernels.ir.steps import Step, Value
from jax_ops._kernels.passes.masks import may_skip
from jax_ops._kernels.passes.rounds import Round


class RowNumbers:
    """The values of a few rows of a block, from the numbered one on."""

    def __init__(self, places: Places, block: Block, row: Vector) -> None:
        self.places, self.row, self.lanes = places, row, lanes_of(places)
        axis = places.program.row_axis
        self.at = {**block.at, axis: row + block.at[axis]}
        self.get = places.values(self.lanes, self._leaf)

    def _leaf(self, x: Value) -> Vector | None:
        places, code, step = self.places, self.places.code, self.places.program.maker(x)
        if step:
            return self._total(step) if step.reduces else None
        source = places.operand(x, self.at, 0, places.program.row_axis)
        if source.strides[1] > 1:
            near = source._replace(address=code.reserve(8 * self.lanes), strides=(0, 1))
            copy(near, source, (1, self.lanes), code.store)
            source = near
        own = places.converter.from_bits(
            source.load(0, 0, self.lanes if source.strides[1] else 1), x.dtype
        )
        return own if source.strides[1] else own.splat(self.lanes)

    def _total(self, step: Step) -> Vector:
        places, sums = self.places, accumulator(step)

        def add(segment: Vector, total: Vector) -> list[Vector]:
            return [sums.combine(total, places.total(step, segment).load(0, self.row, self.lanes))]

        empty = places.code.constant(sums.identity, sums.total_dtype, self.lanes)
        (total,) = places.code.loop(0, max(places.layout.segments, 1), 1, add, [empty])
        return sums.result(total, places.converter)

    def like(self, number: Any, value: Value) -> Vector:
        return self.places.code.constant(number, dtypes.in_registers(value.dtype), self.lanes)

    def evaluate(self, step: Step, operands: Sequence[Vector]) -> Vector:
        return self.places.evaluate(step, operands)

    def magnitude(self, value: Value) -> Vector:
        bits = self.places.magnitude(value).load(0, 0, 8).halved(lambda x, y: x.apply("max", y))
        return bits.view(dtypes.in_registers(value.dtype)).splat(self.lanes)

    def length(self, axis: int) -> int:
        return self.places.layout.frame[axis]


def lanes_of(places: Places) -> int:
    """Few lanes make short code."""
    return min(places.layout.lanes, 8)


def each_few(places: Places, block: Block, body: Callable[[RowNumbers], None]) -> None:
    places.code.loop(
        0, places.layout.block, lanes_of(places), lambda row: body(RowNumbers(places, block, row))
    )


def keep(places: Places, block: Block, values: Sequence[Value]) -> None:
    """Put these row values where a sweep finds them."""

    def write(rows: RowNumbers) -> None:
        for x in values:
            places.keep(places.of_rows(x).at(0, rows.row), x, rows.get(x))

    if values:
        each_few(places, block, write)


def prepare(places: Places, block: Block, own: Round) -> None:
    """Pack the factors of the rows that a round needs, and clear its sums."""
    program, layout, code = places.program, places.layout, places.code
    keep(places, block, own.row_values)

    def turn(x: Value, row: Vector) -> None:
        at = {**block.at, program.row_axis: row + block.at[program.row_axis]}
        places.pack(places.turned(x, row).turned, x, at, program.row_axis, layout.lanes)

    for x in dict.fromkeys(program.scores[x].first for x in own.makes if x in program.scores):
        code.loop(0, layout.block, layout.lanes, functools.partial(turn, x))
    for step in own.reductions:
        places.fill(places.total(step, block.segment), layout.block, accumulator(step).identity)
    if own is not layout.rounds.all[-1]:
        return
    for x, matmul in program.row_matmuls.items():
        count = layout.block * layout.frame[matmul.depth]
        places.fill(places.row_product(x, block.segment), count, 0)
    for x, i in {matmul.factor: i for i, matmul in program.column_matmuls.items()}.items():
        places.pack(places.straight(i), x, block.at, program.row_axis, layout.block)


def may_skip_all(places: Places, block: Block) -> Vector:
    """Whether the columns that any of the masks rules out change no result of the block."""

    def prove(row: Vector, holds: Vector) -> list[Vector]:
        rows = RowNumbers(places, block, row)
        for mask in places.layout.masks:
            holds &= ~(~may_skip(places.program, mask, rows)).any()
        return [holds]

    start = places.code.constant(True, bool)
    return places.code.loop(0, places.layout.block, lanes_of(places), prove, [start])[0]


def finish(places: Places, block: Block) -> None:
    """Write the results that have no column axis, but for the rows that another block has."""
    program, layout, code = places.program, places.layout, places.code
    numbers = [
        i for i, result in enumerate(program.results) if program.column_axis not in result.axes
    ]
    plain = [program.outputs[i] for i in numbers if program.outputs[i] not in program.row_matmuls]
    sources: dict[Value, Matrix] = {
        x: Matrix(code, code.reserve(8 * layout.block), (0, 1), dtypes.raw(x.dtype)) for x in plain
    }

    def write(rows: RowNumbers) -> None:
        for x, source in sources.items():
            code.store(source.at(0, rows.row), places.converter.to_bits(rows.get(x), x.dtype))

    if plain:
        each_few(places, block, write)
    for x, matmul in program.row_matmuls.items():
        sources[x] = places.row_product(x, 0)
        each(code, 1, layout.segments, 1, functools.partial(_add_segment, places, x, matmul.depth))
    for i in numbers:
        x = program.outputs[i]
        depth = places.depth(x)
        target = places.result(i, block.at, depth, program.row_axis).part(0, block.repeated)
        shape = layout.frame[depth] if depth else 1, layout.block - block.repeated
        copy(target, sources[x].part(0, block.repeated), shape, code.store)


def _add_segment(places: Places, x: Value, depth: int, segment: Vector) -> None:
    def put(address: str, own: Vector) -> None:
        places.code.store(address, places.code.load(address, own.dtype, own.count) + own)

    shape = places.layout.frame[depth], places.layout.block
    copy(places.row_product(x, 0), places.row_product(x, segment), shape, put)
