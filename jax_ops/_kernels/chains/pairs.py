"""Kernels for a function's reductions over all pairs. They are chosen before it is cut in chains.

Each kernel computes its formula anew from the points, and all of them get the same bits. So the
roots whose formulas share an inexact step, a *cloud*, get kernels together or not at all.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
from jax import Array, lax

from jax_ops._kernels import x64
from jax_ops._kernels.chains import xla_time
from jax_ops._kernels.chains.assembly import Piece, making_in_order
from jax_ops._kernels.chains.fusions import Fusions, bytes_of
from jax_ops._kernels.chains.kernel import Kernel, one_sharding
from jax_ops._kernels.chains.partition import Region
from jax_ops._kernels.chains.verdicts import MARGIN, Judge, no_gain
from jax_ops._kernels.cpu.llvm import host
from jax_ops._kernels.cpu.pairs import call as native
from jax_ops._kernels.cpu.pairs.layout import lay_out
from jax_ops._kernels.dispatch import primitive, routing
from jax_ops._kernels.dispatch.job import PLATFORMS, Backend, Place
from jax_ops._kernels.frontend.frame import Inexpressible, Obstacle, refuse
from jax_ops._kernels.frontend.pairs.assembly import Assembly, assemble
from jax_ops._kernels.frontend.pairs.clouds import HUGE_BYTES, Cloud, clouds
from jax_ops._kernels.frontend.pairs.reader import Formula, Reader
from jax_ops._kernels.frontend.pairs.survey import Survey
from jax_ops._kernels.ir.rewrite import Code
from jax_ops._kernels.ir.steps import Step, Value, live_steps, making
from jax_ops._kernels.jobs.fusion import Role
from jax_ops._kernels.jobs.pairs import AllPairs
from jax_ops._kernels.passes import costs

# To start a kernel, and the small loops of XLA around it.
_LAUNCH = 5000.0
# A cloud of so few kernels, and whose arrays could be stored, may be left to the chains.
_MOST_ROUNDS, _SMALL_BYTES = 3, 2**24
_TUNED_APART = "kernels over all pairs that must agree, and would be tuned one by one"


@dataclass(frozen=True, eq=False)
class PairKernel(Kernel):
    job: AllPairs

    @functools.cached_property
    def refusal(self) -> str | None:
        return native.refusal(self.job.simplified)

    @functools.cached_property
    def time(self) -> float:
        code, call = self.alone
        others = [step for step in code.steps if step is not call]
        own = lay_out(self.job.simplified, [x.shape for x in call.operands]).time
        return own + xla_time.of(Fusions(*code), others, launch=0)


class _Call(NamedTuple):
    kernel: PairKernel
    inputs: list[Value]
    roots: list[Value]


class Found(NamedTuple):
    """The code with its kernels, and a piece for each of those and for each cloud without any."""

    code: Code
    pieces: list[Piece]

    @property
    def has_kernels(self) -> bool:
        return any(piece.kernel for piece in self.pieces)


def with_kernels(
    code: Code,
    survey: Survey,
    judge: Judge,
    roles: Mapping[Step, Role | None],
    required: Collection[Step],
    fewest: int,
) -> Found:
    """For the clouds with at least the `fewest` elements that gain, or hold a `required` step."""
    calls, pieces, replaced = list[_Call](), list[Piece](), set[Step]()
    found = clouds(survey, code, fewest)
    stages = _stages(survey, {root for cloud in found for root in cloud.roots})
    for cloud in found:
        steps = list(dict.fromkeys(survey.origins.get(step, step) for step in cloud.steps))
        region = Region(steps, cloud.roots, True)
        try:
            own = list(_calls(cloud, survey, stages, judge, roles[steps[-1]]))
            insists = any(step in required for step in steps)
            if (time := _judge(own, region, judge, insists)) and time > _as_chain(
                code, own, region, judge
            ):
                continue
        except Inexpressible as error:
            obstacles = [o._replace(step=survey.origins.get(o.step, o.step)) for o in error.args]
            pieces.append(Piece(Region([], [], False), obstacles=obstacles))
            continue
        calls += own
        pieces += (Piece(region, call.kernel) for call in own)
        replaced.update(survey.origins[step] for step in cloud.steps if step in survey.origins)
    return Found(_spliced(code, survey, calls, replaced) if calls else code, pieces)


def _stages(survey: Survey, roots: Collection[Value]) -> dict[Value, int]:
    """How many roots, one after another, each value waits for."""
    stages: dict[Value, int] = defaultdict(int)
    for step in survey.steps if roots else ():
        stage = max((stages[x] + (x in roots) for x in step.operands), default=0)
        stages.update(dict.fromkeys(step.results, stage))
    return stages


def _calls(
    cloud: Cloud, survey: Survey, stages: Mapping[Value, int], judge: Judge, role: Role | None
) -> Iterator[_Call]:
    with x64.mode_for(x for step in cloud.steps for x in step.values):
        reader = Reader(survey, cloud.given)
        for formulas in _shared_sweeps(reader, cloud.roots, stages):
            found = assemble(reader, formulas)
            key = found.form, _backend(judge), role
            if key not in judge.readings:
                job = AllPairs(found.program, role)
                run = functools.partial(_run, found, job, _backend(judge))
                with one_sharding():
                    fast = jax.make_jaxpr(run)(*(x.aval for x in found.inputs))
                judge.readings[key] = PairKernel(fast, job)
            kernel = judge.readings[key]
            assert isinstance(kernel, PairKernel)
            yield _Call(kernel, found.inputs, [formula.root for formula in formulas])


def _run(found: Assembly, job: AllPairs, implementation: Backend | None, *arrays: Array) -> Any:
    operands = found.prepare(dict(zip(found.inputs, arrays, strict=True)))
    return found.finish(primitive.bind(job, implementation, *operands))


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


def _refusals(calls: Sequence[_Call], judge: Judge, insists: bool) -> Iterator[str | None]:
    """Why the kernels might not all run, as XLA would give a formula other bits than they do."""
    site, kernels = judge.site, [call.kernel for call in calls]
    if _backend(judge) == "native":
        yield host.obstacle(Place(site.platform, exported=site.is_exported))
        yield from (kernel.refusal for kernel in kernels)
    elif not judge.implementation:
        yield _TUNED_APART if insists or calls[1:] else None
    elif not routing.unavailable("pallas", PLATFORMS["pallas"]):
        yield from (kernel.job.gpu_refusal(*kernel.alone[1].operands) for kernel in kernels)


def _backend(judge: Judge) -> Backend | None:
    """None lets a plan that is tuned for a GPU choose."""
    is_cpu = judge.site.platform == PLATFORMS["native"]
    return judge.implementation or ("native" if is_cpu else None)


def _judge(calls: Sequence[_Call], region: Region, judge: Judge, insists: bool) -> float:
    """The time of a cloud's kernels, or 0 if it is no matter. Or raise `Inexpressible`."""
    last, fusions = region.steps[-1], judge.fusions
    reasons = "\n".join(filter(None, _refusals(calls, judge, insists))).splitlines()
    refuse(Obstacle(why, last) for why in dict.fromkeys(reasons))
    if insists or judge.insists or _backend(judge) != "native":
        return 0
    made = (x for step in region.steps for x in step.results)
    stored = max((bytes_of(x) for x in made if x in fusions.stored), default=0)
    edge = {fusions.owner(x) for call in calls for x in (*call.inputs, *call.roots)}
    extra = [bytes_of(x) for x in edge if not fusions.is_stored(x) and x in fusions.makers]
    own = sum(call.kernel.time + _LAUNCH for call in calls) + sum(map(costs.to_write, extra))
    xla = judge.in_xla(region)
    saves_memory = stored >= max(HUGE_BYTES, 4 * max(map(bytes_of, edge)))
    if xla < MARGIN * own and not saves_memory:
        raise Inexpressible(no_gain(region.steps, xla, own))
    judge.allowance.admit_pairs([call.kernel.job.program for call in calls], last)
    return own


def _as_chain(code: Code, calls: Sequence[_Call], region: Region, judge: Judge) -> float:
    """The time of a small cloud as one row kernel, which keeps what ours would compute again."""
    largest = max(bytes_of(x) for step in region.steps for x in step.results)
    if not 1 < len(calls) <= _MOST_ROUNDS or largest > _SMALL_BYTES:
        return math.inf
    own, steps, made = set(region.steps), list[Step](), set[Value]()
    for step in live_steps(code.steps, region.outputs):
        if step in own or not made.isdisjoint(step.operands):
            steps.append(step)
            made.update(step.results)
    others = set(code.steps).difference(steps)
    used = {*code.outputs, *(x for step in others for x in step.operands)}
    outputs = [x for step in steps for x in step.results if x in used]
    if not own.issubset(steps):
        return math.inf
    kernel = judge.verdict(Region(steps, outputs, True), calls[0].kernel.job.role, False).kernel
    return kernel.time + _LAUNCH if kernel else math.inf


def _spliced(code: Code, survey: Survey, calls: Sequence[_Call], replaced: set[Step]) -> Code:
    """The code in which kernels make the roots. Of the `replaced` steps, XLA runs the formulas."""
    makers = survey.makers | {x: s for s in code.steps if s not in replaced for x in s.results}
    for kernel, inputs, roots in calls:
        (steps, made), call = kernel.applied(inputs)
        makers.update((x, step) for step in steps for x in step.results)
        for x, root in zip(made, roots, strict=True):
            makers[root] = Step(lax.copy_p, {}, (x,), (root,), call.source)
    wanted = [*(x for step in code.steps for x in step.results), *code.outputs]
    return Code(live_steps(making_in_order(makers, wanted), code.outputs), code.outputs)
