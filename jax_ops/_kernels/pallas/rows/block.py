"""What one block of the row kernel does: it sweeps a few rows, or maps a span of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ops._kernels import compat
from jax_ops._kernels.ir.steps import Step, Value
from jax_ops._kernels.pallas.rows import steps as row_steps
from jax_ops._kernels.pallas.rows.schedule import Schedule
from jax_ops._kernels.pallas.rows.tiles import Piece
from jax_ops._kernels.passes.bounds import bounds
from jax_ops._kernels.passes.shapes import Access
from jax_ops._kernels.passes.sweeps import Sweep

AXIS = "block"
_Values = dict[Value, Array]


def body(schedule: Schedule, *refs: Any) -> None:
    """The kernel. `refs` are the buffers, and shared memory for what is summed and what is kept."""
    number, block = lax.axis_index(AXIS), list[Array]()
    for length in schedule.grid[:0:-1]:
        block.insert(0, lax.rem(number, np.int32(length)))
        number = lax.div(number, np.int32(length))
    block.insert(0, number)
    axis, rows = schedule.geometry.chunk_axis, schedule.geometry.shape[-2]
    if axis is not None:
        begin = block[axis] * schedule.chunk
        end = lax.min(begin + schedule.chunk, np.int32(schedule.tiles[axis]))
    elif rows % schedule.tiling.rows:
        # The rows left over overlap the last tile. One block takes both, so no two blocks race.
        axis, begin = len(block) - 2, block[-2]
        end = begin + lax.select(begin == schedule.tiles[-2] - 1, np.int32(2), np.int32(1))
    else:
        return _Tile(schedule, refs, block, block, (True, True)).run()

    def work(at: Array, _: None) -> None:
        tile = [*block[:axis], at, *block[axis + 1 :]]
        _Tile(schedule, refs, block, tile, (at == begin, at == end - 1)).run()

    lax.fori_loop(begin, end, work, None)


class _Tile:
    """The rows of one tile. `ends` says whether it is the first of its block, and the last."""

    def __init__(
        self,
        schedule: Schedule,
        refs: Sequence[Any],
        block: list[Array],
        tile: list[Array],
        ends: Any,
    ) -> None:
        self.schedule, self.geometry, self.tiling = schedule, schedule.geometry, schedule.tiling
        self.block, self.tile, self.span = block, tile, tile[-1]
        self.is_first, self.is_last = ends
        rows = self.tiling.rows
        self.first = lax.min(tile[-2] * rows, np.int32(self.geometry.shape[-2] - rows))
        rest = iter(refs)
        self.refs = dict(zip(self.geometry.buffers, rest, strict=False))
        self.sums = dict(zip(schedule.summed, rest, strict=False))
        self.shared = dict(zip(schedule.kept, rest, strict=False))
        self.registers: dict[int, _Values] = {}
        self.bounds = bounds(schedule.program)
        self.guarded = row_steps.guarded_products(schedule.program)
        self.per_row: _Values = {}

    def run(self) -> None:
        for value, access in self.geometry.read.items():
            if not self.schedule.is_wide(access):
                self.per_row[value] = self._load(value, None)
        for sweep in self.schedule.sweeps:
            self._evaluate(sweep.prologue, self.per_row, None)
            for step in sweep.over_groups:
                x = self._read(step.operands[0], self.per_row, None)
                self.per_row[step.result] = self._spread(step.reducer.finish(x, (0,)), (), None)
            if not self.schedule.program.reduces:
                self._map(sweep)
            elif sweep.reductions or sweep.outputs or sweep.keeps:
                self._sweep(sweep)

        @pl.when(True if self.schedule.grid[-1] == 1 else self.span == 0)
        def _() -> None:
            for value, access in zip(
                self.schedule.program.outputs, self.geometry.outputs, strict=True
            ):
                if not self.schedule.is_wide(access):
                    _store(self._window(access, None), self._read(value, self.per_row, None))

    def _span(self, index: Any) -> Piece:
        return Piece(index * self.tiling.span, self.tiling.span, self.tiling.vector)

    def _map(self, sweep: Sweep) -> None:
        self._visit(sweep, self._span(self.span), [])

        @pl.when(bool(self.tiling.rest) and self.span == self.tiling.spans - 1)
        def _() -> None:
            for piece in self.tiling.rest:
                self._visit(sweep, piece, [])

    def _sweep(self, sweep: Sweep) -> None:
        partials = self._visit(sweep, self._span(0), [None] * len(sweep.reductions))
        if self.tiling.spans > 1:
            partials = lax.fori_loop(
                np.int32(1),
                np.int32(self.tiling.spans),
                lambda index, partials: self._visit(sweep, self._span(index), partials),
                partials,
            )
        for piece in self.tiling.rest:
            partials = self._visit(sweep, piece, partials)
        for step, partial in zip(sweep.reductions, partials, strict=True):
            self.per_row[step.result] = row_steps.finish(step, partial)

    def _visit(self, sweep: Sweep, piece: Piece, partials: Sequence[Any]) -> list[Array]:
        """Do a sweep's work on one piece, and give the partial results of its reductions."""
        first = sweep is self.schedule.sweeps[0]
        values = {
            value: self._recall(value, piece)
            if value in self.schedule.kept and not first
            else self._load(value, piece)
            for value in sweep.reads
        }
        self._evaluate(sweep.steps, values, piece)
        for i in sweep.outputs:
            value = self._read(self.schedule.program.outputs[i], values, piece)
            if i in self.schedule.column_reductions:
                self._accumulate(i, value, piece)
            else:
                _store(self._window(self.geometry.outputs[i], piece), value)
        if first:
            self._keep(values, piece)
        following = []
        for step, partial in zip(sweep.reductions, partials, strict=True):
            x = self._read(step.operands[0], values, piece)
            if piece.overlap and not step.reducer.ignores_repeats:
                x = self._without_overlap(row_steps.widen(x), piece, step.reducer.identity)
            following.append(
                row_steps.accumulate(step, x, partial, self.tiling.lanes * piece.vector)
            )
        return following

    def _accumulate(self, output: int, x: Array, piece: Piece) -> None:
        """Combine `x` with the earlier tiles of this block."""
        access = self.geometry.outputs[output]
        sums = window = self._window(access, piece)
        if output in self.sums:
            # A map's block has one span, and the rest of the row follows that.
            is_rest = any(piece is other for other in self.tiling.rest)
            skipped = self.tiling.columns - self.schedule.summed_columns
            start = piece.start + piece.overlap - skipped if is_rest or not skipped else 0
            sums = self.sums[output].at[:, pl.ds(start, piece.columns)]
        reducer = self.geometry.result_at(access.array).reducer
        assert reducer
        earlier = compat.load_in_layout(sums, self._layout(piece))
        is_first = self._spread(row_steps.widen(self.is_first), (), piece) != 0
        total = lax.select(is_first, x, reducer.combine.bind(earlier, x))
        _store(sums, total)
        if output in self.sums:
            pl.when(self.is_last)(lambda: _store(window, total))

    def _columns(self, piece: Piece) -> Array:
        shape = self.tiling.rows, piece.columns
        return self._laid_out(lax.broadcasted_iota(np.int32, shape, 1), piece)

    def _without_overlap(self, x: Array, piece: Piece, identity: float) -> Array:
        return lax.select(self._columns(piece) >= piece.overlap, x, lax.full_like(x, identity))

    def _evaluate(self, steps: Sequence[Step], values: _Values, piece: Piece | None) -> None:
        for step in steps:
            operands = [self._read(value, values, piece) for value in step.operands]
            within = self.bounds[step.operands[0]]
            (result,) = step.results
            x = self._laid_out(row_steps.evaluate(step, operands, within), piece)
            values[result] = lax.optimization_barrier(x) if result in self.guarded else x

    def _read(self, value: Value, values: _Values, piece: Piece | None) -> Array:
        """A value with the shape and layout of a piece, or for None with one number a row."""
        if value in values:
            return values[value]
        if value in self.per_row:
            return self._spread(self.per_row[value], (0,), piece)
        return row_steps.convert(self._spread(row_steps.constant(value), (), piece), value.dtype)

    def _spread(self, x: Any, axes: tuple[int, ...], piece: Piece | None) -> Array:
        shape = (self.tiling.rows, piece.columns) if piece else (self.tiling.rows,)
        return self._laid_out(lax.broadcast_in_dim(x, shape, axes), piece)

    def _layout(self, piece: Piece | None) -> Any:
        if piece is None:
            return self.tiling.layout(self.tiling.vector, without=(1,))
        return self.tiling.layout(piece.vector)

    def _laid_out(self, x: Array, piece: Piece | None) -> Array:
        return plgpu.layout_cast(x, self._layout(piece))

    def _window(self, access: Access, piece: Piece | None) -> Any:
        """This tile's part of an array. An array that all rows share loses the axis of rows."""
        geometry, index = self.geometry, list[Any](access.at)
        chunked = geometry.chunk_axis if access.array in geometry.chunked else None
        *outer, rows, last = geometry.kept
        for axis, at in enumerate(outer):
            position = (self.block if axis == chunked else self.tile)[axis]
            index[at] = (index[at].start or 0) + (position if access.shape[axis] > 1 else 0)
        first = self.block[-2] * self.tiling.rows if chunked == len(outer) else self.first
        start, shared = index[rows].start or 0, access.shape[-2] < geometry.shape[-2]
        index[rows] = start if shared else pl.ds(start + first, self.tiling.rows)
        index[last:] = (
            [pl.ds((index[last].start or 0) + piece.start, piece.columns)] if piece else []
        )
        return self.refs[access.array].at[tuple(index)]

    def _load(self, value: Value, piece: Piece | None) -> Array:
        if piece and value is self.schedule.program.column:
            return self._columns(piece) + piece.start
        window, dtype = self._window(self.geometry.read[value], piece), value.dtype
        if not window.shape:
            x = self._spread(window[...], (), None)
        elif piece and len(window.shape) == 1:
            layout = self.tiling.layout(piece.vector, without=(0,))
            x = self._spread(compat.load_in_layout(window, layout), (1,), piece)
        else:
            x = compat.load_in_layout(window, self._layout(piece))
        return row_steps.convert(x, dtype)

    def _slot(self, value: Value, piece: Piece) -> Any:
        """Pieces do not overlap in shared memory, so that each address belongs to one thread."""
        return self.shared[value].at[:, pl.ds(piece.start + piece.overlap, piece.columns)]

    def _keep(self, values: _Values, piece: Piece) -> None:
        for value in self.shared:
            _store(self._slot(value, piece), values[value])
        if self.schedule.kept and not self.shared:
            self.registers[piece.start] = values

    def _recall(self, value: Value, piece: Piece) -> Array:
        if not self.shared:
            return self.registers[piece.start][value]
        x = compat.load_in_layout(self._slot(value, piece), self._layout(piece))
        return row_steps.convert(x, value.dtype)


def _store(window: Any, x: Array) -> None:
    x = row_steps.convert(x, window.dtype)
    if x.size == 1:
        window, x = window.at[(0,) * x.ndim], _as_scalar(x)
    compat.store_to_global(window, x)


def _as_scalar(x: Array) -> Array:
    """The one element of `x`. Mosaic cannot store a tiled array of one, such as one row's scale.

    It travels as bits, because a scalar cannot be cast to fp8.
    """
    integer = np.dtype(f"int{8 * x.dtype.itemsize}")
    bits = row_steps.widen(lax.bitcast_convert_type(x, integer))
    while bits.ndim:
        bits = lax.reduce_max(bits, (0,))
    return lax.bitcast_convert_type(bits.astype(integer), x.dtype)
