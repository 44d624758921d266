"""Kernels for a function's reductions over all pairs. They are chosen before it is cut in chains.

Each kernel computes its formula anew from the points, and all of them get the same bits. So the
roots whose formulas share an inexact step, a *cloud*, get kernels together or not at all.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jax_ops._kernels import x64
from jax_ops._kernels.chains.assembly import Piece
from jax_ops._kernels.chains.pair_verdicts import (
    Call,
    PairKernel,
    backend,
    check_depth,
    gains,
    kernel_of,
)
from jax_ops._kernels.chains.partition import Region
from jax_ops._kernels.chains.scores import ScoreClouds
from jax_ops._kernels.chains.verdicts import Judge
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.frontend.frame import Inexpressible
from jax_ops._kernels.frontend.pairs import matmuls
from jax_ops._kernels.frontend.pairs.assembly import assemble
from jax_ops._kernels.frontend.pairs.clouds import FEWEST_ELEMENTS, Cloud, clouds, of_scores
from jax_ops._kernels.frontend.pairs.reader import Formula, Reader
from jax_ops._kernels.frontend.pairs.survey import Survey
from jax_ops._kernels.ir.rewrite import Code
from jax_ops._kernels.ir.steps import Step, Value, live_steps, making, making_in_order
from jax_ops._kernels.jobs.fusion import Role
from jax_ops._kernels.jobs.pairs import AllPairs

# Given the large pair values, it gives the steps that another place does too.
Repeated = Callable[[set[Value]], Iterable[Step]]
# Gives a cloud's kernels, or none to leave it to the chains. It may raise `Inexpressible`.
Calls = Callable[[Cloud, Region, Role | None], list[Call]]


class Found(NamedTuple):
    """The code with its kernels, and a piece for each of those and for each cloud without any."""

    code: Code
    pieces: list[Piece]
    lent: frozenset[Step] = frozenset()

    @property
    def has_kernels(self) -> bool:
        return any(piece.kernel for piece in self.pieces)


def with_kernels(
    code: Code,
    fits: Callable[[Step], bool],
    judge: Judge,
    roles: Mapping[Step, Role | None],
    repeated: Repeated,
    fewest: int,
) -> Found:
    """For the clouds with at least the `fewest` elements that gain.

    All places that have `repeated` some steps follow one rule: a kernel makes the large pair values
    among those, and none of the others.
    """
    first = Found(code, [])
    if wide := _wide(code, fits, judge, repeated):
        first = _with_kernels(code, fits, judge, roles, repeated, 0, wide)
    second = _with_kernels(
        first.code, fits, judge, roles, lambda large: [*repeated(large), *first.lent], fewest, set()
    )
    return Found(second.code, [*first.pieces, *second.pieces])


def _wide(code: Code, fits: Callable[[Step], bool], judge: Judge, repeated: Repeated) -> set[Step]:
    """The matmuls whose clouds may get score kernels."""
    if backend(judge) != "native":
        return set()
    ratios, fewest = (matmuls.ALL, 0) if judge.insists else (matmuls.WORTH_READING, FEWEST_ELEMENTS)
    all_of = {s.result for s in matmuls.wide(code.steps, matmuls.ALL, 0) if fits(s)}
    twice = set(repeated(all_of)) if all_of else set()
    found = matmuls.wide(code.steps, ratios, fewest) - twice
    found |= matmuls.wide(code.steps, matmuls.BY_SHAPE, FEWEST_ELEMENTS) & twice
    return set(filter(fits, found))


def _with_kernels(
    code: Code,
    fits: Callable[[Step], bool],
    judge: Judge,
    roles: Mapping[Step, Role | None],
    repeated: Repeated,
    fewest: int,
    wide: set[Step],
) -> Found:
    """For the clouds that have `wide` matmuls, or if there are none for all clouds."""
    stored = set[Value]()
    while (survey := Survey(code, fits, stored=stored, wide=wide)).roots:
        large = survey.inexact_pairs(fewest_for(judge.implementation))
        twice = {x for step in repeated(large) for x in step.results}
        own = clouds(survey, code, fewest, twice & large, twice - large)
        if wide:
            own = [of_scores(survey, x, large) for x in own if not wide.isdisjoint(x.steps)]
            calls: Calls = ScoreClouds(survey, code, judge).calls
        else:
            calls = _pair_calls(code, survey, own, judge)
        found, refused = _of_clouds(code, survey, own, calls, roles)
        if stored or not (stored := {x for cloud in refused for x in _last_required(cloud)}):
            return found
    return Found(code, [])


def fewest_for(implementation: Backend | None) -> int:
    """The GPU's row kernel has no strided rows, and would refuse many small formulas."""
    return 0 if implementation == "pallas" else FEWEST_ELEMENTS


def _last_required(cloud: Cloud) -> Iterator[Value]:
    """What a kernel can store, if the steps after it are why a cloud is refused."""
    later = set[Value]()
    for step in reversed(cloud.steps):
        own = cloud.required.intersection(step.results)
        yield from own - later
        if own or not later.isdisjoint(step.results):
            later.update(step.operands)


def _of_clouds(
    code: Code,
    survey: Survey,
    found: Sequence[Cloud],
    calls_of: Calls,
    roles: Mapping[Step, Role | None],
) -> tuple[Found, list[Cloud]]:
    """Also gives the clouds that are refused."""
    calls, pieces, replaced, refused = list[Call](), list[Piece](), set[Step](), list[Cloud]()
    lent = frozenset[Step]()
    for cloud in found:
        steps = list(dict.fromkeys(survey.origins.get(step, step) for step in cloud.steps))
        region = Region(steps, cloud.roots, True)
        try:
            if not (own := calls_of(cloud, region, roles[steps[-1]])):
                continue
        except Inexpressible as error:
            obstacles = [o._replace(step=survey.origins.get(o.step, o.step)) for o in error.args]
            pieces.append(Piece(Region([], [], False), obstacles=obstacles))
            refused.append(cloud)
            continue
        calls += own
        lent |= cloud.lent
        pieces += (Piece(region, call.kernel) for call in own)
        origins = {survey.origins[step] for step in cloud.steps if step in survey.origins}
        # Beside scores, other steps stay as they were written, so that pair kernels can read them.
        replaced |= {s for s in origins if not survey.scores or survey.scores & {*s.operands}}
    return Found(_spliced(code, survey, calls, replaced) if calls else code, pieces, lent), refused


def _stages(survey: Survey, roots: Collection[Value]) -> dict[Value, int]:
    """How many roots, one after another, each value waits for."""
    stages: dict[Value, int] = defaultdict(int)
    for step in survey.steps if roots else ():
        stage = max((stages[x] + (x in roots) for x in step.operands), default=0)
        stages.update(dict.fromkeys(step.results, stage))
    return stages


def _pair_calls(code: Code, survey: Survey, found: Sequence[Cloud], judge: Judge) -> Calls:
    stages = _stages(survey, {root for cloud in found for root in cloud.roots})

    def of_cloud(cloud: Cloud, region: Region, role: Role | None) -> list[Call]:
        check_depth(cloud)
        calls = []
        with x64.mode_for(x for step in cloud.steps for x in step.values):
            reader = Reader(survey, cloud.given)
            for formulas in _shared_sweeps(reader, cloud.roots, stages):
                own = assemble(reader, formulas)
                kernel = kernel_of(own, PairKernel, AllPairs, role, judge)
                calls.append(Call(kernel, own.inputs, [formula.root for formula in formulas]))
        return calls if gains(code, calls, region, judge, bool(cloud.required)) else []

    return of_cloud


def _shared_sweeps(
    reader: Reader, roots: Sequence[Value], stages: Mapping[Value, int]
) -> list[list[Formula]]:
    """The formulas of the roots, in sets that one kernel can compute and that share work.

    A total can sweep either set of points, so it goes the way of others where it can.
    """
    sets: list[tuple[Hashable, set[Step], list[Formula]]] = []

    def placed(formula: Formula) -> tuple[int, Hashable, set[Step], Formula]:
        root, rewriter = formula.root, reader.rewriter
        points = frozenset(v for v in formula.variables if v.role != "inner")
        key = stages[root], points, root.aval.manual_axis_type
        steps = set(making(rewriter.steps, rewriter.positions, formula.outputs))
        shared = sum(len(steps & own) for other, own, _ in sets if other == key)
        return shared, key, steps, formula

    for formula in sorted(map(reader.formula, roots), key=lambda formula: formula.is_total):
        ways = [formula, reader.formula(formula.root, True)] if formula.is_total else [formula]
        _, key, steps, formula = max(map(placed, ways), key=lambda way: way[0])
        joined = [own for own in sets if own[0] == key and not steps.isdisjoint(own[1])]
        sets = [own for own in sets if not any(own is other for other in joined)]
        formulas = [*(other for own in joined for other in own[2]), formula]
        sets.append((key, steps.union(*(own[1] for own in joined)), formulas))
    return [formulas for *_, formulas in sets]


def _spliced(code: Code, survey: Survey, calls: Sequence[Call], replaced: set[Step]) -> Code:
    """The code in which kernels make the roots. Of the `replaced` steps, XLA runs the formulas."""
    makers = survey.makers | {x: s for s in code.steps if s not in replaced for x in s.results}
    for kernel, inputs, roots in calls:
        makers.update(kernel.makers(inputs, roots)[0])
    wanted = [*(x for step in code.steps for x in step.results), *code.outputs]
    return Code(live_steps(making_in_order(makers, wanted), code.outputs), code.outputs)
