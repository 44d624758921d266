"""Saying what a function does with the few kinds of step that a row program has."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace

import jax
import numpy as np

from jax_ops._kernels.rows import moves, picks, traced
from jax_ops._kernels.rows.axes import ELEMENTWISE
from jax_ops._kernels.rows.moves import Move
from jax_ops._kernels.rows.traced import JobStep, Step, Value

REWRITTEN = (*moves.MOVES, *picks.PICKS, *picks.ARG_EXTREMES)


class Rewriting:
    """`steps` with the results of the original ones, in which the jobs in `opened` are spelt out.

    A slice into too many parts moves up to the inputs, where it is one of the `windows`: a new
    input, with the array that it lies in and its positions there.
    """

    def __init__(self, original: Sequence[Step], opened: Collection[Step] = ()) -> None:
        self.steps: list[Step] = []
        self.windows: dict[Value, tuple[Value, dict[int, range]]] = {}
        self.origins: dict[Step, Step] = {}
        self._original, self._opened = original, opened
        self._makers: dict[Value, Step] = {}
        self._slices: dict[tuple[Value, int, range], Value | None] = {}
        for step in original:
            done = len(self.steps)
            self._add(step)
            self.origins.update(dict.fromkeys(self.steps[done:], step))

    def _add(self, step: Step) -> None:
        if instead := self._instead(step):
            for part in traced.instead_of(step, *instead):
                self._add(part)
        else:
            self.steps.append(step)
            self._makers.update(dict.fromkeys(step.results, step))

    def _instead(self, step: Step) -> tuple[list[Step], list[Value]] | None:
        if odd_type(step) or not any(x.size for x in step.results):
            return None
        if isinstance(step, Move):
            window = None if step.fits(step.unit) else self._as_window(step)
            return window and ([], [window])
        if step.name in moves.MOVES:
            return moves.as_moves(step)
        if isinstance(step, JobStep) and (step in self._opened or not step.reduced_axes):
            return traced.trace(step.job.definition, step.operands, step.source)
        if step.name in picks.ARG_EXTREMES:
            formula = functools.partial(picks.arg_extreme, step)
            return traced.trace(formula, step.operands, step.source)
        is_pick = step.name in picks.PICKS and step.operands[0].dtype.kind != "c"
        if is_pick and (pick := picks.find_pick(step, self._counted)):
            return traced.trace(picks.formula(step, pick), step.operands, step.source)
        return None

    def _as_window(self, move: Move) -> Value | None:
        if len(move.runs) > 1 or move.stride > 1:
            return None
        x, positions = move.operands[0], move.runs[0][1]
        # Recursion could go as deep as the chain is long.
        for step in traced.live_steps(self.steps, [x]):
            if not step.reduces:
                for axis in np.flatnonzero(np.equal(step.results[0].shape, x.shape[move.axis])):
                    self._slice(step.results[0], int(axis), positions)
        return self._slice(x, move.axis, positions)

    def _slice(self, x: Value, axis: int, positions: range) -> Value | None:
        """Those positions of `x`, computed from slices of the inputs, if that can be done."""
        if (x, axis, positions) not in self._slices:
            self._slices[x, axis, positions] = self._new_slice(x, axis, positions)
        return self._slices[x, axis, positions]

    def _new_slice(self, x: Value, axis: int, positions: range) -> Value | None:
        step = self._makers.get(x)
        if step is None:
            array, before = self.windows.get(x, (x, {}))
            inside = before.get(axis, range(x.shape[axis]))[positions.start : positions.stop]
            window = Value(x.dtype, (*x.shape[:axis], len(positions), *x.shape[axis + 1 :]))
            self.windows[window] = array, before | {axis: inside}
            return window
        operands: list[Value | None] = []
        for operand in step.operands:
            if step.name == "broadcast_in_dim":
                targets = list(step.params["broadcast_dimensions"])
            elif step.name in ELEMENTWISE or step.name in ("copy", "stop_gradient"):
                targets = list(range(len(operand.shape)))
            else:
                return None
            varies = axis in targets and operand.shape[targets.index(axis)] != 1
            operands.append(
                self._slice(operand, targets.index(axis), positions) if varies else operand
            )
        if None in operands or (step.name == "iota" and positions.start) or step.reduces:
            return None
        step = replace(moves.shortened(step, axis, len(positions)), operands=tuple(operands))  # type: ignore[arg-type]
        self._add(step)
        return step.result

    def _counted(self, indices: Value, component: int) -> int | None:
        """The axis along which a component of joined indices is `arange`, if there is one."""
        joined = next((step for step in self._original if indices in step.results), None)
        if not joined or joined.name != "concatenate" or len(joined.operands) != indices.shape[-1]:
            return None
        column = joined.operands[component]
        steps = traced.live_steps(self._original, [column])
        if not all(isinstance(x.constant, np.ndarray) for x in traced.inputs_of(steps, [column])):
            return None
        with jax.ensure_compile_time_eval():
            numbers = np.asarray(traced.run(steps, {}, [column])[0])[..., 0]
        counts = enumerate(np.indices(numbers.shape, sparse=True))
        return next((axis for axis, count in counts if np.all(numbers == count)), None)


def odd_type(step: Step) -> str | None:
    """What in the types of a step no row program can hold."""
    for x in step.values:
        if not isinstance(x.dtype, np.dtype) or x.dtype == jax.dtypes.float0:
            return f"{step.name} of {x.dtype}"
        if any(map(jax.export.is_symbolic_dim, x.shape)):
            return f"{step.name} of the symbolic shape {x.shape}"
    return None
