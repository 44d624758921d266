"""How the 128 threads of a block cover rows. Mosaic has no masked access, so ends overlap."""

import math
from dataclasses import dataclass
from typing import Any

from jax.experimental.mosaic.gpu import TiledLayout
from jax.experimental.pallas import mosaic_gpu as plgpu

WARP = 32
THREADS = 128
# Indices and the grid are int32. Mosaic widens an index before it multiplies it by a stride.
INDEX_LIMIT = 2**31
# A warp moves whole 32-byte sectors, even of 8-bit codes, when it covers this much of each row.
_SHORTEST_RUN = 32


@dataclass(frozen=True)
class Piece:
    """Columns that are in registers together, `vector` at a time in each thread.

    The first `overlap` of them belong to the piece before, too.
    """

    start: Any
    columns: int
    vector: int
    overlap: int = 0


@dataclass(frozen=True)
class Tiling:
    """A block takes `rows` rows, `abreast` at a time, with `lanes` threads on each.

    A row is `spans` pieces of `span` columns, and then the pieces of `rest`.
    """

    rows: int
    abreast: int
    lanes: int
    vector: int
    span: int
    spans: int
    rest: tuple[Piece, ...]

    @property
    def columns(self) -> int:
        """The columns of all pieces, counting those that overlap twice."""
        return self.spans * self.span + sum(piece.columns for piece in self.rest)

    def layout(self, vector: int, without: tuple[int, ...] = ()) -> Any:
        """The layout of [rows, columns] `without` some axes. Spare threads repeat others' work."""
        lanes = min(self.lanes, WARP)
        rows = min(self.abreast, WARP // lanes)
        spare_warps = THREADS // WARP // (self.abreast // rows * (self.lanes // lanes))
        tiles = ((self.abreast, self.lanes * vector), (rows, lanes * vector), (vector,))
        layout = TiledLayout(
            plgpu.Tiling(tiles),
            warp_dims=(*_replicated(spare_warps), -5, -4),
            lane_dims=(*_replicated(WARP // (rows * lanes)), -3, -2),
            vector_dim=-1,
            _check_canonical=False,
        ).canonicalize()
        layout = layout.reduce(without) if without else layout
        warp_dims, lane_dims = layout.warp_dims, layout.lane_dims
        return plgpu.Layout.TILED(layout.tiling, warp_dims, lane_dims, layout.vector_dim)


def _replicated(times: int) -> tuple[Any, ...]:
    """The dimension of spare threads, if there are any.

    Mosaic reads the warps `(Replicated(1), -4)` as two by two, so the maximum of a row of 4096
    would cover two of its four warps. It compiles, and the interpreter ignores layouts.
    """
    return (plgpu.Replicated(times),) if times > 1 else ()


def floor_power_of_two(n: int) -> int:
    return 1 << (max(n, 1).bit_length() - 1)


def tile(rows: int, width: int, vector: int, per_thread: int, ragged_end: bool) -> Tiling:
    """Cover [rows, width] with at most `vector` elements an access and `per_thread` in registers.

    Short rows share a warp, and need no barrier. A row that a warp cannot hold gets the block.
    """
    # Every row must start on a whole vector; a single row that is only mapped can end on less.
    if not ragged_end or width < THREADS * vector:
        vector = math.gcd(vector, width)
    if width > WARP * per_thread:
        lanes, vector = THREADS, min(vector, floor_power_of_two(width // THREADS))
    else:
        lanes = math.gcd(WARP, width // vector)
        if lanes * vector < _SHORTEST_RUN or width > lanes * per_thread:
            lanes = min(WARP, floor_power_of_two(width // vector))
    run = lanes * vector
    span = min(width, lanes * per_thread) // run * run
    spans, done = width // span, width // run * run
    rest = [Piece(spans * span, done - spans * span, vector)] if done > spans * span else []
    if done < width:
        last = math.gcd(vector, width)
        columns = -(-(width - done) // (lanes * last)) * lanes * last
        rest.append(Piece(width - columns, columns, last, columns - (width - done)))
    abreast = min(THREADS // lanes, floor_power_of_two(rows))
    # A thread takes two very short rows, to have two loads in flight.
    repeats = 2 if width <= run < 2 * run <= lanes * per_thread and rows >= 2 * abreast else 1
    return Tiling(abreast * repeats, abreast, lanes, vector, span, spans, tuple(rest))


def tile_groups(groups: int, width: int, vector: int) -> Tiling:
    """Cover all the groups of one row at once, with as many threads as divide them."""
    vector = math.gcd(vector, width)
    while True:
        lanes = math.gcd(THREADS, width // vector)
        abreast = math.gcd(THREADS // lanes, groups)
        if lanes * abreast == THREADS or vector == 1:
            return Tiling(groups, abreast, lanes, vector, width, 1, ())
        vector //= 2
