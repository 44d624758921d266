"""How much compiling a function's kernels may take, so that it grows as under `jax.jit`.

Nothing is timed, as a function must get the same kernels in every run. Costs are estimates, in
the units of `passes/costs.py`.
"""

import math
from collections.abc import Collection

from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.frontend.frame import Inexpressible, Obstacle
from jax_ops._kernels.ir.program import RowProgram
from jax_ops._kernels.ir.steps import Step
from jax_ops._kernels.passes import costs

_TOO_LONG = Obstacle("a chain whose kernel would take too long to compile")
# For any function, and more for each of its steps, of which XLA takes at least half a millisecond.
_BASE, _PER_STEP = 600.0, 0.25
# And for each distinct loop of XLA's, beyond those of any short function.
_PER_DISTINCT, _FEW_DISTINCT = 20.0, 10
# And for each distinct kernel, in place of the loops that XLA would compile.
_PER_LOOP, _PER_REDUCING_LOOP = 20.0, 50.0
# Beyond this LLVM's register allocator takes time with the square of the length.
_MOST_FOR_ONE = 1800.0
_READING = 0.15  # for each step


class TooLong(Inexpressible):
    """A chain's kernel would cost more than is allowed."""


def _cost(program: RowProgram) -> float:
    return costs.to_compile(program.steps, len(program.inputs) + len(program.outputs))


class Allowance:
    """What is left for a function of this `length`, for which XLA would compile so many `loops`.

    A named implementation has no limit.
    """

    def __init__(self, implementation: Backend | None, length: int = 0, loops: int = 0) -> None:
        own = _BASE + _PER_STEP * length + _PER_DISTINCT * max(loops - _FEW_DISTINCT, 0)
        self._left = math.inf if implementation else own
        self._most = math.inf if implementation else min(own, _MOST_FOR_ONE)
        self._read = 0
        self._paid: set[RowProgram] = set()

    @property
    def is_spent(self) -> bool:
        return self._left < costs.KERNEL

    def begin(self, steps: Collection[Step], buffers: int) -> None:
        """Pay for reading a chain with so many inputs and outputs, even if that will fail."""
        self._require(costs.to_compile(steps, buffers))
        self._read = 0
        self.has_room(len(steps))

    def has_room(self, steps: int) -> bool:
        """Pay for a reading that has grown to so many steps, and say whether it may go on."""
        self._left -= _READING * max(steps - self._read, 0)
        self._read = max(steps, self._read)
        return steps * costs.STEP < 2 * self._most

    def admit(self, program: RowProgram) -> None:
        """Raise if a kernel could not be paid for. Cuts may have made it longer than its chain."""
        self.has_room(len(program.steps))
        self._require(_cost(program))

    def compile(self, program: RowProgram) -> None:
        """Pay for a kernel, unless that is done."""
        if program not in self._paid:
            self._require(_cost(program))
            self._paid.add(program)
            self._left -= _cost(program) - (_PER_REDUCING_LOOP if program.reduces else _PER_LOOP)

    def admit_pairs(self, programs: Collection[RowProgram], step: Step) -> None:
        """Raise if a pair kernel is too long. It is free, as it replaces many of XLA's loops."""
        for program in programs:
            if _cost(program) > _MOST_FOR_ONE:
                raise TooLong(_TOO_LONG._replace(step=step))

    def _require(self, cost: float) -> None:
        if cost > min(self._left, self._most):
            raise TooLong(_TOO_LONG)
