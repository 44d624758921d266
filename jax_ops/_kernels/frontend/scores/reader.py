"""The formulas of the roots that one kernel computes, each from the scores at one position.

A kernel holds whole rows of scores. So a formula may use a reduction of its own row, and what
element-wise steps make of that. Any other use of the kernel's results waits for a later kernel.
"""

import functools
import itertools
import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

from jax import lax

from jax_ops._kernels.formats import accumulating_dtype
from jax_ops._kernels.frontend.frame import Inexpressible, Obstacle
from jax_ops._kernels.frontend.moves import MOST_PARTS
from jax_ops._kernels.frontend.pairs import indices, matmuls
from jax_ops._kernels.frontend.pairs.indices import Cut, Index, Indices, Variable, variables_in
from jax_ops._kernels.frontend.pairs.reader import Formula, Reader
from jax_ops._kernels.frontend.pairs.survey import Survey
from jax_ops._kernels.ir.facts import Kind
from jax_ops._kernels.ir.reducers import SUM
from jax_ops._kernels.ir.steps import Step, Value
from jax_ops._kernels.passes import inexact

# The variables of one axis, slowest first.
Digits = tuple[Variable, ...]
# What a position varies along.
_ROW, _COLUMN, _BOTH = 1, 2, 3


class Elsewhere(Exception):
    """A root cannot be in this kernel."""


class Loops(NamedTuple):
    """The variable along which a kernel has its rows, and those of its columns."""

    row: Variable
    columns: Digits


def position(digits: Digits) -> Index:
    lengths = [variable.length for variable in digits]
    return indices.flat([Index(0, ((variable, 1),)) for variable in digits], lengths)


def _normal(at: Indices) -> Indices:
    return tuple(Index(offset, tuple(sorted(terms))) for offset, terms in at)


def score_of(survey: Survey, root: Value) -> Value:
    """What a root reduces, or the root itself if it is stored."""
    return survey.reduced_pair(survey.makers[root]) or root


def summed_axes(survey: Survey, root: Value) -> Sequence[int]:
    """The axes of that which it reduces."""
    step, x = survey.makers[root], score_of(survey, root)
    if x is root or step.reduces:
        return step.axes if x is not root else ()
    return step.params["dimension_numbers"][0][step.operands.index(x)]


class ScoreReader(Reader):
    """The `tainted` values depend on the kernel's own results, and others make the `foreign` ones.

    Without `loops` it only finds the `visits`: where each wide matmul is first read. The `depths`
    have the variables that a matmul runs along together. XLA needs the `exports`, which it would
    round in another way than the kernel has.
    """

    def __init__(self, survey: Survey, given: Collection[Value], loops: Loops | None = None):
        super().__init__(survey, given)
        self.loops, self.tainted, self.foreign = loops, set[Value](), set[Value]()
        self.visits: dict[Step, Indices] = {}
        self.depths: dict[Hashable, Digits] = {}
        self.exports: dict[Value, Formula] = {}
        self._local: dict[tuple[Value, Indices], Value] = {}

    def read(self, root: Value, digits: Sequence[Digits]) -> Formula:
        """With these variables along the axes of its `score_of`. It may raise `Cut` too."""
        step, x = self.survey.makers[root], score_of(self.survey, root)
        summed, at = summed_axes(self.survey, root), tuple(map(position, digits))
        kept = [own for axis, own in enumerate(digits) if axis not in summed]
        reduced = [variable for axis in summed for variable in digits[axis]]
        if x is root:
            return _formula(root, kept, [], self._made(root, at))
        if step.reduces:
            terms = self._converted(step, self._at(x, at), accumulating_dtype(root.dtype))
        else:
            terms, kept = self._terms(step, step.operands.index(x), digits)
        reducer = step.reducer if step.reduces else SUM
        if not self.loops:
            return _formula(root, kept, reduced, terms)
        row, columns = self.loops
        has_depth = any(v.role == "inner" for own in kept for v in own)
        if set(columns) <= set(reduced):
            terms = self._total(replace(step, primitive=reducer.primitive), terms, columns)
            reduced = [variable for variable in reduced if variable not in columns]
            if not (reduced or has_depth):
                own = self._converted(step, terms, root.dtype)
                self._local[root, self._within(root, tuple(map(position, kept)))] = own
        elif not set(columns).isdisjoint(reduced) or (has_depth and row not in reduced):
            raise Elsewhere
        return _formula(root, kept, reduced, terms)._replace(reducer=reducer if reduced else None)

    def _within(self, value: Value, at: Indices) -> Indices:
        varying = self.survey.varying(value)
        return _normal(tuple(x if axis in varying else Index() for axis, x in enumerate(at)))

    def _at(self, value: Value, at: Indices) -> Value:
        at = self._within(value, at)
        if value in self.tainted and not self.survey.is_pair(value):
            return self._local.get((value, at)) or self._of_row(value, at)
        if self._side(at) == _BOTH and self._is_exact_map(value):
            return self._made(value, at)
        return super()._at(value, at)

    def _is_exact_map(self, value: Value) -> bool:
        """Of a stored array, as `~mask` is. XLA would store another one for all pairs."""
        step = self.survey.makers.get(value)
        if not step or step not in self.survey.maps or value in self.survey.pairs:
            return False
        is_map = step.kind is Kind.ELEMENTWISE or step.name in ("broadcast_in_dim", "transpose")
        others = [x for x in step.operands if x.size > 1]
        return is_map and not inexact.may_differ(step) and len(others) == 1

    def _is_inside(self, value: Value) -> bool:
        if value in self.tainted and value in self._given:
            raise Elsewhere
        return super()._is_inside(value)

    def _of_row(self, value: Value, at: Indices) -> Value:
        step = self.survey.makers[value]
        if step not in self.survey.maps or value in self.survey.stored or value in self.foreign:
            raise Elsewhere
        found = self._made(value, at)
        if value in self._given and inexact.may_differ(step):
            varying = self.survey.varying(value)
            digits = [indices.digits_of(at[axis]) or () for axis in varying]
            own = variables_in(at)
            is_whole = math.prod(v.length for v in own) == self.survey.size(value)
            is_whole &= at == self._within(value, _spread(value, varying, digits))
            if not is_whole or not self.loops or set(own) & set(self.loops.columns):
                raise Elsewhere
            self.exports[value] = _formula(value, digits, [], found)
        self._local[value, at] = found
        return found

    def _made(self, value: Value, at: Indices) -> Value:
        step = self.survey.makers[value]
        if step.name != "dot_general":
            return super()._made(value, at)
        self.visits.setdefault(step, at)
        contracted = step.params["dimension_numbers"][0]
        depth = self._depth([step.operands[0].shape[axis] for axis in contracted[0]])
        factors = []
        for side, x in enumerate(step.operands):
            own = {axis: at[place] for axis, place in matmuls.result_axes(step, side).items()}
            own.update(zip(contracted[side], map(position, depth), strict=True))
            factors.append(tuple(own[axis] for axis in range(len(x.shape))))
        if {self._side(own) for own in factors} != {_ROW, _COLUMN} and self.loops:
            raise Elsewhere
        first, second = (
            self._factor(step, *own) for own in zip(step.operands, factors, strict=True)
        )
        terms = self._apply(lax.mul, step, first, second)
        total = self._total(replace(step, primitive=SUM.primitive), terms, sum(depth, ()))
        return self._converted(step, total, value.dtype)

    def _terms(self, step: Step, side: int, digits: Sequence[Digits]) -> tuple[Value, list[Digits]]:
        """Of a matmul of the score on this side, and the variables of its result's axes."""
        (contracted, batch), other = step.params["dimension_numbers"], 1 - side
        y, free = step.operands[other], matmuls.free_axes(step, other)
        own = dict(zip(free, depth := self._depth([y.shape[axis] for axis in free]), strict=True))
        for axes in (contracted, batch):
            own.update(zip(axes[other], (digits[axis] for axis in axes[side]), strict=True))
        at = tuple(position(own[axis]) for axis in range(len(y.shape)))
        score = self._as_term(step, self._at(step.operands[side], tuple(map(position, digits))))
        if not any(depth):
            factor = self._as_term(step, self._at(y, at))
        elif self.loops and self._side(at) not in (_ROW, _COLUMN):
            raise Elsewhere
        else:
            factor = self._factor(step, y, at)
        kept = {place: digits[i] for i, place in matmuls.result_axes(step, side).items()}
        kept.update((place, own[i]) for i, place in matmuls.result_axes(step, other).items())
        return self._apply(lax.mul, step, score, factor), [x for _, x in sorted(kept.items())]

    def _depth(self, lengths: Sequence[int]) -> list[Digits]:
        """The digits of some axes that become one."""
        long = tuple(length for length in lengths if length != 1)
        first = sum(map(len, self.depths.values()))
        new = tuple(Variable("inner", length, i) for i, length in enumerate(long, first))
        variables = iter(self.depths.setdefault(long, new))
        return [() if length == 1 else (next(variables),) for length in lengths]

    def _side(self, at: Indices) -> int:
        own = variables_in(at)
        row, columns = self.loops or (None, ())
        return _ROW * (row in own) + _COLUMN * any(variable in own for variable in columns)

    def _as_term(self, step: Step, x: Value) -> Value:
        for dtype in matmuls.dtypes(step):
            x = self._converted(step, x, dtype)
        return x

    def _factor(self, step: Step, x: Value, at: Indices) -> Value:
        """It is read where it lies, before any transposes and broadcasts."""
        if x in self.tainted:
            raise Elsewhere
        row, columns = self.loops or (None, ())
        needed = {v for v in variables_in(at) if v.role == "inner" or v == row or v in columns}
        while (maker := self.survey.makers.get(x)) in self.survey.maps and maker.rearranges:
            try:
                before = indices.before(maker, maker.operands[0], at)
            except Cut as cut:
                is_repeated = maker.operands[0] in self.survey.repeats
                if (
                    is_repeated
                    and cut.inner > 1
                    and cut.variable.role == "point"
                    and not self.loops
                ):
                    raise
                break
            if x in self.survey.stored or not needed <= set(variables_in(before)):
                break
            x, at = maker.operands[0], before
        return self._as_term(step, self._load(x, _normal(at)))

    def _total(self, step: Step, terms: Value, digits: Digits) -> Value:
        """The others of the variables will be one axis with the first."""
        return self._emit(replace(step, params={"along": digits[0]}), [terms], terms.dtype)

    def _reduced(self, step: Step, fixed: dict[int, Index]) -> Value:
        """A short one, such as over coordinates, is written out."""
        (x,), dtype = step.operands, accumulating_dtype(step.result.dtype)
        ranges = [
            [fixed[i]] if i in fixed else list(map(Index, range(n))) for i, n in enumerate(x.shape)
        ]
        if math.prod(map(len, ranges)) > MOST_PARTS:
            raise Inexpressible(Obstacle(f"a score that sums over {MOST_PARTS} other terms", step))
        parts = [self._converted(step, self._at(x, at), dtype) for at in itertools.product(*ranges)]
        return functools.reduce(
            functools.partial(self._apply, step.reducer.combine.bind, step), parts
        )


def _spread(value: Value, varying: Sequence[int], digits: Sequence[Digits]) -> Indices:
    own = dict(zip(varying, digits, strict=True))
    return tuple(position(own.get(axis, ())) for axis in range(len(value.shape)))


def _formula(root: Value, kept: Sequence[Digits], reduced: Sequence[Variable], x: Value) -> Formula:
    own = list(itertools.chain(*kept))
    return Formula(root, [*own, *reduced], len(own), [x], None)
