"""The kind of case in gpu_check.py that reduces over all pairs."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

import jax_ops as ops
from benchmarks.gpu import offline
from benchmarks.pairs import problems
from benchmarks.reference import pieces


@dataclass(frozen=True)
class Pairs:
    """A problem on clouds of this `shape`."""

    problem: problems.Problem
    shape: tuple[int, int]
    gradients: bool = False

    by_row, dtype = False, "float32"

    def __str__(self):
        return f"{self.problem.name}{' and its gradient' * self.gradients} of {list(self.shape)}"

    def specs(self):
        return [offline.spec(x.shape, x.dtype) for x in self.inputs(None)]

    def inputs(self, _):
        return problems.Case(self.problem, self.shape[1], self.gradients).arguments(self.shape[0])

    def _transformed(self, function, vjp=jax.vjp):
        count = len(self.problem.operands)
        return pieces.with_gradients(function, count, vjp) if self.gradients else function

    def ours(self, implementation):
        return self._transformed(ops.fuse(self.problem.function, implementation=implementation))

    def peer(self, xp):
        if xp is jnp:
            return self._transformed(self.problem.function)
        from benchmarks.pairs import in_torch  # optional

        return self._transformed(getattr(in_torch, self.problem.name), xp.func.vjp)

    def verify(self, results, *inputs):
        pieces.assert_near(results, pieces.in_float64(self.peer(jnp), *inputs))
