"""What one block of the row kernel does: it sweeps a few rows, or maps a span of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jax_ops._kernels import compat
from jax_ops._kernels.pallas.rows import steps as row_steps
from jax_ops._kernels.pallas.rows.tiles import Piece, Tiling
from jax_ops._kernels.rows.bounds import UNBOUNDED, bounds
from jax_ops._kernels.rows.program import RowProgram, Step, Value
from jax_ops._kernels.rows.sweeps import Sweep

AXIS = "block"
_Values = dict[Value, Array]


@dataclass(frozen=True)
class Plan:
    """A program laid out for operands that broadcast to `shape`, which is [..., rows, width].

    An array with one number for each row has no last axis. The values in `kept` stay on the chip
    after the first sweep: in registers if a row is one span, and else in shared memory.
    """

    program: RowProgram
    tiling: Tiling
    sweeps: list[Sweep]
    kept: list[Value]
    shape: tuple[int, ...]
    input_shapes: list[tuple[int, ...]]
    output_shapes: list[tuple[int, ...]]

    @property
    def grid(self) -> tuple[int, ...]:
        """The blocks on each axis. They are launched as one: CUDA allows the others only 65535."""
        *outer, rows, _ = self.shape
        return *outer, rows // self.tiling.rows, 1 if self.program.reduces else self.tiling.spans


def stored_dtype(dtype: np.dtype) -> np.dtype:
    """Mosaic takes an array of bool for packed bits, where XLA stores bytes."""
    return np.dtype(np.int8) if dtype == np.bool_ else dtype


def body(plan: Plan, *refs: Any) -> None:
    """The kernel. `refs` are the inputs, the outputs, and any shared memory for `plan.kept`."""
    block, position = lax.axis_index(AXIS), []
    for length in plan.grid[:0:-1]:
        position.append(lax.rem(block, np.int32(length)))
        block = lax.div(block, np.int32(length))
    *outer, group, span = block, *position[::-1]
    rows, at_once = plan.shape[-2], plan.tiling.rows

    def work(group: Array, _: None = None) -> None:
        first = lax.min(group * at_once, np.int32(rows - at_once))
        _Block(plan, refs, outer, first, span).run()

    if rows % at_once:
        # The rows left over overlap the last group. One block takes both, so no two blocks race.
        groups = lax.select(group == rows // at_once - 1, np.int32(2), np.int32(1))
        lax.fori_loop(group, group + groups, work, None)
    else:
        work(group)


class _Block:
    """The rows from `first` on, at one index of the `outer` axes."""

    def __init__(
        self, plan: Plan, refs: Sequence[Any], outer: list[Array], first: Array, span: Array
    ) -> None:
        self.plan, self.tiling = plan, plan.tiling
        self.outer, self.first, self.span = outer, first, span
        count, end = len(plan.input_shapes), len(plan.input_shapes) + len(plan.output_shapes)
        self.inputs = dict(zip(plan.program.inputs, refs[:count], strict=True))
        self.outputs = refs[count:end]
        self.shared = dict(zip(plan.kept, refs[end:], strict=False))
        self.registers: dict[int, _Values] = {}
        self.bounds = bounds(plan.program)
        self.guarded = row_steps.guarded_products(plan.program)
        self.per_row: _Values = {}

    def run(self) -> None:
        for value, ref in self.inputs.items():
            if not self._is_wide(ref):
                self.per_row[value] = self._load(ref, None, value.dtype)
        for sweep in self.plan.sweeps:
            self._evaluate(sweep.prologue, self.per_row, None)
            if not self.plan.program.reduces:
                self._map(sweep)
            elif sweep.reductions or sweep.outputs:
                self._sweep(sweep)

        @pl.when(True if self.plan.grid[-1] == 1 else self.span == 0)
        def _() -> None:
            for value, ref in zip(self.plan.program.outputs, self.outputs, strict=True):
                if not self._is_wide(ref):
                    _store(self._window(ref, None), self._read(value, self.per_row, None))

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
        first = sweep is self.plan.sweeps[0]
        values = {
            value: self._recall(value, piece)
            if value in self.plan.kept and not first
            else self._load(self.inputs[value], piece, value.dtype)
            for value in sweep.reads
        }
        self._evaluate(sweep.steps, values, piece)
        for i in sweep.outputs:
            value = self._read(self.plan.program.outputs[i], values, piece)
            _store(self._window(self.outputs[i], piece), value)
        if first:
            self._keep(values, piece)
        folded = []
        for step, partial in zip(sweep.reductions, partials, strict=True):
            x = self._read(step.operands[0], values, piece)
            if piece.overlap and not step.reducer.ignores_repeats:
                x = self._without_overlap(row_steps.widen(x), piece)
            folded.append(row_steps.fold(step, x, partial, self.tiling.lanes * piece.vector))
        return folded

    def _without_overlap(self, x: Array, piece: Piece) -> Array:
        column = self._laid_out(lax.broadcasted_iota(np.int32, x.shape, 1), piece)
        return lax.select(column >= piece.overlap, x, lax.full_like(x, 0))

    def _evaluate(self, steps: Sequence[Step], values: _Values, piece: Piece | None) -> None:
        for step in steps:
            operands = [self._read(value, values, piece) for value in step.operands]
            within = self.bounds.get(step.operands[0], UNBOUNDED)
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

    def _is_wide(self, ref: Any) -> bool:
        return len(ref.shape) == len(self.plan.shape)

    def _window(self, ref: Any, piece: Piece | None) -> Any:
        """This block's part of an array. An array that all rows share loses the axis of rows."""
        outer = [i if n > 1 else 0 for i, n in zip(self.outer, ref.shape, strict=False)]
        shared = ref.shape[len(outer)] < self.plan.shape[-2]
        rows = 0 if shared else pl.ds(self.first, self.tiling.rows)
        return ref.at[
            (*outer, rows, pl.ds(piece.start, piece.columns)) if piece else (*outer, rows)
        ]

    def _load(self, ref: Any, piece: Piece | None, dtype: np.dtype) -> Array:
        window = self._window(ref, piece)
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
        if self.plan.kept and not self.shared:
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
