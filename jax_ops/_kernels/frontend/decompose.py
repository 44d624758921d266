"""Saying what a function does with the few kinds of step that a row program has."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._kernels.formats import working_dtype
from jax_ops._kernels.frontend import moves, picks
from jax_ops._kernels.frontend.moves import Move
from jax_ops._kernels.frontend.unsharing import unshared
from jax_ops._kernels.frontend.windows import Slicer
from jax_ops._kernels.ir import jaxprs
from jax_ops._kernels.ir.facts import Kind
from jax_ops._kernels.ir.rewrite import Code, Maker, Rewriter
from jax_ops._kernels.ir.steps import JobStep, Step, Value, instead_of, live_steps

_MOST_GROWTH = 16


def _polynomial(x: Array, *coefficients: Array) -> Array:
    """From jax 0.12 on, the derivative of `erf` has one."""
    wide, *terms = (y.astype(working_dtype(x.dtype)) for y in (x, *coefficients))
    total = functools.reduce(lambda total, term: total * wide + term, terms[::-1])
    return jnp.broadcast_arrays(total, x)[0].astype(x.dtype)


_POLYNOMIALS: dict[str, Callable[..., Array]] = {
    "polynomial": _polynomial,
    "fmuladd": lambda x, y, z: _polynomial(x, z, y),
}


class Decomposition:
    """`steps` with the results of the original ones, in which the jobs in `opened` are spelt out.

    `origins` has the original step that each comes from. No slice reaches behind a `given` value.
    Uneven cuts are spelt out while `has_room` says so of the number of steps.
    """

    def __init__(
        self,
        original: Sequence[Step],
        given: Collection[Value],
        opened: Collection[Step],
        has_room: Callable[[int], bool],
    ) -> None:
        rewriter = Rewriter(self._rule)
        self.steps, self.slicer = rewriter.steps, Slicer(rewriter, given)
        self.origins: dict[Step, Step] = {}
        self._makers = {x: step for step in original for x in step.results}
        self._opened, self._has_room = opened, has_room
        self._most = _MOST_GROWTH * (len(original) + 16)
        for step in original:
            done = len(self.steps)
            rewriter.add(step)
            self.origins.update(dict.fromkeys(self.steps[done:], step))

    def unshare(self, outputs: Sequence[Value]) -> None:
        """Let one array stand on several axes, as in `i[:, None] >= i`."""
        steps = unshared(self.steps, self._makers, self.slicer)
        self.origins.update((new, self.origins[old]) for new, old in steps.items())
        self.steps = live_steps(list(steps), outputs)

    def _rule(self, step: Step, _: Maker) -> Code | None:
        """The results stay, as XLA runs the original steps before and after the kernel."""
        code = self._instead(step)
        return code and Code(instead_of(step, *code), step.results)

    def _instead(self, step: Step) -> Code | None:
        if odd_type(step) or not any(x.size for x in step.results):
            return None
        if isinstance(step, Move):
            # Each slice of a slice repeats all the steps before it.
            may_grow = len(self.steps) < self._most and self._has_room(len(self.steps))
            return self.slicer.instead_of(step) if may_grow and not step.fits(step.unit) else None
        if step.kind is Kind.MOVE:
            return moves.as_moves(step)
        if isinstance(step, JobStep) and (
            step in self._opened
            or step.job.counts_positions
            or step.job.cut_axes
            or len(step.operands) > 1
            or not step.reduced_axes
        ):
            return jaxprs.trace(step.job.definition, step.operands, step.source)
        function = formula(step, self._makers)
        return jaxprs.trace(function, step.operands, step.source) if function else None


def formula(step: Step, makers: Mapping[Value, Step]) -> Callable[..., Array] | None:
    """A polynomial, an arg-reduction or a pick, as maps and reductions of its operands."""
    if step.kind is Kind.POLYNOMIAL:
        return _POLYNOMIALS[step.name]
    if step.kind is Kind.ARG_REDUCTION:
        return functools.partial(picks.arg_extreme, step)
    is_pick = step.kind is Kind.PICK and step.operands[0].dtype.kind != "c"
    pick = picks.find_pick(step, makers) if is_pick else None
    return picks.formula(step, pick) if pick else None


def odd_type(step: Step) -> str | None:
    """What in the types of a step no row program can hold."""
    for x in step.values:
        if not isinstance(x.dtype, np.dtype) or x.dtype == jax.dtypes.float0:
            return f"{step.name} of {x.dtype}"
        if any(map(jax.export.is_symbolic_dim, x.shape)):
            return f"{step.name} of the symbolic shape {x.shape}"
    return None
