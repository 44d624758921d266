"""How much compiling a function's kernels may take, so that it grows as under `jax.jit`.

Nothing is timed, as a function must get the same kernels in every run. Costs are estimates, in
about milliseconds of tracing and of LLVM on one core.
"""

import math
from collections.abc import Collection

from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.frontend.frame import Inexpressible, Obstacle
from jax_ops._kernels.ir.program import RowProgram
from jax_ops._kernels.ir.steps import RESHAPES, JobStep, Step

TOO_LONG = Obstacle("a chain whose kernel would take too long to compile")
# For any function, and more for each of its steps, of which XLA takes at least half a millisecond.
_BASE, _PER_STEP = 600.0, 0.25
# And for each distinct kernel, in place of the loops that XLA would compile.
_PER_LOOP, _PER_REDUCING_LOOP = 20.0, 50.0
# Beyond this LLVM's register allocator takes time with the square of the length.
_MOST_FOR_ONE = 600.0
_KERNEL, _BUFFER, _STEP, _REARRANGING, _READING = 15.0, 5.0, 0.9, 0.1, 0.15
_REDUCTION, _JOB, _FUNCTION = 8.0, 25.0, 5.0
# Each is dozens of instructions.
_FUNCTIONS = {
    *("exp", "exp2", "expm1", "log", "log2", "log1p", "logistic", "pow", "erf", "erfc"),
    *("sin", "cos", "tanh", "sinh", "cosh"),
}
# Reading makes a cut one more input, and a join a choice by position among several.
_MOVES = {"slice": _BUFFER, "pad": 3 * _BUFFER, "concatenate": 3 * _BUFFER}


def _cost(step: Step) -> float:
    if step.name in RESHAPES:
        return _REARRANGING
    if step.reduces:
        return _JOB if isinstance(step, JobStep) else _REDUCTION
    return _FUNCTION if step.name in _FUNCTIONS else _MOVES.get(step.name, _STEP)


def _estimate(steps: Collection[Step], buffers: int) -> float:
    return _KERNEL + _BUFFER * buffers + sum(map(_cost, steps))


class TooLong(Inexpressible):
    """A chain's kernel would cost more than is allowed."""


class Allowance:
    """What is left for a function of this `length`. A named implementation has no limit."""

    def __init__(self, length: int, implementation: Backend | None) -> None:
        self._left = math.inf if implementation else _BASE + _PER_STEP * length
        self._most = math.inf if implementation else _MOST_FOR_ONE
        self._read = 0

    @property
    def is_spent(self) -> bool:
        return self._left < _KERNEL

    def begin(self, steps: Collection[Step], buffers: int) -> None:
        """Pay for reading a chain with so many inputs and outputs, even if that will fail."""
        self._require(_estimate(steps, buffers))
        self._read = 0
        self.has_room(len(steps))

    def has_room(self, steps: int) -> bool:
        """Pay for a reading that has grown to so many steps, and say whether it may go on."""
        self._left -= _READING * max(steps - self._read, 0)
        self._read = max(steps, self._read)
        return steps * _STEP < 2 * self._most

    def compile(self, program: RowProgram) -> None:
        """Pay for a kernel. Cuts and joins may have made it longer than its chain."""
        cost = _estimate(program.steps, len(program.inputs) + len(program.outputs))
        self.has_room(len(program.steps))
        self._require(cost)
        self._left -= cost - (_PER_REDUCING_LOOP if program.reduces else _PER_LOOP)

    def _require(self, cost: float) -> None:
        if cost > min(self._left, self._most):
            raise TooLong(TOO_LONG)
