"""Which values of a function have a number for all pairs of points, and so are never stored.

Such a *pair value* begins where two arrays are broadcast against each other. Two of its axes then
count points. It passes through maps, moves and reductions of other axes, and ends in a *root*: a
reduction over points, or an array that some other step needs whole.

The result of a wide matmul is a pair value too, and makes a *score* of each one that it enters. Any
reduction of a score is a root, and so is a matmul of one.
"""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import jax

from jax_ops._kernels import compat, x64
from jax_ops._kernels.frontend.decompose import odd_type
from jax_ops._kernels.frontend.pairs import formulas, indices, matmuls
from jax_ops._kernels.frontend.pairs.formulas import FEW
from jax_ops._kernels.frontend.pairs.points import (
    FEWEST_POINTS,
    carried,
    crossed_axes,
    joined_axes,
    keeps_shape,
    maps,
)
from jax_ops._kernels.ir import jaxprs
from jax_ops._kernels.ir.facts import Kind
from jax_ops._kernels.ir.reducers import PROD
from jax_ops._kernels.ir.rewrite import Code
from jax_ops._kernels.ir.steps import JobStep, Step, Value, instead_of
from jax_ops._kernels.passes import inexact

# Beside a stored array of this share of its size, a pair value saves no memory.
_AS_LARGE = 0.75


class Pairs(NamedTuple):
    """How many sets of `points` each axis of a value counts.

    On its way it began in arrays of at most `base` elements, and grew to `peak`.
    """

    points: tuple[int, ...]
    base: int
    peak: int


class Survey:
    """Of some code, in which only the steps that `fit` may make pair values.

    `steps` has formulas in place of some steps, which are their `origins`. The `products`
    in those are the terms of matmuls. `repeats` has the axes
    along which a value does not vary, and `reduced` the results of reductions of pair values. To
    all that use them, the `stored` values are arrays like any other. It stores those that other
    steps have `needed` whole, if they are `rounded`: costly, or inexact. The `wide` matmuls begin
    `scores`, and `maps` has the steps that a formula could follow element by element.
    """

    def __init__(
        self,
        code: Code,
        fits: Callable[[Step], bool],
        may_store: bool = True,
        stored: Collection[Value] = (),
        wide: Collection[Step] = (),
    ) -> None:
        self._wide = wide
        self._fits, self._formulas = fits, dict[Step, list[Step]]()
        self.products: set[Value] = set()
        self.origins: dict[Step, Step] = {}
        self.stored = set(stored)
        while True:
            self.steps: list[Step] = []
            self.makers: dict[Value, Step] = {}
            self.repeats: dict[Value, frozenset[int]] = {}
            self.pairs: dict[Value, Pairs] = {}
            self.reduced: set[Value] = set()
            self.rounded: set[Value] = set()
            self.needed: set[Value] = set()
            self.scores: set[Value] = set()
            self.maps: set[Step] = set()
            known = len(self.stored)
            for step in code.steps:
                self._add(step)
            if may_store:
                self.stored.update(self._whole([*self.needed, *code.outputs]))
            if len(self.stored) == known:
                return

    @property
    def roots(self) -> list[Value]:
        ends = (self.reduced - self.pairs.keys()) | (self.stored & self.pairs.keys())
        return [x for step in self.steps for x in step.results if x in ends]

    def inexact_pairs(self, fewest: int) -> set[Value]:
        """The `rounded` pair values that have had at least the `fewest` elements."""
        return {x for x, own in self.pairs.items() if own.peak >= fewest and x in self.rounded}

    def is_pair(self, value: Value) -> bool:
        return value in self.pairs and value not in self.stored

    def is_score(self, value: Value) -> bool:
        return value in self.scores and value not in self.stored

    def reduced_pair(self, step: Step) -> Value | None:
        """The pair value that a reduction or a matmul takes. Of two it is the larger."""
        reduces = step.name == "dot_general" or (step.reduces and not step.rearranges)
        if not reduces or step.results[0] not in self.reduced:
            return None
        return max(step.operands, key=lambda x: (self.is_score(x), x.size))

    def is_inside(self, value: Value) -> bool:
        """Whether a formula that uses a value computes it too. So it does a broadcast array."""
        is_spread = value in self.repeats and not (value in self.reduced or value in self.stored)
        return self.is_pair(value) or (is_spread and self.makers[value].kind is not Kind.IOTA)

    def varying(self, value: Value) -> list[int]:
        own = self.repeats.get(value, ())
        return [axis for axis, length in enumerate(value.shape) if length != 1 and axis not in own]

    def size(self, value: Value) -> int:
        """Its elements, without repeats."""
        return math.prod(value.shape[axis] for axis in self.varying(value))

    def _whole(self, values: Collection[Value]) -> Iterator[Value]:
        """What to store so that XLA has these values. It makes a cheap exact one again."""
        for value in filter(self.is_pair, values):
            while (step := self.makers[value]).rearranges:
                value = step.operands[0]
            yield from [value] if value in self.rounded else []

    def _add(self, step: Step) -> None:
        fits = step in self.origins or self._fits(step)
        fits = fits and not (odd_type(step) or step.acts) and all(x.size for x in step.values)
        is_map = maps(step)
        is_scored = any(map(self.is_score, step.operands))
        is_matmul = fits and (is_scored or self._begins_scores(step)) and matmuls.is_plain(step)
        is_kept = is_map or is_matmul or (is_scored and step.name == "dot_general")
        if is_scored and self.is_score(x := step.operands[0]):
            long = enumerate(zip(x.shape, self.pairs[x].points, strict=True))
            is_kept &= not formulas.thins(step, [i for i, (n, own) in long if own and n > FEW])
        if fits and not is_kept and (parts := self._spelt_out(step)):
            for part in parts:
                self._add(part)
            return
        self.steps.append(step)
        self.makers.update(dict.fromkeys(step.results, step))
        paired = [x for x in step.operands if self.is_pair(x)]
        if is_matmul:
            self._multiply(step, paired)
        elif fits and step.kind is Kind.IOTA:
            self._vary(step.result, [step.params["dimension"]])
        elif fits and is_map and (step.name != "bitcast_convert_type" or keeps_shape(step)):
            self.maps.add(step)
            for result in step.results:
                self._map(step, result, paired)
        elif fits and paired and step.kind is Kind.REDUCTION:
            self._reduce(step)
        else:
            self.needed.update(paired)
        if inexact.may_differ(step) or step.reduces or not self.rounded.isdisjoint(paired):
            self.rounded.update(step.results)

    def _spelt_out(self, step: Step) -> list[Step]:
        """The steps of its formula, if it has one and works on pairs or makes them."""
        if step.name == "dot_general":
            rows, columns, terms = formulas.sides(step)
            begins = terms <= FEW and min(rows, columns) >= FEWEST_POINTS * terms
        else:
            begins = step.kind is Kind.PICK and step.operands[0] in self.repeats
        is_own = step.kind is Kind.REDUCTION and not isinstance(step, JobStep)
        if is_own or not (begins or any(map(self.is_pair, step.operands))):
            return []
        if step not in self._formulas:
            self._formulas[step] = parts = self._traced(step)
            self.origins.update(dict.fromkeys(parts, self.origins.get(step, step)))
            if step.name == "dot_general":
                self.products.update(part.result for part in parts if part.name == "mul")
        return self._formulas[step]

    def _traced(self, step: Step) -> list[Step]:
        if not (function := formulas.formula(step, self.makers)):
            return []
        try:
            with x64.mode_for(step.values):
                jaxpr = jax.make_jaxpr(lambda *xs: function(*xs))(*(x.aval for x in step.operands))
        except Exception as error:
            if compat.is_sharding_error(error):
                return []
            raise
        parts, outputs = jaxprs.flatten(jaxpr, step.operands)
        return instead_of(step, [replace(part, source=step.source) for part in parts], outputs)

    def _begins_scores(self, step: Step) -> bool:
        sizes = (x.size for x in step.operands if self.is_pair(x))
        return step in self._wide and max(sizes, default=0) < step.result.size

    def _multiply(self, step: Step, paired: Sequence[Value]) -> None:
        """A matmul that makes scores or sums them. Its factors are stored arrays."""
        result = step.result
        if self._begins_scores(step):
            free = (
                [matmuls.result_axes(step, n)[i] for i in matmuls.free_axes(step, n)]
                for n in (0, 1)
            )
            longest = [max(axes, key=result.shape.__getitem__) for axes in free]
            points = tuple(int(axis in longest) for axis in range(len(result.shape)))
            self.pairs[result] = Pairs(points, max(x.size for x in step.operands), result.size)
            self.scores.add(result)
            self.needed.update(paired)
            return
        self.reduced.add(result)
        if formulas.sides(step)[:2] != (1, 1):
            others = list(step.operands)
            others.remove(self.reduced_pair(step))  # type: ignore[arg-type]
            self.needed.update(x for x in others if x in paired)

    def _vary(self, value: Value, axes: Collection[int]) -> None:
        long = (axis for axis, length in enumerate(value.shape) if length != 1)
        if repeats := frozenset(long).difference(axes):
            self.repeats[value] = repeats

    def _map(self, step: Step, result: Value, paired: Sequence[Value]) -> None:
        runs = {x: indices.runs(step, x, result) for x in step.operands}
        varying = {x: set(self.varying(x)) for x in runs}
        spans = {x: {i for own, new in runs[x] if varying[x] & {*own} for i in new} for x in runs}
        self._vary(result, set().union(*spans.values(), joined_axes(step)))
        size, shape = self.size(result), result.shape
        arrays = max((self.size(x) for x in runs if x not in paired), default=0)
        own = 0 if result in self.products else size
        if not paired:
            if found := crossed_axes(list(spans.values()), shape):
                points = tuple(int(axis in found) for axis in range(len(shape)))
                self.pairs[result] = Pairs(points, arrays, own)
            return
        counts = {x: carried(self.pairs[x].points, runs[x], shape) for x in paired}
        points = tuple(map(max, zip(*counts.values(), strict=True)))
        base = max(self.pairs[x].base for x in paired)
        peak = max(self.pairs[x].peak for x in paired)
        # Features of one set of points that meet another set are a stored array to those pairs.
        crossing = crossed_axes(list(spans.values()), shape)
        shortest = min((shape[axis] for axis in crossing), default=0)
        for x in paired:
            length = min((shape[i] for i, count in enumerate(counts[x]) if count), default=0)
            if FEWEST_POINTS * length <= shortest and FEWEST_POINTS * self.size(x) <= size:
                self.stored.add(x)
        is_score = not self.scores.isdisjoint(paired)
        if sum(points) < 2 if is_score else peak and arrays >= _AS_LARGE * peak:
            self.needed.update(paired)
            self.repeats.pop(result, None)
        elif sum(points) >= 2:
            self.pairs[result] = Pairs(points, base, max(peak, own))
            self.scores.update([result] if is_score else ())
        else:  # a slice of one row
            self.reduced.add(result)

    def _reduce(self, step: Step) -> None:
        (x,), result = step.operands, step.result
        points, base, peak = self.pairs[x]
        if step.reducer is PROD and any(points[axis] for axis in step.axes):
            self.needed.add(x)
            return
        kept = [axis for axis in range(len(x.shape)) if axis not in step.axes]
        self._vary(result, [i for i, axis in enumerate(kept) if axis in self.varying(x)])
        self.reduced.add(result)
        points, size = tuple(points[axis] for axis in kept), self.size(result)
        if sum(points) >= 2 and 2 * size > base and x not in self.scores:
            self.pairs[result] = Pairs(points, base, max(peak, size))
