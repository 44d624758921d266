"""Which axis of a pair program lies along the lanes, and which the threads share."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from jax_ops._kernels.cpu.llvm import dtypes
from jax_ops._kernels.cpu.rows.layout import ceil_power_of_two, slot_size, whole_lines
from jax_ops._kernels.ir.pairs import PairProgram, along, volume
from jax_ops._kernels.ir.program import Shape
from jax_ops._kernels.ir.steps import Value
from jax_ops._kernels.passes import costs

# A float sum adds a tile of terms in order, and the tiles in float64. With the swept axis along the
# lanes, it adds a chunk of so many vectors, then the lanes, and XLA adds the chunks.
TILE, CHUNK = 64, 32
# The same on every processor, as the lanes may decide the order of a sum.
_LANES = 32
# Otherwise a vector takes so many, as each addition along an inner axis waits for the last.
_REGISTERS = 4
_MOST_SCRATCH, _MOST_OUTER_AXES = 512 * 1024, 5
# The nanoseconds to move one element by itself, and to add one to a sum in memory.
_SINGLY, _ACCUMULATING = 0.5, 0.02
# Loops are unrolled until their body stands so many times.
MOST_COPIES = 9
# A value that takes longer is read from a table: inside another loop, and in a second one.
_CHEAP, _COSTLY = 0.03, 0.07
_FEWEST_UNITS, _FULL_VECTOR = 4, 16


@dataclass(frozen=True)
class Layout:
    """A vector holds so many `lanes`, which are neighbours along one `axis`: a *block*.

    A unit of work is a block at one position along the `outer` axes. It takes the `tiled` axis a
    tile at a time, and loops over any other axes inside that. If the lanes lie along the swept
    axis, a unit is a chunk of blocks. If nothing is swept, it has only one tile.
    """

    program: PairProgram
    shapes: tuple[Shape, ...]
    axis: int
    lanes: int
    outer: tuple[int, ...]
    tiled: int | None

    @functools.cached_property
    def frame(self) -> Shape:
        return self.program.frame(self.shapes)

    @property
    def in_chunks(self) -> bool:
        return self.axis == self.program.swept

    @property
    def blocks(self) -> int:
        """The last one overlaps the one before, and is in the same unit."""
        return -(-self.frame[self.axis] // self.lanes)

    @property
    def run(self) -> int:
        return CHUNK if self.in_chunks else 1

    @property
    def grid(self) -> list[int]:
        """The units along the outer axes, the tiles of a map, and the blocks."""
        is_map = self.program.swept is None and self.tiled is not None
        tiles = -(-self.frame[self.tiled or 0] // TILE) if is_map else 1
        runs = -(-(self.frame[self.axis] // self.lanes) // self.run)
        return [*(self.frame[axis] for axis in self.outer), tiles, runs]

    @property
    def chunked(self) -> tuple[int, ...]:
        """The axes of the results that XLA has still to reduce."""
        return (self.axis,) if self.in_chunks and self.grid[-1] > 1 else ()

    def result_shape(self, number: int) -> Shape:
        shape = list(self.program.results[number].shape(self.frame))
        shape[self.axis] = self.grid[-1] if self.in_chunks else shape[self.axis]
        return tuple(shape)

    def inside(self, axes: Iterable[int]) -> tuple[int, ...]:
        """Those of the axes that a unit loops over."""
        return tuple(sorted(set(axes).difference(self.outer, [self.axis])))

    def held(self, axes: Iterable[int]) -> list[int]:
        """How many vectors along each of the axes wait in scratch memory at a time."""
        return [min(self.frame[i], TILE) if i == self.tiled else self.frame[i] for i in axes]

    def is_dense(self, shape: Shape) -> bool:
        """Whether the lanes are neighbours in an array."""
        return self.lanes == 1 or math.prod(shape[self.axis + 1 :]) == 1

    @functools.cached_property
    def packed(self) -> dict[Value, tuple[int, ...]]:
        """The inputs that are first copied to whole vectors, with their axes `inside`.

        So are dense ones with coordinates, whose vectors would all fall in one set of the cache.
        """
        program = self.program
        return {
            x: self.inside(span)
            for x, view, span in zip(program.inputs, program.views, program.spans, strict=True)
            if self.axis in span
            and (not self.is_dense(self.shapes[view.array]) or {*self.inside(span)} - {self.tiled})
        }

    def _own(self, value: Value) -> tuple[int, ...]:
        """The axes along which a value varies within one pair."""
        return self.inside(self.program.varies[value] - {self.tiled})

    @functools.cached_property
    def tables(self) -> dict[Value, tuple[int, ...]]:
        """The values that wait in scratch memory for all positions along some axes, and those axes.

        A loop along another axis would otherwise repeat them, and all that they come from: each
        layer of a small network on the pairs would take as many times longer as it is wide.
        """
        found: dict[Value, tuple[int, ...]] = {}
        times: dict[Value, float] = {}
        users = Counter(x for step in self.program.steps for x in set(step.operands))
        for step in self.program.steps:
            own = self._own(step.result)
            for x in step.operands:
                is_spread = times.get(x, 0) > _CHEAP and set(own).difference(self._own(x))
                is_shared = times.get(x, 0) > _COSTLY and users[x] > 1
                is_looped = volume(self.frame, self._own(x)) > MOST_COPIES
                if (is_spread or (is_shared and is_looped)) and is_whole(x):
                    found[x], times[x] = self._own(x), 0
            if own and step.reduces and is_whole(step.result):
                found[step.result] = own
            elif own:
                before = sum(times.get(x, 0) for x in set(step.operands))
                times[step.result] = before + costs.for_each_element(step).kernel
        return found

    def sums(self, output: int) -> int:
        """The number of vectors in which an output is reduced."""
        return volume(self.frame, self.inside(self.program.result_of(output).axes))

    @functools.cached_property
    def slots(self) -> tuple[dict[object, int], int]:
        """The offsets of packed inputs, tables and each output's sums, and the end."""
        sizes: dict[object, int] = {
            x: math.prod(self.held(axes)) * x.dtype.itemsize for x, axes in self.packed.items()
        }
        for x, axes in self.tables.items():
            sizes[x] = volume(self.frame, axes) * x.dtype.itemsize
        for i, x in enumerate(self.program.outputs if self.program.swept else ()):
            sizes["partial", i], sizes["total", i] = self.sums(i) * slot_size(x), self.sums(i) * 8
        ends = [0, *itertools.accumulate(whole_lines(n * self.lanes) for n in sizes.values())]
        return dict(zip(sizes, ends, strict=False)), ends[-1]

    def _count(self, axes: Iterable[int]) -> float:
        """How many lanes' worth of work it takes to visit these axes in every unit."""
        inside = set(self.inside(axes))
        inside.update([self.tiled] if inside and self.tiled else ())
        vectors = self.blocks * max(self.lanes, _FULL_VECTOR)
        return vectors * volume(self.frame, (*self.outer, *inside))

    @functools.cached_property
    def time(self) -> float:
        """In the nanoseconds of `passes/costs.py`."""
        program, time = self.program, 0.0
        for step in program.steps:
            own = program.varies[step.result] | ({along(step)} if step.reduces else set())
            time += self._count(own) * costs.for_each_element(step).kernel
        time += _ACCUMULATING * sum(self._count(program.varies[x]) for x in self.tables)
        copies = volume(self.frame, self.outer) * self.blocks * self.lanes
        for axes in self.packed.values():
            repeats = 1 if self.tiled in axes else self.grid[-2]
            time += _SINGLY * copies * repeats * volume(self.frame, axes)
        for i in range(len(program.outputs)):
            result, shape = program.result_of(i), self.result_shape(program.places[i].array)
            time += _ACCUMULATING * self._count((*result.axes, *result.reduced))
            if self.in_chunks or not self.is_dense(shape):
                time += _SINGLY * math.prod(shape[1:]) * (_FULL_VECTOR if self.in_chunks else 1)
            time += costs.to_write(math.prod(shape[1:]) * result.dtype.itemsize)
        read = dict(zip((view.array for view in program.views), program.inputs, strict=True))
        return time + sum(
            costs.to_read(math.prod(self.shapes[i]) * slot_size(x)) for i, x in read.items()
        )

    def for_registers(self, register_bytes: int) -> "Layout":
        """With the lanes that suit a processor, where those change no result."""
        widest = max(4, *map(slot_size, self.program.values))
        lanes = _REGISTERS * register_bytes // widest
        fitting = _lanes(self.frame[self.axis], lanes)
        is_free = not self.in_chunks and (
            fitting <= self.lanes or self.frame[self.axis] >= 8 * lanes
        )
        return replace(self, lanes=fitting) if is_free else self


def is_whole(x: Value) -> bool:
    """Whether its elements are real numbers of whole bytes."""
    return dtypes.is_real(x.dtype) and dtypes.bit_width(x.dtype) >= 8


def _lanes(length: int, most: int) -> int:
    """A power of two. It is smaller where that spares much of the last block's overlap."""
    lanes = min(ceil_power_of_two(length + 1) // 2, most)
    return lanes // 2 if lanes > _FULL_VECTOR and -length % lanes > length // 4 else lanes


def _price(layout: Layout) -> tuple[bool, float]:
    """Few units leave threads idle."""
    idle = _FEWEST_UNITS / min(math.prod(layout.grid), _FEWEST_UNITS)
    return layout.slots[1] > _MOST_SCRATCH, layout.time * math.sqrt(idle)


def lay_out(program: PairProgram, shapes: Sequence[Shape]) -> Layout:
    """The layout that is estimated to be fastest. It depends on the shapes alone."""
    frame, swept = program.frame(shapes), program.swept
    shared = sorted(program.shared_axes, key=lambda axis: -frame[axis])[:_MOST_OUTER_AXES]
    found = []
    for axis in [*shared, *([swept] if swept else [])] or [0]:
        others, lanes = [i for i in shared if i != axis], _lanes(frame[axis], _LANES)
        tiled = (others.pop(0) if others else None) if swept is None else swept
        for count in range(len(others), -1, -1):
            for outer in itertools.combinations(sorted(others), count):
                own = None if tiled == axis else tiled
                found.append(Layout(program, tuple(shapes), axis, lanes, outer, own))
    return min(found, key=_price)
