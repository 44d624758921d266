"""Which roots see the same scores, and which of their axes could be a kernel's rows and columns."""

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from jax_ops._kernels.frontend.frame import Inexpressible, Obstacle
from jax_ops._kernels.frontend.pairs import matmuls
from jax_ops._kernels.frontend.pairs.indices import Cut, Index, Indices, Variable, variables_in
from jax_ops._kernels.frontend.pairs.survey import Survey
from jax_ops._kernels.frontend.scores.reader import (
    Digits,
    Loops,
    ScoreReader,
    score_of,
    summed_axes,
)
from jax_ops._kernels.ir.steps import Step, Value

_MOST_WAYS = 4


class Frame(NamedTuple):
    """The first wide `matmul` of a formula, the position `at` which that is read, and all loops."""

    matmul: Step
    at: Indices
    variables: frozenset[Variable]

    def side(self, number: int) -> list[Variable]:
        """The variables along which only one of the factors varies."""
        axes = matmuls.result_axes(self.matmul, number)
        return variables_in(self.at[axes[i]] for i in matmuls.free_axes(self.matmul, number))


class Placed(NamedTuple):
    """A root with the `digits` of its score's axes, of which some variables are `reduced`."""

    frame: Frame
    digits: list[Digits]
    reduced: set[Variable]


def place(survey: Survey, given: Collection[Value], root: Value, order: Sequence[Step]) -> Placed:
    """Variables are named by their place in the matmul, so roots that can share them do."""
    step, score = survey.makers[root], score_of(survey, root)
    summed = summed_axes(survey, root)
    is_matmul = score is not root and not step.reduces
    varying = {*(range(len(score.shape)) if is_matmul else survey.varying(score)), *summed}
    fresh = itertools.count()
    digits: list[Digits] = [
        (Variable("point", n, next(fresh)),) if axis in varying and n != 1 else ()
        for axis, n in enumerate(score.shape)
    ]
    while True:
        reader = ScoreReader(survey, given)
        try:
            reader.read(root, digits)
            break
        except Cut as cut:
            if cut.inner == 1 or cut.variable.role != "point":
                raise Inexpressible(Obstacle("scores that are cut in parts", step)) from None
            lengths = cut.variable.length // cut.inner, cut.inner
            halves = {cut.variable: tuple(Variable("point", n, next(fresh)) for n in lengths)}
            digits = [sum((halves.get(v, (v,)) for v in own), ()) for own in digits]
    matmul = next((own for own in order if own in reader.visits), None)
    if not matmul:
        raise Inexpressible(Obstacle("a step that scores share with other pairs", step))
    at = [sorted(index.terms, key=lambda term: -abs(term[1])) for index in reader.visits[matmul]]
    ranked = dict.fromkeys([*(v for terms in at for v, _ in terms), *itertools.chain(*digits)])
    names = {variable: variable._replace(number=i) for i, variable in enumerate(ranked)}
    renamed = tuple(
        Index(index.offset, tuple((names[v], n) for v, n in terms))
        for index, terms in zip(reader.visits[matmul], at, strict=True)
    )
    digits = [tuple(map(names.__getitem__, own)) for own in digits]
    frame = Frame(matmul, renamed, frozenset(names.values()))
    return Placed(frame, digits, {variable for axis in summed for variable in digits[axis]})


def ways(frame: Frame, roots: Sequence[Placed]) -> list[Loops]:
    """The columns are what some root reduces on one side, or else the longest axis of a side."""
    found: dict[Loops, None] = {}
    for side, columns in _columns(frame, roots):
        if columns and (others := frame.side(1 - side)):
            found[Loops(max(others, key=lambda v: v.length), columns)] = None
    longest = sorted(found, key=lambda own: -math.prod(v.length for v in own.columns))
    return longest[:_MOST_WAYS]


def _columns(frame: Frame, roots: Sequence[Placed]) -> Iterator[tuple[int, Digits]]:
    for side in (1, 0):
        own = frame.side(side)
        reduced = [tuple(v for v in own if v in root.reduced) for root in roots]
        longest = tuple(sorted(own, key=lambda v: v.length)[-1:])
        yield from ((side, columns) for columns in list(filter(None, reduced)) or [longest])
