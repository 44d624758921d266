"""Slices, concatenations and their kin, as moves of equal parts along one axis."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from jax import lax

from jax_ops._kernels.ir.rewrite import Code
from jax_ops._kernels.ir.steps import Step, Value

# Each part repeats the steps that act on it, so this bounds the size of the code.
MOST_PARTS = 16

# The number of an operand, and some positions along its axis. A scalar repeats for each.
_Run = tuple[int, range]


@dataclass(frozen=True, eq=False)
class Move(Step):
    """The `runs` of its operands along `axis`, one after another.

    With a `stride` the same happens within each stretch of an operand that is so many times
    shorter, as when even and odd elements are parted or interleaved.
    """

    axis: int
    runs: tuple[_Run, ...]
    stride: int = 1

    @property
    def lengths(self) -> list[int]:
        return [x.shape[self.axis] for x in self.values if x.shape]

    @property
    def skips(self) -> bool:
        """Whether a run has a step, as too many elements that are taken one by one do."""
        return any(run.step != 1 for _, run in self.runs)

    @property
    def unit(self) -> int:
        """The length of the largest equal parts that no run cuts through."""
        if self.stride > 1:
            return min(self.lengths)
        if self.skips:
            return 1
        return math.gcd(*self.lengths, *(n for _, run in self.runs for n in (run.start, run.stop)))

    def fits(self, unit: int) -> bool:
        return max(self.lengths) <= MOST_PARTS * unit

    def sources(self, unit: int) -> list[tuple[int, int]]:
        """For each part of the result, the numbers of its operand and of its part there."""
        step = 1 if self.stride > 1 else unit
        return [(operand, i // step) for operand, run in self.runs for i in run[::step]]


class _Mover:
    """Writes one traced step as moves and reshapes."""

    def __init__(self, step: Step) -> None:
        self.step = step
        self.steps: list[Step] = []

    def move(self, operands: Sequence[Value], axis: int, *runs: _Run, stride: int = 1) -> Value:
        used = list(dict.fromkeys(operand for operand, run in runs if run))
        runs = tuple((used.index(operand), run) for operand, run in runs if run)
        shape = list(operands[0].shape)
        if runs == ((0, range(shape[axis])),) and used == [0] and stride == 1:
            return operands[0]
        length = sum(len(run) for _, run in runs)
        if stride > 1:
            length = shape[axis] * stride if length > 1 else shape[axis] // stride
        shape[axis] = length
        result = Value(operands[0].dtype, tuple(shape))
        taken, step = tuple(operands[i] for i in used), self.step
        self.steps.append(
            Move(step.primitive, {}, taken, (result,), step.source, axis, runs, stride)
        )
        return result

    def reshape(self, x: Value, shape: Sequence[int], **params: object) -> Value:
        result = Value(x.dtype, tuple(shape))
        primitive = lax.broadcast_in_dim_p if params else lax.reshape_p
        self.steps.append(Step(primitive, params, (x,), (result,), self.step.source))
        return result

    def one_by_one(self, x: Value, axis: int, positions: range) -> Value:
        if len(positions) > MOST_PARTS:
            return self.move([x], axis, (0, positions))
        return self.move([x], axis, *((0, range(i, i + 1)) for i in positions))

    def take(self, x: Value, axis: int, positions: range) -> Value:
        stride = positions.step if len(positions) > 1 else 1
        first, length = positions.start - positions.start % stride, len(positions) * stride
        first = max(0, min(first, x.shape[axis] - length))
        if length > x.shape[axis]:
            return self.one_by_one(x, axis, positions)
        x = self.move([x], axis, (0, range(first, first + length)))
        phase = positions.start - first
        return (
            x if stride == 1 else self.move([x], axis, (0, range(phase, phase + 1)), stride=stride)
        )

    def join(self, operands: Sequence[Value], axis: int) -> Value:
        return self.move(
            operands, axis, *((i, range(x.shape[axis])) for i, x in enumerate(operands))
        )

    def slice(self, x: Value) -> list[Value]:
        for axis, positions in enumerate(_positions(self.step)):
            x = self.take(x, axis, positions)
        return [x]

    def split(self, x: Value) -> list[Value]:
        ends = np.cumsum([0, *self.step.params["sizes"]]).tolist()
        return [self.take(x, self.step.params["axis"], r) for r in map(range, ends, ends[1:])]

    def unstack(self, x: Value) -> list[Value]:
        axis = self.step.params["axis"]
        parts = (self.take(x, axis, range(i, i + 1)) for i in range(x.shape[axis]))
        return [self.reshape(part, self.step.results[0].shape) for part in parts]

    def concatenate(self, *operands: Value) -> list[Value]:
        return [self.join(operands, self.step.params["dimension"])]

    def stack(self, *operands: Value) -> list[Value]:
        axis = self.step.params["axis"]
        lifted = [self.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:])) for x in operands]
        return [self.join(lifted, axis)]

    def pad(self, x: Value, filling: Value) -> list[Value]:
        for axis, config in enumerate(self.step.params["padding_config"]):
            low, high, between = map(int, config)
            if between and x.shape[axis] > 1:
                phase = low % (between + 1)
                runs = (1, range(phase)), (0, range(1)), (1, range(between - phase))
                x = self.move([x, filling], axis, *runs, stride=between + 1)
                low, high = low - phase, high - (between - phase)
            kept = range(max(-low, 0), x.shape[axis] + min(high, 0))
            if not kept:
                return [self.reshape(filling, self.step.result.shape, broadcast_dimensions=())]
            x = self.move([x, filling], axis, (1, range(low)), (0, kept), (1, range(high)))
        return [x]

    def rev(self, x: Value) -> list[Value]:
        for axis in self.step.params["dimensions"]:
            x = self.one_by_one(x, axis, range(x.shape[axis])[::-1])
        return [x]

    def tile(self, x: Value) -> list[Value]:
        shape = [n for pair in zip(self.step.params["reps"], x.shape, strict=True) for n in pair]
        repeated = self.reshape(x, shape, broadcast_dimensions=range(1, len(shape), 2))
        return [self.reshape(repeated, self.step.result.shape)]


def _positions(step: Step) -> list[range]:
    """The positions that a traced `slice` takes along each axis."""
    start, limit, strides = (step.params[k] for k in ("start_indices", "limit_indices", "strides"))
    return list(map(range, start, limit, strides or [1] * len(start)))


def as_moves(step: Step) -> Code:
    """The code that stands for a traced step of this kind."""
    mover = _Mover(step)
    write: Callable[..., list[Value]] = getattr(mover, step.name)
    outputs = write(*step.operands)
    return Code(mover.steps, outputs)
