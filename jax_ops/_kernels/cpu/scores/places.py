"""Where a score kernel finds its arrays and its scratch memory, and the copies between the two."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jax_ops._kernels.cpu.llvm import dtypes
from jax_ops._kernels.cpu.llvm.function import Function
from jax_ops._kernels.cpu.llvm.vector import BOOL, Vector
from jax_ops._kernels.cpu.rows import steps
from jax_ops._kernels.cpu.rows.accumulators import Accumulator
from jax_ops._kernels.cpu.scores.layout import PADDING, Layout, spaced
from jax_ops._kernels.cpu.scores.matrices import Count, Matrix, copy
from jax_ops._kernels.ir.steps import Step, Value
from jax_ops._kernels.passes.bounds import bounds
from jax_ops._kernels.passes.rounds import table_size

# The position along some axes of the frame.
At = Mapping[int, Count]


class Block(NamedTuple):
    """Its first row is `at` some position. An earlier block had so many `repeated` rows of it."""

    at: At
    repeated: Count = 0
    segment: Count = 0
    chunk: Count = 0


def held(x: Value) -> np.dtype:
    """The dtype in which a value waits."""
    return np.dtype(np.uint8) if x.dtype == BOOL else dtypes.in_registers(x.dtype)


class Places:
    def __init__(self, code: Function, layout: Layout) -> None:
        self.code, self.layout, self.program = code, layout, layout.program
        self.converter = dtypes.Converter(code.target.has_float16)
        results = map(layout.result_shape, range(len(self.program.results)))
        self._shapes = [*layout.shapes, *results]
        count = len(self._shapes) + bool(layout.segments)
        self._bases = [code.buffer(number) for number in range(count)]
        self._views = dict(zip(self.program.inputs, self.program.views, strict=True))
        self._bounds = bounds(self.program)

    def _array(self, number: int, x: Value, at: At, axes: Sequence[int]) -> Matrix:
        shape, order = self._shapes[number], self.program.orders[number]
        strides = dict.fromkeys((*at, *axes), 0)
        for i, axis in enumerate(order):
            strides[axis] = math.prod(shape[j] for j in order[i + 1 :]) * (shape[axis] > 1)
        offset = self.code.index(0)
        for axis in (axis for axis in at if strides[axis]):
            offset += self.code.index(at[axis]) * (strides[axis] * x.dtype.itemsize)
        first, second = (strides[axis] if axis else 0 for axis in axes)
        address = self.code.address(self._bases[number], offset)
        return Matrix(self.code, address, (first, second), dtypes.raw(x.dtype))

    def operand(self, x: Value, at: At, *axes: int) -> Matrix:
        """The elements of an input from a position on, along two axes. 0 stands for none."""
        view = self._views[x]
        return self._array(view.array, x, {**at, 0: view.slices[0].start}, axes)

    def result(self, number: int, at: At, *axes: int) -> Matrix:
        return self._array(len(self.layout.shapes) + number, self.program.outputs[number], at, axes)

    def slot(
        self, key: Hashable, dtype: np.dtype, shape: tuple[int, int], number: Count = 0
    ) -> Matrix:
        """One of the dense matrices that lie one after another in a slot."""
        in_scratch = key in self.layout.scratch[0]
        offsets, _ = self.layout.scratch if in_scratch else self.layout.workspace
        offset = number * (math.prod(shape) * dtype.itemsize) + offsets[key]
        address = self.code.address("%scratch" if in_scratch else self._bases[-1], offset)
        return Matrix(self.code, address, (shape[1], 1), dtype)

    def of_rows(self, x: Value) -> Matrix:
        return self.slot(("row", x), held(x), (1, self.layout.block))

    def of_tile(self, x: Value) -> Matrix:
        """A matmul's scores or an input, for a tile's columns and one group."""
        dtype = x.dtype if x in self.program.scores else dtypes.raw(x.dtype)
        return self.slot(("tile", x), dtype, (self.layout.tile, self.layout.lanes))

    def table(self, x: Value, tile: Vector, row: Vector) -> Matrix:
        """Values of any size start at the same bytes, so one may replace another in place."""
        layout, own = self.layout, held(x)
        shape = layout.tile, layout.lanes * table_size(x) // own.itemsize
        number = tile * (layout.block // layout.lanes) + row // layout.lanes
        return self.slot(("table", layout.rounds.tables[x]), own, shape, number)

    def factor(self, x: Value) -> Matrix:
        """Scores for a matmul, for a tile's columns and all the rows of a block."""
        return self.slot(("factor", x), x.dtype, (self.layout.tile, spaced(self.layout.block)))

    def total(self, step: Step, segment: Count) -> Matrix:
        """Those of a row reduction."""
        dtype = accumulator(step).total_dtype
        return self.slot(("total", step.result), dtype, (1, self.layout.block), segment)

    def row_product(self, x: Value, segment: Count) -> Matrix:
        shape = self.layout.frame[self.program.row_matmuls[x].depth], self.layout.block
        return self.slot(("total", x), x.dtype, shape, segment)

    def turned(self, x: Value, row: Vector) -> Matrix:
        """A factor of the rows, with its depth first, for one group."""
        shape = self.layout.frame[self.depth(x)], self.layout.lanes
        return self.slot(("turned", x), x.dtype, shape, row // self.layout.lanes)

    def straight(self, output: int) -> Matrix:
        x = self.program.column_matmuls[output].factor
        shape = self.layout.block, spaced(self.layout.padded_width(output))
        return self.slot(("straight", x), x.dtype, shape)

    def packed(self, x: Value, tile: Vector) -> Matrix:
        """A tile of a factor of the columns. It lies as its array does."""
        layout, depth = self.layout, self.depth(x)
        order = self.program.orders[self._views[self.program.source(x)].array]
        number, shape = tile if layout.whole else 0, (layout.tile, layout.frame[depth])
        if order.index(self.program.column_axis) < order.index(depth):
            return self.slot(("packed", x), x.dtype, (shape[0], spaced(shape[1])), number)
        return self.slot(("packed", x), x.dtype, shape[::-1], number).turned

    def column_sums(self, output: int, tile: Vector) -> Matrix:
        layout, x = self.layout, self.program.outputs[output]
        shape = layout.tile, layout.padded_width(output)
        return self.slot(("sums", output), held(x), shape, tile if layout.whole else 0)

    def depth(self, x: Value) -> int:
        return next(iter(self.program.varies[x].intersection(self.program.depths)), 0)

    def magnitude(self, x: Value) -> Matrix:
        """The bits of the largest ones so far, in 8 lanes."""
        return self.slot(("magnitude", x), np.dtype(f"int{8 * held(x).itemsize}"), (1, 8))

    def tile_length(self, tile: Vector) -> Count:
        """The number of its columns."""
        layout = self.layout
        if layout.tiles == 1 or not layout.columns % layout.tile:
            return min(layout.columns, layout.tile)
        return (layout.columns - tile * layout.tile).apply("min", layout.tile)

    def evaluate(self, step: Step, operands: Sequence[Vector]) -> Vector:
        known = [self._bounds[x] for x in step.operands]
        return steps.evaluate(step, operands, self.converter, known)

    def values(
        self, lanes: int, leaf: Callable[[Value], Vector | None]
    ) -> Callable[[Value], Vector]:
        """A function that gives each value, from those that `leaf` has. It makes each one once."""
        known: dict[Value, Vector] = {}

        def get(x: Value) -> Vector:
            if x.constant is not None:
                dtype = dtypes.in_registers(x.dtype)
                return self.code.constant(x.number.astype(dtype), dtype, lanes)
            if x not in known and (own := leaf(x)) is not None:
                known[x] = own
            elif x not in known:
                step = self.program.steps[self.program.positions[x]]
                known[x] = self.evaluate(step, list(map(get, step.operands)))
            return known[x]

        return get

    def keep(self, address: str, value: Value, x: Vector) -> None:
        self.code.store(address, x.astype(held(value)))

    def recall(self, address: str, value: Value, lanes: int) -> Vector:
        return self.code.load(address, held(value), lanes).astype(dtypes.in_registers(value.dtype))

    def pack(self, target: Matrix, x: Value, at: At, axis: int, count: Count) -> None:
        """Copy and convert a factor, for so many positions along an axis."""
        source, depth = self.program.source(x), self.depth(x)

        def put(address: str, bits: Vector) -> None:
            own = self.converter.from_bits(bits, source.dtype)
            converted = self.values(bits.count, lambda y: own if y is source else None)(x)
            self.code.store(address, converted)
            if self.layout.masks:
                self.measure(x, converted)

        shape = count, self.layout.frame[depth]
        copy(target, self.operand(source, at, axis, depth), shape, put)

    def measure(self, value: Value, x: Vector) -> None:
        """Count some elements in a magnitude. NaN has the largest bits."""
        own = self.magnitude(value)
        self.code.store(own.address, own.load(0, 0, x.count).apply("max", abs(x).bits))

    def fill(self, matrix: Matrix, count: int, number: float) -> None:
        """So many elements from its first on."""
        lanes, flat = min(count & -count, PADDING), matrix._replace(strides=(0, 1))
        filling = self.code.constant(number, matrix.dtype, lanes)
        self.code.loop(0, count, lanes, lambda i: self.code.store(flat.at(0, i), filling))


def accumulator(step: Step) -> Accumulator:
    return Accumulator(step.reducer, step.result.dtype)
