"""How a reduction of [outer, reduced, inner] is shared among blocks, threads and loads."""

import math
from dataclasses import dataclass

THREADS = 128  # a block is one warpgroup
WARP = 32
_LOAD_BYTES = 16
# Eight blocks on each of an H100's 132 multiprocessors, all resident at up to 64 registers.
_BLOCKS_TO_FILL = 8 * 132
# Splitting costs a second kernel, so each part must keep at least this many loads per thread.
_SHORTEST_SPLIT = 16
# From this many vectors on, a row takes a whole block. A shorter one takes a warp or part of one.
_LONG_ROW = 4 * THREADS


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
