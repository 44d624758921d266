"""The loops of a pair kernel: over units, blocks, tiles and the positions in a tile."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from jax_ops._kernels.cpu.llvm import dtypes
from jax_ops._kernels.cpu.llvm.function import Function, Stage
from jax_ops._kernels.cpu.llvm.targets import Target
from jax_ops._kernels.cpu.llvm.vector import Vector
from jax_ops._kernels.cpu.pairs.elements import Elements, Position, Scope
from jax_ops._kernels.cpu.pairs.layout import TILE, Layout
from jax_ops._kernels.cpu.rows.accumulators import Accumulator
from jax_ops._kernels.ir.steps import Value
from jax_ops._kernels.passes import costs


def write(layout: Layout, target: Target) -> tuple[Function, list[Stage]]:
    """The code of a kernel, and its one stage."""
    code = Function(target)
    code.loop(code.argument("begin"), code.argument("end"), 1, _Writer(code, layout).unit)
    return code, [Stage(math.prod(layout.grid), costs.in_bytes(layout.time))]


class _Writer(Elements):
    def __init__(self, code: Function, layout: Layout) -> None:
        super().__init__(code, layout)
        self.outputs = outputs = self.program.outputs
        results = list(map(self.program.result_of, range(len(outputs))))
        self.sums = {i: Accumulator(r.reducer, r.dtype) for i, r in enumerate(results) if r.reducer}
        # Those with the same axes share their loops.
        self.nests: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for i, result in enumerate(results):
            self.nests[layout.inside(set(result.axes) - {layout.tiled})].append(i)
        has_tiles = layout.tiled is not None and layout.frame[layout.tiled] > TILE
        self.has_total = {i for i, sums in self.sums.items() if sums.is_ordered and has_tiles}

    def unit(self, number: Vector) -> None:
        layout, code, place = self.layout, self.code, list[Vector]()
        for length in reversed(layout.grid):
            place.insert(0, number % length)
            number //= length
        *outer, tile, run = place
        scope = Scope(dict(zip(layout.outer, outer, strict=True)))
        end = run.equals(layout.grid[-1] - 1).select(
            code.index(layout.blocks), (run + 1) * layout.run
        )
        if layout.in_chunks:
            self._clear()
        code.loop(run * layout.run, end, 1, functools.partial(self._block, scope, tile))
        if layout.in_chunks:
            self._nested(scope.inside(layout.axis, run), self._finish, False)

    def _block(self, scope: Scope, tile: Vector, block: Vector) -> None:
        layout, length = self.layout, self.layout.frame[self.layout.axis]
        first = (block * layout.lanes).apply("min", length - layout.lanes)
        scope = scope.inside(layout.axis, first)
        self._pack([x for x, axes in layout.packed.items() if layout.tiled not in axes], scope)
        if layout.in_chunks:
            repeated = (block * layout.lanes - first).astype("int32").splat(layout.lanes)
            is_new = self.code.constant(0, "int32").counting(layout.lanes) >= repeated
            self._nested(
                scope, functools.partial(self._add, is_new if length % layout.lanes else None)
            )
        elif layout.tiled is None:
            self._nested(scope, self._write)
        elif not self.sums:
            self._tile(layout.tiled, scope, self._write, tile * TILE)
        else:
            self._clear()
            self.hoist(self.outputs, scope, layout.tiled)
            work = functools.partial(
                self._tile, layout.tiled, scope, functools.partial(self._add, None)
            )
            self.code.loop(0, layout.frame[layout.tiled], TILE, work)
            self._nested(scope, self._finish, False)

    def _tile(
        self, axis: int, scope: Scope, work: Callable[[int, Scope], None], first: Vector
    ) -> None:
        scope, ends = Scope(scope.at, first, 1, dict(scope.known)), self.tile_from(axis, first)
        self._pack([x for x, axes in self.layout.packed.items() if axis in axes], scope, ends)
        self.each(axis, scope, self.outputs, lambda scope: self._nested(scope, work), (), ends)
        for i in sorted(self.has_total):
            self.code.loop(0, self.layout.sums(i), 1, functools.partial(self._carry, i))

    def _nested(self, scope: Scope, work: Callable[[int, Scope], None], reads: bool = True) -> None:
        """Do some work for each output, at each position along its own axes."""
        for axes, numbers in self.nests.items():

            def body(scope: Scope, numbers: list[int] = numbers) -> None:
                for i in numbers:
                    work(i, scope)

            self.loops(axes, scope, [self.outputs[i] for i in numbers if reads], body)

    def _pack(
        self, inputs: Sequence[Value], scope: Scope, tile: tuple[Position, Position] | None = None
    ) -> None:
        code, axis = self.code, self.layout.axis

        def copy(x: Value, lane: Vector, scope: Scope) -> None:
            source = self.source(x, {**scope.at, axis: lane + scope.at[axis]})
            target = code.address(self.packed(x, scope), lane * x.dtype.itemsize)
            code.store(target, code.load(source, dtypes.raw(x.dtype), 1))

        def of_lane(lane: Vector) -> None:
            for x in inputs:
                self.loops(self.layout.packed[x], scope, (), functools.partial(copy, x, lane), tile)

        if inputs:
            code.loop(0, self.layout.lanes, 1, of_lane)

    def _place(self, kind: str, i: int, vector: Position) -> tuple[str, Vector]:
        """The address of an output's partial results or totals, and those of no terms."""
        sums = self.sums[i]
        dtype = sums.total_dtype if kind == "total" else sums.dtype
        empty = self.code.constant(sums.identity, dtype, self.layout.lanes)
        return self.slot((kind, i), vector, dtype.itemsize), empty

    def _recall(self, kind: str, i: int, vector: Position) -> tuple[str, Vector]:
        address, empty = self._place(kind, i, vector)
        return address, self.code.load(address, empty.dtype, empty.count)

    def _vector(self, i: int, scope: Scope) -> Vector:
        axes = self.layout.inside(self.program.result_of(i).axes)
        return self.offset(self.layout.held(axes), [scope.at[axis] for axis in axes])

    def _clear(self) -> None:
        def clear(i: int, vector: Vector) -> None:
            for kind in ("partial", "total")[: 1 + (i in self.has_total)]:
                self.code.store(*self._place(kind, i, vector))

        for i in self.sums:
            self.code.loop(0, self.layout.sums(i), 1, functools.partial(clear, i))

    def _add(self, is_new: Vector | None, i: int, scope: Scope) -> None:
        address, partial = self._recall("partial", i, self._vector(i, scope))
        following = self.advance(self.sums[i], partial, self.outputs[i], scope)
        self.code.store(address, following if is_new is None else is_new.select(following, partial))

    def _carry(self, i: int, vector: Vector) -> None:
        (at, partial), (address, total) = (self._recall(x, i, vector) for x in ("partial", "total"))
        self.code.store(address, total + partial.astype(total.dtype))
        self.code.store(at, partial.like(0))

    def _finish(self, i: int, scope: Scope) -> None:
        sums, kind = self.sums[i], "total" if i in self.has_total else "partial"
        x = self._recall(kind, i, self._vector(i, scope))[1].astype(sums.dtype)
        self._store(i, scope, sums.finish([x]) if self.layout.in_chunks else x)

    def _write(self, i: int, scope: Scope) -> None:
        self._store(i, scope, self.get(self.outputs[i], scope))

    def _store(self, i: int, scope: Scope, x: Vector) -> None:
        layout, code, value, place = self.layout, self.code, self.outputs[i], self.program.places[i]
        shape, bits = layout.result_shape(place.array), self.converter.to_bits(x, value.dtype)
        address = self.address(len(layout.shapes) + place.array, shape, place, value, scope.at)
        if x.count == 1 or layout.is_dense(shape):
            return code.store(address, bits)
        size = value.dtype.itemsize
        stride, copy = math.prod(shape[layout.axis + 1 :]) * size, code.reserve(size * x.count)

        def one(lane: Vector) -> None:
            element = code.load(code.address(copy, lane * size), bits.dtype, 1)
            code.store(code.address(address, lane * stride), element)

        code.store(copy, bits)
        code.loop(0, x.count, 1, one)
