"""Proving that the columns which a mask rules out change no result, so that they can be skipped.

Nothing is assumed about what a mask is for. With its value fixed, and with bounds on the factors,
every score in those columns lies in an interval. They may be skipped if all the terms of each sum
are then zero, and none passes an extreme that the other columns gave. So a row that is masked
throughout, or a NaN in a factor, gets all its columns and the result of `jnp`.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from jax_ops._kernels.ir.reducers import MAX, MIN, SUM
from jax_ops._kernels.ir.scores import ScoreProgram
from jax_ops._kernels.ir.steps import Step, Value, making
from jax_ops._kernels.maths.lanes import Lanes
from jax_ops._kernels.passes.inexact import is_float

_MOST_MASKS, _MOST_TRIED = 3, 12
# Each of these is monotonic in each operand, so its extremes lie at the corners.
_MONOTONIC: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name) for name in ("exp", "exp2", "expm1", "tanh", "log", "log1p", "sqrt")
    },
    **dict.fromkeys(("add", "add_any"), np.add),
    **{"sub": np.subtract, "mul": np.multiply, "div": np.divide, "neg": np.negative},
    **{"max": np.maximum, "min": np.minimum, "convert_element_type": np.asarray},
    "clamp": lambda low, x, high: np.clip(x, low, high),
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
}
# And these are on each side of zero.
_EVEN: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "square": np.square,
    "integer_pow": np.square,
}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_LOGIC = {"and": np.logical_and, "or": np.logical_or, "not": np.logical_not}
_CHOICE = {"select_n": lambda which, *cases: cases[min(int(which), len(cases) - 1)]}
_NUMPY: dict[str, Callable[..., Any]] = _MONOTONIC | _EVEN | _COMPARISONS | _LOGIC | _CHOICE


class Mask(NamedTuple):
    """Where a bool is so `dead`, a column is ruled out."""

    value: Value
    dead: bool


class Numbers(Protocol):
    """What the proof is computed with, for some rows."""

    def get(self, value: Value) -> Any:
        """A constant, or a value that is the same for all columns."""

    def like(self, number: Any, value: Value) -> Any:
        """A number, as a value of this dtype is held."""

    def evaluate(self, step: Step, operands: Sequence[Any]) -> Any: ...

    def magnitude(self, value: Value) -> Any:
        """The largest one in a factor or in an input of the columns, or NaN."""

    def length(self, axis: int) -> int: ...


# The least and the greatest value, which are one object if they are equal. NaN stands for any
# float, and None for any other number.
_Interval = tuple[Any, Any] | None


def _hull(corners: Sequence[Any]) -> tuple[Any, Any]:
    low, high = (
        functools.reduce(lambda x, y, name=name: x.apply(name, y), corners)  # type: ignore[misc]
        for name in ("min", "max")
    )
    return low, high


class _Proof:
    def __init__(self, program: ScoreProgram, mask: Mask, numbers: Numbers) -> None:
        self.program, self.numbers = program, numbers
        self._mask, dead = mask, numbers.like(mask.dead, mask.value)
        self._known: dict[Value, _Interval] = {mask.value: (dead, dead)}

    def of(self, x: Value) -> _Interval:
        if x not in self._known:
            self._known[x] = self._find(x)
        return self._known[x]

    def _anything(self, x: Value) -> _Interval:
        """The ends are two objects, as a comparison must not take this for a known NaN."""
        like = self.numbers.like
        return (like(math.nan, x), like(math.nan, x)) if is_float(x) else None

    def bound(self, x: Value) -> Any:
        """The magnitude of an input, or NaN if that is not finite."""
        own = self.numbers.magnitude(x)
        return own + (own - own)

    def _find(self, x: Value) -> _Interval:
        program, step = self.program, self.program.maker(x)
        if not program.is_wide(x):
            return (self.numbers.get(x),) * 2
        if matmul := program.scores.get(x):
            # Twice as much leaves room for rounding.
            terms = 2.0 * self.numbers.length(matmul.depth)
            top = self.bound(matmul.first) * self.bound(matmul.factor) * terms
            top += top - top
            return -top, top
        if step:
            return self._of_step(step)
        if is_float(x) and program.row_axis not in program.varies[x]:
            return -(top := self.bound(x)), top
        return self._anything(x)

    def _of_step(self, step: Step) -> _Interval:
        numbers, result = self.numbers, step.result
        if step.name == "select_n":
            return self._chosen(step)
        operands = list(map(self.of, step.operands))
        known = [own for own in operands if own]
        if len(known) < len(operands):
            if step.name != "convert_element_type" or not is_float(result):
                return self._anything(result)
            top = 2.0 ** (8 * step.operands[0].dtype.itemsize)
            low, high = (0, 1) if step.operands[0].dtype == np.bool_ else (-top, top)
            limit = float(np.finfo(np.float16).max)
            if result.dtype.itemsize < 4 and high > limit:
                return self._anything(result)
            return numbers.like(low, result), numbers.like(high, result)
        if all(low is high for low, high in known):
            return (numbers.evaluate(step, [low for low, _ in known]),) * 2
        is_even = step.name in _EVEN and step.params.get("y", 2) > 0
        has_nan = all(is_float(x) and x.dtype.itemsize > 1 for x in step.values)
        if not (has_nan and (is_even or step.name in _MONOTONIC)):
            return self._anything(result)
        corners: list[list[Any]] = [[]]
        for low, high in known:
            corners = [
                [*own, x] for own in corners for x in ((low,) if low is high else (low, high))
            ]
        low, high = known[-1]
        if is_even:
            corners.append([low.apply("max", 0).apply("min", high)])
        least, most = _hull([numbers.evaluate(step, own) for own in corners])
        # A NaN may hide between the corners, as in 0 / 0, 0 * inf and inf - inf.
        hides = least.equals(-math.inf) & most.equals(math.inf)
        if step.name == "div":
            hides |= ~((low > 0) | (high < 0))
        return (hides.select(math.nan, least), hides.select(math.nan, most))

    def _chosen(self, step: Step) -> _Interval:
        condition, *cases = step.operands
        if condition is self._mask.value:
            return self.of(cases[self._mask.dead])
        which, found = self.of(condition), [own for own in map(self.of, cases) if own]
        if len(found) < len(cases) or not (which or is_float(step.result)):
            return None
        if not which:
            return _hull([x for own in found for x in own])
        low = self.numbers.evaluate(step, [which[0], *(own[0] for own in found)])
        if all(own[0] is own[1] for own in found):
            return low, low
        return low, self.numbers.evaluate(step, [which[0], *(own[1] for own in found)])

    def vanishes(self, x: Value) -> Any:
        own = self.of(x)
        return own and own[0].equals(0) & own[1].equals(0)

    def conditions(self) -> Iterator[Any]:
        """All of them must hold. None never does."""
        program = self.program
        for step in program.row_reductions:
            own = self.of(step.operands[0])
            if step.reducer is SUM:
                yield self.vanishes(step.operands[0])
            elif own and step.reducer in (MAX, MIN):
                extreme = self.numbers.get(step.result)
                yield extreme >= own[1] if step.reducer is MAX else own[0] >= extreme
            else:
                yield None
        for matmul in (*program.row_matmuls.values(), *program.column_matmuls.values()):
            yield self.vanishes(matmul.first)
            yield self.bound(matmul.factor) >= 0
        for i in program.column_outputs:
            is_sum = program.results[i].reducer is SUM
            yield self.vanishes(program.terms(i)) if is_sum else None


def may_skip(program: ScoreProgram, mask: Mask, numbers: Numbers) -> Any:
    """For each row, whether its dead columns change nothing. None if that cannot be shown."""
    conditions = list(_Proof(program, mask, numbers).conditions())
    return None if None in conditions else functools.reduce(operator.and_, conditions)


def masks(program: ScoreProgram) -> list[Mask]:
    """Those that come before any matmul, and whose proof holds for ordinary numbers."""
    late = {step.result for step in program.steps if step.reduces}
    for step in program.steps:
        late.update([] if late.isdisjoint(step.operands) else step.results)
    users = (s for s in reversed(program.steps) if s.name in ("select_n", "convert_element_type"))
    firsts = dict.fromkeys(step.operands[0] for step in users)
    tried = [x for x in firsts if x.dtype == np.bool_ and program.is_wide(x) and x not in late]
    found: list[Mask] = []
    for value in tried[:_MOST_TRIED] if not program.stored_outputs else ():
        earlier = making(program.steps, program.positions, (mask.value for mask in found))
        if not any(value in step.operands for step in earlier):
            with np.errstate(all="ignore"):
                both = (Mask(value, dead) for dead in (False, True))
                found += [m for m in both if bool(may_skip(program, m, _Ordinary(program)))][:1]
    return found[:_MOST_MASKS]


class _Number(Lanes):
    def __init__(self, number: Any) -> None:
        self.number = np.float32(number)

    def __bool__(self) -> bool:
        return bool(self.number)

    def like(self, number: Any, dtype: Any = None) -> Any:
        return _Number(number)

    def apply(self, name: str, *others: Any) -> Any:
        operands = (getattr(x, "number", x) for x in (self, *others))
        return _Number(_NUMPY[name](*operands) if name in _NUMPY else math.nan)

    def select(self, yes: Any, no: Any) -> Any:
        return self.apply("select_n", no, yes)

    multiply_add = astype = view = None  # type: ignore[assignment]


class _Ordinary:
    """Every number that is no constant is 1."""

    def __init__(self, program: ScoreProgram) -> None:
        self._known = {x: _Number(x.number) for x in program.values if x.constant is not None}
        for step in program.steps:
            if all(x in self._known for x in step.operands):
                self._known[step.result] = self.evaluate(step, list(map(self.get, step.operands)))

    def get(self, value: Value) -> _Number:
        return self._known.get(value, _Number(1))

    def like(self, number: Any, value: Value) -> _Number:
        return _Number(number)

    def evaluate(self, step: Step, operands: Sequence[_Number]) -> _Number:
        return operands[0].apply(step.name, *operands[1:])

    def magnitude(self, value: Value) -> _Number:
        return _Number(1)

    def length(self, axis: int) -> int:
        return 1
