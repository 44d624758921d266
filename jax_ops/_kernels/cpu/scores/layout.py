"""How a score program's work is cut up, and where its values wait. It depends on the shapes alone.

A vector holds a *group* of neighbouring rows, so no reduction of a row crosses lanes. A *block* of
such groups goes along the columns a *tile* at a time, once for each round.
"""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from jax_ops._kernels import compat
from jax_ops._kernels.cpu.rows.layout import ceil_power_of_two, whole_lines
from jax_ops._kernels.cpu.scores.matrices import ROW_MULTIPLE
from jax_ops._kernels.ir.pairs import volume
from jax_ops._kernels.ir.program import Shape
from jax_ops._kernels.ir.scores import ScoreProgram
from jax_ops._kernels.ir.steps import Value
from jax_ops._kernels.passes.masks import Mask, masks
from jax_ops._kernels.passes.rounds import Rounds, table_size

_GROUP_BYTES, _MOST_ROWS = 128, 128
_TILE = 8 * ROW_MULTIPLE
# The columns of a matmul's result are padded to this.
PADDING = 16
# A thread's scratch memory is within this much, or this share of the scores.
_SMALL_SCRATCH, _SCRATCH_SHARE = 2**21, 1 / 32
# The tables that the threads share have fewer rows from so many bytes on.
_MOST_TABLES = 2**27
# Partial results are within this share of the scores.
_PARTIAL_SHARE = 1 / 16
# Factors of so many bytes stay in the last level of the cache, and in the second.
_CACHED, _NEAR = 2**23, 2**20
_FEWEST_UNITS, _ENOUGH_UNITS, _MOST_SEGMENTS = 4, 32, 64


@compat.weakref_lru_cache
def _analysed(program: ScoreProgram) -> tuple[list[Mask], Rounds]:
    found = masks(program)
    # With a reference to its key, the cache would never drop an entry.
    return found, Rounds(replace(program), bool(found))


@dataclass(frozen=True)
class Layout:
    """A unit of work is one of so many `chunks` of the blocks, at a position along `outer` axes.

    It may pack the factors of the columns `whole`, and sum their results there. Otherwise it does
    both for each tile of each block. With `segments`, all threads take the same block and round,
    and a unit is some of its tiles.
    """

    program: ScoreProgram
    shapes: tuple[Shape, ...]
    block: int
    whole: bool
    chunks: int = 1
    segments: int = 0

    @functools.cached_property
    def frame(self) -> Shape:
        return self.program.frame(self.shapes)

    @property
    def rounds(self) -> Rounds:
        return _analysed(self.program)[1]

    @property
    def masks(self) -> list[Mask]:
        return _analysed(self.program)[0]

    @property
    def rows(self) -> int:
        return self.frame[self.program.row_axis]

    @property
    def columns(self) -> int:
        return self.frame[self.program.column_axis]

    @property
    def itemsize(self) -> int:
        return max(x.dtype.itemsize for x in self.program.scores)

    @property
    def lanes(self) -> int:
        return min(ceil_power_of_two(self.rows + 1) // 2, _GROUP_BYTES // self.itemsize)

    @property
    def tile(self) -> int:
        return min(_TILE, -(-self.columns // ROW_MULTIPLE) * ROW_MULTIPLE)

    @property
    def tiles(self) -> int:
        return -(-self.columns // self.tile)

    @functools.cached_property
    def column_factors(self) -> dict[Value, int]:
        """Each with its depth."""
        matmuls = *self.program.scores.values(), *self.program.row_matmuls.values()
        return {matmul.factor: self.frame[matmul.depth] for matmul in matmuls}

    @functools.cached_property
    def stacked(self) -> tuple[int, ...]:
        """The axes whose blocks share the columns' factors and results, as grouped heads do."""
        program = self.program
        varying = {axis for x in self.column_factors for axis in program.varies[x]}
        found = set(program.shared_axes) - varying - {0, program.row_axis}
        return tuple(
            sorted(
                found.intersection(*(program.results[i].reduced for i in program.column_outputs))
            )
        )

    @functools.cached_property
    def outer(self) -> tuple[int, ...]:
        taken = {self.program.row_axis, *self.stacked}
        return tuple(axis for axis in self.program.shared_axes if axis not in taken)

    @property
    def block_grid(self) -> list[int]:
        """The last block along the rows overlaps the one before."""
        return [*(self.frame[axis] for axis in self.stacked), -(-self.rows // self.block)]

    @property
    def blocks(self) -> int:
        return math.prod(self.block_grid)

    @property
    def positions(self) -> int:
        return volume(self.frame, self.outer)

    def width(self, output: int) -> int:
        """The numbers that a column output has for each column."""
        matmul = self.program.column_matmuls.get(output)
        return self.frame[matmul.depth] if matmul else 1

    def padded_width(self, output: int) -> int:
        is_matmul = output in self.program.column_matmuls
        return -(-self.width(output) // PADDING) * PADDING if is_matmul else 1

    def result_shape(self, number: int) -> Shape:
        shape = list(self.program.results[number].shape(self.frame, False))
        for axis in (*self.stacked, self.program.row_axis) * (
            number in self.program.column_outputs
        ):
            shape[axis] = self.chunks if axis == self.program.row_axis else 1
        return tuple(shape)

    @functools.cached_property
    def state(self) -> dict[Hashable, int]:
        """The bytes of what lasts from round to round."""
        program, rows = self.program, self.block * max(self.segments, 1)
        sizes: dict[Hashable, int] = {("total", s.result): 8 * rows for s in program.row_reductions}
        for x, matmul in program.row_matmuls.items():
            sizes["total", x] = rows * self.frame[matmul.depth] * x.dtype.itemsize
        for x in self.rounds.tables.values():
            sizes["table", x] = self.tiles * self.tile * self.block * table_size(x)
        return sizes

    @functools.cached_property
    def _packed(self) -> dict[Hashable, int]:
        """And of what lies along the columns."""
        program, columns = self.program, self.tile * (self.tiles if self.whole else 1)
        factors = self.column_factors.items()
        sizes: dict[Hashable, int] = {
            ("packed", x): spaced(n) * x.dtype.itemsize for x, n in factors
        }
        for i in program.column_outputs:
            sizes["sums", i] = self.padded_width(i) * table_size(program.outputs[i])
        return {key: size * columns for key, size in sizes.items()}

    @functools.cached_property
    def _working(self) -> dict[Hashable, int]:
        """And of all else."""
        program, block, tile = self.program, self.block, self.tile
        sizes: dict[Hashable, int] = {"lengths": 8 * self.tiles}
        for matmul in program.scores.values():
            depth = self.frame[matmul.depth]
            sizes["turned", matmul.first] = block * depth * matmul.first.dtype.itemsize
        for i, matmul in program.column_matmuls.items():
            sizes["straight", matmul.factor] = (
                block * spaced(self.padded_width(i)) * table_size(matmul.factor)
            )
        for x in self.rounds.factors:
            sizes["factor", x] = tile * spaced(block) * x.dtype.itemsize
        pairs = (
            x
            for x in program.inputs
            if {program.row_axis, program.column_axis} <= program.varies[x]
        )
        for x in (*program.scores, *pairs):
            sizes["tile", x] = tile * self.lanes * table_size(x)
        for i in program.stored_outputs:
            sizes["stored", i] = tile * self.lanes * table_size(program.outputs[i])
        for x in (x for x in program.values if x.constant is None):
            sizes["row", x] = 0 if program.is_wide(x) else block * table_size(x)
            sizes["magnitude", x] = 64 * bool(self.masks)
        return sizes

    @functools.cached_property
    def scratch(self) -> tuple[dict[Hashable, int], int]:
        """The offsets in each thread's memory, and its size."""
        return _placed(self._working | self._packed | ({} if self.segments else self.state))

    @functools.cached_property
    def workspace(self) -> tuple[dict[Hashable, int], int]:
        return _placed(self.state if self.segments else {})

    @property
    def score_count(self) -> int:
        return volume(self.frame, (*self.program.shared_axes, self.program.column_axis))


def spaced(length: int) -> int:
    """The distance between rows. At a large power of two they would share few sets of the cache."""
    return length + PADDING if length > 6 * PADDING and not length % (2 * PADDING) else length


def _placed(sizes: dict[Hashable, int]) -> tuple[dict[Hashable, int], int]:
    ends = [0, *itertools.accumulate(map(whole_lines, sizes.values()))]
    return dict(zip(sizes, ends, strict=False)), ends[-1]


def _with_block(layout: Layout, most: float) -> Layout:
    """With blocks of up to so many rows, of a size that repeats few of them."""
    lanes, rows = layout.lanes, layout.rows
    sizes = range(lanes, max(int(min(most, rows, _MOST_ROWS)), lanes) + 1, lanes)
    return replace(layout, block=min(sizes, key=lambda n: -(-rows // n) * (n + lanes / 4)))


def _in_chunks(layout: Layout, scores: int) -> Layout:
    """With enough units for the threads, as far as the partial results stay small."""
    most = layout.blocks // (_FEWEST_UNITS if layout.whole and layout.positions > 1 else 1)
    chunks = min(-(-_ENOUGH_UNITS // layout.positions), most)
    if outputs := layout.program.column_outputs:
        size = layout.itemsize * sum(math.prod(layout.result_shape(i)) for i in outputs)
        needed = min(-(-_FEWEST_UNITS // layout.positions), layout.blocks)
        spare = int(max(scores * _PARTIAL_SHARE, _NEAR) // size)
        chunks = max(min(chunks, spare, 4 * needed - 3), needed if layout.masks else 1)
    return replace(layout, chunks=max(chunks, 1))


def lay_out(program: ScoreProgram, shapes: Sequence[Shape]) -> Layout:
    near = Layout(program, tuple(shapes), 1, True)
    near = replace(near, block=near.lanes)
    scores, packed = near.score_count * near.itemsize, sum(near._packed.values())
    budget = max(_SMALL_SCRATCH, scores * _SCRATCH_SHARE)
    near = _in_chunks(_with_block(near, near.lanes * (2 if packed > _NEAR else 1)), scores)

    def is_shared_out(layout: Layout) -> bool:
        units = layout.positions * layout.chunks
        return layout.scratch[1] <= budget and (units >= _FEWEST_UNITS or scores <= _SMALL_SCRATCH)

    if near.masks or (packed <= _CACHED and is_shared_out(near)):
        return near
    far = replace(near, whole=False, chunks=1)
    for_row = sum(map(table_size, set(far.rounds.tables.values()))) * far.columns or 1
    alone = _in_chunks(_with_block(far, budget / 2 / for_row), scores)
    if is_shared_out(alone) and alone.block == _with_block(far, _MOST_ROWS).block:
        return alone
    far = _with_block(far, _MOST_TABLES / for_row)
    widths = sum(far.frame[matmul.depth] for matmul in program.row_matmuls.values())
    segments = max(far.columns // (8 * max(widths, 1)), _FEWEST_UNITS)
    return replace(far, segments=min(ceil_power_of_two(segments), _MOST_SEGMENTS, far.tiles))
