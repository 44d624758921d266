"""How a reduction of [outer, reduced, inner] is shared among blocks, threads and loads.

Mosaic has no masked loads. A tile that would cross the end of an axis is moved back instead, which
is harmless because seeing an element twice does not change a maximum.

Indices are int32: scalars inside the kernel, or NumPy arrays that hold many of them.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

THREADS = 128  # a block is one warpgroup
WARP = 32
_LOAD_BYTES = 16
# Six blocks on each of an H100's 132 multiprocessors keep 48 KiB of loads in flight on each.
_BLOCKS_TO_FILL = 6 * 132
# Splitting costs a second kernel. In loads per thread, these are the most that are left in one
# part, and the fewest that a part keeps.
_LONGEST_UNSPLIT = 64
_SHORTEST_SPLIT = 16
# From this many vectors on, a row takes a whole block. A shorter one takes a warp or part of one.
_LONG_ROW = 4 * THREADS
# Mosaic widens the start of a tile to 64 bits, but positions along an axis and offsets within a
# tile are 32-bit and wrap silently. A tile of a wide array spans up to four rows.
LONGEST_AXIS = 2**29
# A block takes 128 elements or more, so this keeps the grid within CUDA's 2**31 - 1.
_LARGEST_ARRAY = 2**37


@dataclass(frozen=True)
class Axis:
    """One axis, cut into tiles of `threads` vectors of `vector` elements.

    Each block takes `steps * loads` tiles, `loads` of them at a time.
    """

    length: int
    threads: int
    vector: int = 1
    loads: int = 1
    steps: int = 1

    @property
    def tile(self) -> int:
        return self.threads * self.vector

    @property
    def span(self) -> int:
        return self.tile * self.loads * self.steps

    @property
    def blocks(self) -> int:
        return math.ceil(self.length / self.span)

    def starts(self, block: Any, step: Any) -> list[Any]:
        """Where the tiles of one step start on the reduced axis."""
        first = block * self.span + step * (self.loads * self.tile)
        return [(first + i * self.tile).clip(max=self._last) for i in range(self.loads)]

    def own_starts(self, block: Any) -> list[Any]:
        """The same for a kept axis, where tiles may overlap each other but not another block's."""
        starts = [block * self.span + i * self.tile for i in range(self.loads)]
        if self.length % self.span == 0:
            return starts
        # Every block but the last stops short of the last tile.
        limit = self._last - (self.blocks - 1 - block).clip(max=np.int32(1)) * self.tile
        return [start.clip(max=limit) for start in starts]

    @property
    def _last(self) -> np.int32:
        return np.int32(self.length - self.tile)


@dataclass(frozen=True)
class Tiling:
    """The axes of a reduction.

    If `realigned`, rows start off a vector boundary. `reduced` then describes the part that is
    left of every row once it is trimmed to whole, aligned vectors.
    """

    outer: Axis
    reduced: Axis
    inner: Axis
    realigned: bool

    @property
    def blocks(self) -> int:
        return self.outer.blocks * self.reduced.blocks * self.inner.blocks

    def head(self, row: Any, width: int) -> Any:
        """The elements that are trimmed from the start of a row."""
        mask = self.reduced.vector - 1
        return ((row & mask) * (-width & mask)) & mask if self.realigned else 0


def pieces(reduced: int) -> int:
    """The fewest equal pieces that bring a reduced axis within reach, or 1 if none do."""
    fewest = math.ceil(reduced / LONGEST_AXIS)
    return next((n for n in range(fewest, 2**16) if reduced % n == 0), 1)


def refusal(shape: tuple[int, ...]) -> str | None:
    """Why an array of this shape cannot be tiled, even in `pieces`, or None."""
    outer, reduced, inner = shape
    count = pieces(reduced)
    within_reach = max(outer * count, reduced // count, inner) <= LONGEST_AXIS
    if reduced == 1 or (within_reach and math.prod(shape) <= _LARGEST_ARRAY):
        return None
    return (
        f"the array collapses to [kept, reduced, kept] = {list(shape)}, and the kernel's 32-bit "
        f"indices reach only {LONGEST_AXIS} along each of these and {_LARGEST_ARRAY} in all"
    )


def choose(shape: tuple[int, ...], itemsize: int) -> Tiling:
    """The tiling for an array of this shape and element size."""
    outer, reduced, inner = shape
    widest = _LOAD_BYTES // itemsize
    realigned = inner == 1 and reduced % widest != 0 and reduced > (_LONG_ROW + 1) * widest
    if realigned:
        reduced = (reduced - (widest - 1)) // widest * widest
    reduced_vector = math.gcd(reduced, widest) if inner == 1 else 1
    inner_vector = math.gcd(inner, widest)
    threads = _share_threads(outer, reduced // reduced_vector, inner // inner_vector, inner == 1)

    # Loads in flight hide the latency of memory. The reduced axis needs no more accumulators for
    # them, so it has the first claim.
    loads = 4 if reduced_vector * inner_vector == widest else 8
    tiles = math.ceil(reduced / (threads[1] * reduced_vector))
    inner_axis = _kept(inner, threads[2], inner_vector, loads // tiles)
    outer_axis = _kept(outer, threads[0], 1, loads // (tiles * inner_axis.loads))
    loads = max(2, loads // (inner_axis.loads * outer_axis.loads))

    if tiles > _LONGEST_UNSPLIT:
        idle = _BLOCKS_TO_FILL // (outer_axis.blocks * inner_axis.blocks)
        tiles = math.ceil(tiles / max(1, min(idle, tiles // _SHORTEST_SPLIT)))
    steps = math.ceil(tiles / loads)
    reduced_axis = Axis(reduced, threads[1], reduced_vector, math.ceil(tiles / steps), steps)
    return Tiling(outer_axis, reduced_axis, inner_axis, realigned)


def _share_threads(outer: int, reduced: int, inner: int, rows: bool) -> list[int]:
    """A power of two of threads for each axis, given its length in vectors.

    The contiguous axis is served first, so that a warp reads adjacent memory. A tiny array leaves
    threads over, which repeat the work of the others.
    """
    if rows:
        claims = [(1, THREADS if reduced >= _LONG_ROW else min(reduced, WARP))]
    else:
        claims = [(2, min(inner, WARP)), (1, max(1, reduced // 4)), (2, inner)]
    threads = [1, 1, 1]
    for axis, most in [*claims, (0, outer), (1, reduced)]:
        while 2 * threads[axis] <= most and math.prod(threads) < THREADS:
            threads[axis] *= 2
    return threads


def _kept(length: int, threads: int, vector: int, loads: int) -> Axis:
    """An axis of the result. If it is ragged, a block needs two tiles to overlap only itself."""
    tiles, ragged = divmod(length, threads * vector)
    loads = min(max(loads, 2), tiles + 1) if ragged else min(max(loads, 1), tiles)
    return Axis(length, threads, vector, loads)
