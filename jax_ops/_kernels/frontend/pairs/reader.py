"""The formula for one element of a root, found by following its position back to stored arrays.

So nothing has to match axes: `x[:, None] - x` reads one array at two positions, and a transpose or
a slice only changes a position.
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._kernels.formats import accumulating_dtype
from jax_ops._kernels.frontend.frame import Inexpressible, Obstacle
from jax_ops._kernels.frontend.moves import MOST_PARTS
from jax_ops._kernels.frontend.pairs import algebra, indices
from jax_ops._kernels.frontend.pairs.indices import Cut, Index, Indices, Variable
from jax_ops._kernels.frontend.pairs.survey import Survey
from jax_ops._kernels.ir import jaxprs
from jax_ops._kernels.ir.facts import Kind
from jax_ops._kernels.ir.pairs import factors
from jax_ops._kernels.ir.reducers import Reducer
from jax_ops._kernels.ir.rewrite import Rewriter
from jax_ops._kernels.ir.steps import Step, Value
from jax_ops._kernels.passes import inexact
from jax_ops._kernels.passes.simplify import as_choice

_MOST_PARTS, _MOST_STEPS = 4 * MOST_PARTS, 4000
# One factor of an axis: a loop, or the length of one that is unrolled.
Digit = Variable | int


class Load(NamedTuple):
    """An element of a stored array, or without one the position itself."""

    array: Value | None
    at: Indices


class Formula(NamedTuple):
    """An array with these `digits`, and an output for each position along the unrolled ones.

    The first `kept` digits are those of the root. A `reducer` combines the others.
    """

    root: Value
    digits: list[Digit]
    kept: int
    outputs: list[Value]
    reducer: Reducer | None

    @property
    def variables(self) -> list[Variable]:
        return [digit for digit in self.digits if isinstance(digit, Variable)]

    @property
    def is_total(self) -> bool:
        """Whether it reduces both sets of points."""
        return len(self.digits) > self.kept + 1


class _Axis(NamedTuple):
    length: int
    counts_points: bool = False
    is_reduced: bool = False


def length_of(digit: Digit) -> int:
    return digit.length if isinstance(digit, Variable) else digit


class Reader:
    """All formulas share the `rewriter`'s steps, whose inputs are the `loads`.

    A reduction among them has its variable as the parameter `along`. XLA makes the `given` values.
    """

    def __init__(self, survey: Survey, given: Collection[Value]) -> None:
        self.survey, self._given = survey, given
        self.rewriter = Rewriter(algebra.simpler, algebra.key)
        self.loads: dict[Load, Value] = {}
        self._found: dict[tuple[Value, Indices], Value] = {}
        self._ages: dict[Value, int] = {}

    def formula(self, root: Value, turned: bool = False) -> Formula:
        """Of two reduced sets of points the shorter is swept, or if it is `turned` the other."""
        survey, step = self.survey, self.survey.makers[root]
        varying, reduces = survey.varying(root), step.reduces and not step.rearranges
        if reduces:
            (x,) = step.operands
            points = survey.pairs[x].points
            places = [axis for axis in range(len(x.shape)) if axis not in step.axes]
        else:
            x, places = root, list(range(len(root.shape)))
            points = survey.pairs[root].points if root in survey.pairs else (1,) * len(places)
        places = [places[axis] for axis in varying]
        kept = len(places)
        for axis in sorted(step.reduced_axes if reduces else (), key=lambda i: -x.shape[i]):
            if points[axis] and (len(places) == kept or sum(points[i] for i in places) < 2):
                places.append(axis)
        is_map = len(places) == kept

        def element(found: Sequence[Index]) -> Value:
            if is_map:
                own = dict(zip(varying, found, strict=True))
                return self._made(root, tuple(own.get(i, Index()) for i in range(len(root.shape))))
            return self._reduced(step, dict(zip(places, found, strict=True)))

        axes = [_Axis(x.shape[i], bool(points[i]), n >= kept) for n, i in enumerate(places)]
        digits, outputs = self._bind(step, axes, element, (), turned)
        count, reducer = sum(map(len, digits[:kept])), None if is_map else step.reducer
        return Formula(root, list(itertools.chain(*digits)), count, outputs, reducer)

    def _bind(
        self,
        step: Step,
        axes: Sequence[_Axis],
        element: Callable[[Sequence[Index]], Value],
        taken: Collection[Variable],
        turned: bool = False,
    ) -> tuple[list[list[Digit]], list[Value]]:
        """The digits of some axes, and the elements. It cuts a loop wherever a step asks."""
        lengths = [[axis.length] for axis in axes]  # negative where it is unrolled
        while True:
            digits = _named(axes, lengths, taken, turned)
            unrolled = [range(n) for own in digits for n in own if isinstance(n, int)]
            if math.prod(map(len, unrolled)) > _MOST_PARTS:
                raise Inexpressible(
                    Obstacle(f"pairs that are cut in over {_MOST_PARTS} parts", step)
                )
            try:
                return digits, [
                    element(_positions(digits, n)) for n in itertools.product(*unrolled)
                ]
            except Cut as cut:
                found = [
                    (i, own.index(cut.variable))
                    for i, own in enumerate(digits)
                    if cut.variable in own
                ]
                if not found:
                    raise
                ((axis, at),), length = found, cut.variable.length
                lengths[axis][at : at + 1] = (
                    [length // cut.inner, cut.inner] if cut.inner > 1 else [-length]
                )

    def _at(self, value: Value, at: Indices) -> Value:
        if value.is_number:
            return value
        varying = self.survey.varying(value)
        at = tuple(index if axis in varying else Index() for axis, index in enumerate(at))
        if (value, at) not in self._found:
            is_inside = self._is_inside(value) or self._is_number(value)
            self._found[value, at] = self._made(value, at) if is_inside else self._load(value, at)
        return self._found[value, at]

    def _is_inside(self, value: Value) -> bool:
        return self.survey.is_inside(value) and value not in self._given

    def _is_number(self, value: Value) -> bool:
        """Whether it folds to one, as the exponent in the derivative of `r ** 1.5` does."""
        step = self.survey.makers.get(value)
        if not step or value.size > 1 or not (step.rearranges or algebra.folds(step)):
            return False
        return all(x.is_number or self._is_number(x) for x in step.operands)

    def _load(self, array: Value | None, at: Indices) -> Value:
        dtype = np.dtype(np.int32) if array is None else array.dtype
        return self.loads.setdefault(Load(array, at), Value(dtype))

    def _made(self, value: Value, at: Indices) -> Value:
        """An element of a value, from those of its step's operands."""
        step = self.survey.makers[value]
        if len(self.rewriter.steps) > _MOST_STEPS:
            raise Inexpressible(Obstacle("a formula that would take too long to compile", step))
        if step.rearranges:
            return self._at(step.operands[0], indices.before(step, step.operands[0], at))
        if step.reduces:
            kept = [axis for axis in range(len(step.operands[0].shape)) if axis not in step.axes]
            total = self._reduced(step, dict(zip(kept, at, strict=True)))
            return self._converted(step, total, value.dtype)
        if step.kind is Kind.MOVE:
            return self._padded(step, at) if step.name == "pad" else self._moved(step, value, at)
        operands = []
        for x in step.operands:
            operands.append(self._at(x, indices.before(step, x, at)))
        own = replace(step, operands=tuple(operands), results=(Value(value.dtype),))
        if value not in self.survey.products and (code := as_choice(own, self.rewriter.maker)):
            return self._emit(code.steps[0], code.steps[0].operands, value.dtype)
        return self._emit(step, self._in_order(step, operands), value.dtype)

    def _in_order(self, step: Step, operands: list[Value]) -> list[Value]:
        """The square of `b - a` as that of `a - b`, so that both halves of a force share it."""
        own, maker = factors(step), self.rewriter.maker(operands[0])
        is_even = step.name == "abs" or (own and own[0] is own[1])
        if not (is_even and maker and maker.name == "sub" and inexact.adds(maker)):
            return operands
        ages = [self._ages.setdefault(x, len(self._ages)) for x in maker.operands]
        if ages[0] <= ages[1]:
            return operands
        return [self._emit(maker, maker.operands[::-1], maker.result.dtype)] * len(operands)

    def _emit(self, step: Step, operands: Sequence[Value], dtype: np.dtype) -> Value:
        result = Value(dtype)
        self.rewriter.add(replace(step, operands=tuple(operands), results=(result,)))
        return self.rewriter.current([result])[0]

    def _apply(self, function: Callable[..., Array], step: Step, *operands: Value) -> Value:
        steps, outputs = jaxprs.trace(function, operands, step.source)
        for part in steps:
            self.rewriter.add(part)
        return self.rewriter.current(outputs)[0]

    def _converted(self, step: Step, x: Value, dtype: np.dtype) -> Value:
        return x if x.dtype == dtype else self._apply(lambda x: x.astype(dtype), step, x)

    def _reduced(self, step: Step, fixed: dict[int, Index]) -> Value:
        """A reduction along the axes that are not `fixed`, in a dtype for summing further."""
        (x,), reducer = step.operands, step.reducer
        dtype = accumulating_dtype(step.result.dtype)
        inner = [axis for axis in step.reduced_axes if axis not in fixed]

        def element(found: Sequence[Index]) -> Value:
            own = fixed | dict(zip(inner, found, strict=True))
            at = tuple(own.get(axis, Index()) for axis in range(len(x.shape)))
            return self._converted(step, self._at(x, at), dtype)

        axes = [_Axis(x.shape[axis]) for axis in inner]
        digits, parts = self._bind(step, axes, element, indices.variables_in(fixed.values()))
        total = functools.reduce(functools.partial(self._apply, reducer.combine.bind, step), parts)
        for digit in reversed(list(itertools.chain(*digits))):
            if isinstance(digit, Variable):
                own = replace(step, primitive=reducer.primitive, params={"along": digit})
                total = self._emit(own, [total], dtype)
        return total

    def _moved(self, step: Step, value: Value, at: Indices) -> Value:
        first, *others = indices.moved(step, value, at)
        found = self._at(first.operand, first.at)
        for operand, own, index, start in others:
            position = self._load(None, (index.scaled(1, -start),))
            found = self._apply(_if_reached, step, position, self._at(operand, own), found)
        return found

    def _padded(self, step: Step, at: Indices) -> Value:
        filling, source = self._at(step.operands[1], ()), indices.padded(step, at)
        if source is None:
            return filling
        found = self._at(step.operands[0], source[0])
        for index, length in source[1]:
            within = functools.partial(_if_within, length)
            found = self._apply(within, step, self._load(None, (index,)), found, filling)
        return found


def _if_reached(position: Array, x: Array, earlier: Array) -> Array:
    return jnp.where(position >= 0, x, earlier)


def _if_within(length: int, position: Array, x: Array, filling: Array) -> Array:
    return jnp.where((position >= 0) & (position < length), x, filling)


def _named(
    axes: Sequence[_Axis], lengths: Sequence[list[int]], taken: Collection[Variable], turned: bool
) -> list[list[Digit]]:
    """A variable for each loop, with the first name that is free."""
    loops = [(i, j) for i, own in enumerate(lengths) for j, length in enumerate(own) if length > 0]
    reduced = sorted(
        (p for p in loops if axes[p[0]].is_reduced), key=lambda p: -lengths[p[0]][p[1]]
    )
    has_points = any(axis.counts_points and not axis.is_reduced for axis in axes)
    swept = reduced[:1] if turned or has_points else reduced[:2][-1:]
    used, digits = set(taken), [list[Digit](-length for length in own) for own in lengths]
    for i, j in loops:
        first = Variable("inner", lengths[i][j])
        if axes[i].counts_points:
            first = first._replace(role="swept" if (i, j) in swept else "point")
        names = (first._replace(number=number) for number in itertools.count())
        digits[i][j] = variable = next(name for name in names if name not in used)
        used.add(variable)
    return digits


def _positions(digits: Sequence[list[Digit]], numbers: Sequence[int]) -> list[Index]:
    """The index along each axis, where the unrolled digits have these numbers."""
    rest = iter(numbers)
    return [
        indices.flat(
            [Index(0, ((x, 1),)) if isinstance(x, Variable) else Index(next(rest)) for x in own],
            list(map(length_of, own)),
        )
        for own in digits
    ]
