"""The values of a pair program at one position, each made outside the loops that it ignores."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from jax_ops._kernels.cpu.llvm import dtypes
from jax_ops._kernels.cpu.llvm.function import Function
from jax_ops._kernels.cpu.llvm.vector import Vector
from jax_ops._kernels.cpu.pairs.layout import MOST_COPIES, TILE, Layout
from jax_ops._kernels.cpu.rows import steps
from jax_ops._kernels.cpu.rows.accumulators import Accumulator
from jax_ops._kernels.ir.pairs import along, factors
from jax_ops._kernels.ir.program import Shape, View
from jax_ops._kernels.ir.steps import Step, Value
from jax_ops._kernels.passes.bounds import bounds

Position = Vector | int


@dataclass(frozen=True)
class Scope:
    """The positions along some axes, and the values that are `known` at this point of the code.

    The current tile begins at `tile`. Unrolled loops make so many `copies` of this code.
    """

    at: Mapping[int, Position]
    tile: Position = 0
    copies: int = 1
    known: dict[tuple[object, ...], Vector] = field(default_factory=dict)

    def inside(self, axis: int, position: Position, tile: Position | None = None) -> "Scope":
        """That of a loop's body."""
        tile = self.tile if tile is None else tile
        return Scope({**self.at, axis: position}, tile, self.copies, dict(self.known))


class Elements:
    def __init__(self, code: Function, layout: Layout) -> None:
        self.code, self.layout, self.program = code, layout, layout.program
        self.converter = dtypes.Converter(code.target.has_float16)
        count = len(layout.shapes) + len(self.program.results)
        self.bases = [code.buffer(number) for number in range(count)]
        self.views = dict(zip(self.program.inputs, self.program.views, strict=True))
        self._bounds = bounds(self.program)
        self._filling: set[Value] = set()

    def offset(self, lengths: Sequence[int], positions: Sequence[Position]) -> Vector:
        """Of an element of an array, which has length 1 where it is broadcast."""
        strides = (math.prod(lengths[axis + 1 :]) for axis in range(len(lengths)))
        terms = [
            (x, n) for x, n, length in zip(positions, strides, lengths, strict=True) if length > 1
        ]
        fixed = self.code.index(sum(x * n for x, n in terms if isinstance(x, int)))
        return sum((x * n for x, n in terms if isinstance(x, Vector)), fixed)

    def address(
        self, base: int, shape: Shape, view: View, x: Value, at: Mapping[int, Position]
    ) -> str:
        positions = [view.slices[0].start, *(at.get(axis, 0) for axis in range(1, len(shape)))]
        return self.code.address(self.bases[base], self.offset(shape, positions) * x.dtype.itemsize)

    def source(self, x: Value, at: Mapping[int, Position]) -> str:
        """Where an input lies in its operand."""
        view = self.views[x]
        return self.address(view.array, self.layout.shapes[view.array], view, x, at)

    def slot(self, key: object, vector: Position, size: int) -> str:
        """The address of a vector in scratch memory, whose elements have this size."""
        offset = vector * (size * self.layout.lanes) + self.layout.slots[0][key]
        return self.code.address("%scratch", offset)

    def packed(self, x: Value, scope: Scope) -> str:
        axes, tiled = self.layout.packed[x], self.layout.tiled
        positions = [
            self.code.index(scope.at[i]) - scope.tile if i == tiled else scope.at[i] for i in axes
        ]
        return self.slot(x, self.offset(self.layout.held(axes), positions), x.dtype.itemsize)

    def _load(self, x: Value, scope: Scope) -> Vector:
        layout, raw = self.layout, dtypes.raw(x.dtype)
        address = self.packed(x, scope) if x in layout.packed else self.source(x, scope.at)
        if layout.axis in self.program.varies[x]:
            return self.converter.from_bits(self.code.load(address, raw, layout.lanes), x.dtype)
        return self.converter.from_bits(self.code.load(address, raw, 1), x.dtype).splat(
            layout.lanes
        )

    def _key(self, value: Value, scope: Scope) -> tuple[object, ...]:
        return value, *(str(scope.at[axis]) for axis in sorted(self.program.varies[value]))

    def get(self, value: Value, scope: Scope) -> Vector:
        """A value, for whose axes the scope has positions."""
        lanes = self.layout.lanes
        if value.constant is not None:
            held = dtypes.in_registers(value.dtype)
            return self.code.constant(value.number.astype(held), held, lanes)
        if (key := self._key(value, scope)) not in scope.known:
            if value in self.layout.tables:
                self._fill(value, scope)
                raw = self.code.load(self._entry(value, scope), dtypes.raw(value.dtype), lanes)
                scope.known[key] = self.converter.from_bits(raw, value.dtype)
            else:
                scope.known[key] = self._make(value, scope)
        return scope.known[key]

    def _make(self, value: Value, scope: Scope) -> Vector:
        if not (step := self.program.maker(value)):
            return self._load(value, scope)
        if step.reduces:
            return self._reduce(step, scope)
        operands = [self.get(x, scope) for x in step.operands]
        known = [self._bounds[x] for x in step.operands]
        return steps.evaluate(step, operands, self.converter, known)

    def _entry(self, value: Value, scope: Scope) -> str:
        axes = self.layout.tables[value]
        offset = self.offset(self.layout.held(axes), [scope.at[axis] for axis in axes])
        return self.slot(value, offset, value.dtype.itemsize)

    def _fill(self, value: Value, scope: Scope) -> None:
        """Write a table for the scope's pair, unless code that always runs before has done so."""
        axes = self.layout.tables[value]
        key = (
            "table",
            value,
            *(str(scope.at[i]) for i in sorted(self.program.varies[value] - {*axes})),
        )

        def write(scope: Scope) -> None:
            bits = self.converter.to_bits(self._make(value, scope), value.dtype)
            self.code.store(self._entry(value, scope), bits)

        if key not in scope.known:
            at = {i: x for i, x in scope.at.items() if i not in axes}
            self._filling.add(value)
            self.loops(axes, Scope(at, scope.tile, scope.copies, scope.known), [value], write)
            self._filling.remove(value)
            scope.known[key] = self.code.index(0)

    def hoist(self, values: Iterable[Value], scope: Scope, axis: int) -> None:
        """Make what a loop along an axis needs for these values, and does not change."""
        pending, seen = [(x, frozenset(scope.at) - {axis}) for x in values], set()
        while pending:
            value, fixed = own = pending.pop()
            if own in seen:
                continue
            seen.add(own)
            free, table = self.program.varies[value] - fixed, self.layout.tables.get(value, ())
            if not free:
                self.get(value, scope)
            elif free <= {*table} and value not in self._filling:
                self._fill(value, scope)
            elif step := self.program.maker(value):
                fixed -= {along(step)} if step.reduces else set()
                pending += ((x, fixed) for x in step.operands)

    def each(
        self,
        axis: int,
        scope: Scope,
        needed: Iterable[Value],
        body: Callable[..., Sequence[Vector] | None],
        carried: Sequence[Vector] = (),
        ends: tuple[Position, Position] | None = None,
    ) -> list[Vector]:
        """Run `carried = body(scope, *carried)` along an axis, or between two `ends` on it."""
        length = self.layout.frame[axis]
        if ends or scope.copies * length > MOST_COPIES:
            self.hoist(needed, scope, axis)
            return self.code.loop(
                *(ends or (0, length)), 1, lambda i, *xs: body(scope.inside(axis, i), *xs), carried
            )
        for i in range(length):
            own = Scope({**scope.at, axis: i}, scope.tile, scope.copies * length, scope.known)
            carried = body(own, *carried) or ()
        return list(carried)

    def loops(
        self,
        axes: Sequence[int],
        scope: Scope,
        needed: Sequence[Value],
        body: Callable[[Scope], None],
        tile: tuple[Position, Position] | None = None,
    ) -> None:
        """Run a body along some axes. Of the tiled one it takes only the `tile`."""
        if not axes:
            return body(scope)
        rest = functools.partial(self.loops, axes[1:], needed=needed, body=body, tile=tile)
        self.each(axes[0], scope, needed, rest, (), tile if axes[0] == self.layout.tiled else None)

    def tile_from(self, axis: int, first: Vector) -> tuple[Vector, Vector]:
        return first, (first + TILE).apply("min", self.layout.frame[axis])

    def advance(self, sums: Accumulator, partial: Vector, value: Value, scope: Scope) -> Vector:
        """A partial result with one more term. A product is added without rounding it first."""
        step = self.program.maker(value)
        negates = bool(step and step.name == "neg")
        step = self.program.maker(step.operands[0]) if step and negates else step
        if sums.is_ordered and step and (own := factors(step)):
            x, y = (self.get(factor, scope) for factor in own)
            return (-x if negates else x).multiply_add(y, partial)
        return sums.combine(partial, self.get(value, scope))

    def _reduce(self, step: Step, scope: Scope) -> Vector:
        (x,), axis = step.operands, along(step)
        sums = Accumulator(step.reducer, x.dtype)
        empty = self.code.constant(sums.identity, sums.dtype, self.layout.lanes)

        def add(scope: Scope, partial: Vector) -> list[Vector]:
            return [self.advance(sums, partial, x, scope)]

        if not sums.is_ordered or self.layout.frame[axis] <= 2 * TILE:
            return self.each(axis, scope, [x], add, [empty])[0]

        def add_tile(first: Vector, total: Vector) -> list[Vector]:
            own = Scope(scope.at, scope.tile, scope.copies, dict(scope.known))
            (partial,) = self.each(axis, own, (), add, [empty], self.tile_from(axis, first))
            return [total + partial.astype(total.dtype)]

        self.hoist([x], scope, axis)
        zero = empty.like(0, sums.total_dtype)
        return self.code.loop(0, self.layout.frame[axis], TILE, add_tile, [zero])[0].astype(x.dtype)
