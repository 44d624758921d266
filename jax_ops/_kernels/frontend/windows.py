"""Cuts that leave no equal parts, made by reading the inputs at an offset.

`f(x)[1:]` is `f(x[1:])`. A concatenation is a choice, by position, between such slices of its
operands, which then reach past their ends. What lies there is computed and never chosen.

So a sum of differences along several axes gets a kernel for each axis and one for its gradient,
and none of them copies the array. A difference of differences stores the first.
"""

import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._kernels.frontend.axes import is_basic
from jax_ops._kernels.frontend.moves import MOST_PARTS, Move
from jax_ops._kernels.ir import jaxprs
from jax_ops._kernels.ir.facts import Kind
from jax_ops._kernels.ir.rewrite import Code, Rewriter
from jax_ops._kernels.ir.steps import Step, Value


class Window(NamedTuple):
    """Some positions along some axes of an array."""

    array: Value
    positions: dict[int, range]


# An axis, and positions along it.
_Cut = tuple[int, range]


class Slicer:
    """Slices the values of a `rewriter` by adding steps to it. The `given` are read as inputs.

    `windows` are new inputs, and `wholes` has the value of which each other new one is a slice.
    """

    def __init__(self, rewriter: Rewriter, given: Collection[Value]) -> None:
        self.steps, self.positions, self.add = rewriter.steps, rewriter.positions, rewriter.add
        self.given = given
        self.windows: dict[Value, Window] = {}
        self.wholes: dict[Value, Value] = {}
        self._slices: dict[tuple[Value, _Cut | None], Value] = {}

    def instead_of(self, move: Move) -> Code | None:
        """The steps and the output that stand for a move, if its operands can be sliced."""
        if move.stride > 1 or move.skips or len(move.runs) > MOST_PARTS:
            return None
        length, done, starts, pieces = move.result.shape[move.axis], 0, [], []
        for number, run in move.runs:
            x = move.operands[number]
            positions = range(run.start - done, run.start - done + length)
            repeats = not x.shape or x.shape[move.axis] == 1
            if not (piece := x if repeats else self._slice(x, (move.axis, positions))):
                return None
            starts.append(done)
            pieces.append(piece)
            done += len(run)
        return jaxprs.trace(functools.partial(_choose, move, starts), pieces, move.source)

    def _slice(self, value: Value, cut: _Cut) -> Value | None:
        todo: dict[tuple[Value, _Cut], list[_Cut | None]] = {}
        pending = [(value, cut)]
        while pending:
            x, own = wanted = pending.pop()
            if wanted in self._slices or wanted in todo:
                continue
            if x in self.given or x not in self.positions:
                self._slices[wanted] = self._window(x, *own)
                continue
            step = self.steps[self.positions[x]]
            if len(step.results) > 1 or (cuts := _of_operands(step, *own)) is None:
                return None
            todo[wanted] = cuts
            pending += ((y, inner) for y, inner in zip(step.operands, cuts, strict=True) if inner)
        for x, own in sorted(todo, key=lambda wanted: self.positions[wanted[0]]):
            step = self.steps[self.positions[x]]
            keys = zip(step.operands, todo[x, own], strict=True)
            operands = tuple(self._slices.get(key, key[0]) for key in keys)
            self._slices[x, own] = self._sliced(step, operands, *own)
        return self._slices[value, cut]

    def _window(self, x: Value, axis: int, positions: range) -> Value:
        array, before = self.windows.get(x, (x, {}))
        inside = before | {axis: _shifted(positions, before.get(axis, range(0)).start)}
        inside = {i: own for i, own in inside.items() if own != range(array.shape[i])}
        if not inside:
            return array
        window = _resized(x, axis, len(positions))
        self.windows[window] = Window(array, inside)
        return window

    def _sliced(
        self, step: Step, operands: tuple[Value, ...], axis: int, positions: range
    ) -> Value:
        if isinstance(step, Move) and step.axis == axis:
            return operands[0]
        result = _resized(step.result, axis, len(positions))
        self.wholes[result] = self.wholes.get(step.result, step.result)
        if step.name != "iota" or step.params["dimension"] != axis:
            self.add(replace(step, operands=operands, results=(result,)))
            return result

        def counts() -> Array:
            whole = lax.broadcasted_iota(np.int32, result.shape, axis) + np.int32(positions.start)
            return whole.astype(result.dtype)

        steps, (counted,) = jaxprs.trace(counts, (), step.source)
        for part in steps:
            self.add(part)
        return counted


def _choose(move: Move, starts: Sequence[int], *pieces: Array) -> Array:
    chosen = jnp.broadcast_to(pieces[0], move.result.shape)
    for start, piece in zip(starts[1:], pieces[1:], strict=True):
        reached = lax.broadcasted_iota(np.int32, chosen.shape, move.axis) >= start
        chosen = jnp.where(reached, piece, chosen)
    return chosen


def _shifted(positions: range, offset: int) -> range:
    return range(positions.start + offset, positions.stop + offset)


def _resized(x: Value, axis: int, length: int) -> Value:
    return Value(x.dtype, (*x.shape[:axis], length, *x.shape[axis + 1 :]))


def _of_operands(step: Step, axis: int, positions: range) -> list[_Cut | None] | None:
    """The cut of each operand that gives this one of the result, if there are such."""
    if isinstance(step, Move) and step.axis == axis:
        is_slice = len(step.runs) == step.stride == 1 and not step.skips
        return [(axis, _shifted(positions, step.runs[0][1].start))] if is_slice else None
    if not isinstance(step, Move) and not is_basic(step):
        return None
    cuts: list[_Cut | None] = []
    for x in step.operands:
        # For each axis of the operand, that of the result.
        targets: list[int | None] = list(range(len(x.shape)))
        if step.name == "broadcast_in_dim":
            targets = list(step.params["broadcast_dimensions"])
        elif step.name == "transpose":
            targets = np.argsort(step.params["permutation"]).tolist()
        elif step.kind is not Kind.ELEMENTWISE and not isinstance(step, Move):
            kept = [1 if i in step.axes else n for i, n in enumerate(x.shape)]
            wanted = math.prod(step.result.shape[:axis]), step.result.shape[axis]
            targets = [
                axis if (math.prod(kept[:i]), n) == wanted else None for i, n in enumerate(kept)
            ]
            if axis not in targets or (step.params.get("dimensions") and step.name == "reshape"):
                return None
        varies = axis in targets and x.shape[targets.index(axis)] != 1
        cuts.append((targets.index(axis), positions) if varies else None)
    return cuts
