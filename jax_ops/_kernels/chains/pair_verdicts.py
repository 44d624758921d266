"""Whether a cloud gets its kernels: whether they can all run, and what they would save."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
from jax import Array

from jax_ops._kernels.chains import xla_time
from jax_ops._kernels.chains.fusions import Fusions, bytes_of
from jax_ops._kernels.chains.kernel import Kernel, one_sharding
from jax_ops._kernels.chains.partition import Region
from jax_ops._kernels.chains.verdicts import MARGIN, Judge, no_gain
from jax_ops._kernels.cpu.llvm import host
from jax_ops._kernels.cpu.pairs import call as native
from jax_ops._kernels.cpu.pairs.layout import lay_out
from jax_ops._kernels.dispatch import primitive, routing
from jax_ops._kernels.dispatch.job import PLATFORMS, Backend, Place
from jax_ops._kernels.dispatch.sharding import is_partly_automatic
from jax_ops._kernels.frontend.frame import Inexpressible, Obstacle, refuse
from jax_ops._kernels.frontend.pairs.assembly import Assembly
from jax_ops._kernels.frontend.pairs.clouds import HUGE_BYTES, Cloud
from jax_ops._kernels.ir.facts import Kind
from jax_ops._kernels.ir.program import Shape
from jax_ops._kernels.ir.rewrite import Code
from jax_ops._kernels.ir.steps import Step, Value, live_steps
from jax_ops._kernels.jobs.fusion import Role
from jax_ops._kernels.jobs.pairs import AllPairs
from jax_ops._kernels.passes import costs

# The reader follows a formula by recursion.
_DEEPEST = 150
# To start a kernel, and the small loops of XLA around it.
_LAUNCH = 5000.0
# A cloud of so few kernels, and whose arrays could be stored, may be left to the chains.
_MOST_ROUNDS, _SMALL_BYTES = 3, 2**24
_MIXED_MESH = "a mesh that has automatic axes beside others"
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


class Call(NamedTuple):
    kernel: PairKernel
    inputs: list[Value]
    roots: list[Value]


def kernel_of(
    found: Assembly, kind: type[PairKernel], job_of: type[AllPairs], role: Role | None, judge: Judge
) -> PairKernel:
    """The same one for all assemblies of one form."""
    key = found.form, backend(judge), role
    if key not in judge.readings:
        job = job_of(found.program, role)

        def run(*arrays: Array) -> list[Array]:
            operands = found.prepare(dict(zip(found.inputs, arrays, strict=True)))
            return found.finish(primitive.bind(job, backend(judge), *operands))

        with one_sharding():
            judge.readings[key] = kind(jax.make_jaxpr(run)(*(x.aval for x in found.inputs)), job)
    kernel = judge.readings[key]
    assert isinstance(kernel, PairKernel)
    return kernel


def gains(code: Code, calls: Sequence[Call], region: Region, judge: Judge, insists: bool) -> bool:
    """False leaves a cloud to the chains. For any other reason it raises `Inexpressible`."""
    time = _time(calls, region, judge, insists)
    return not time or time <= _as_chain(code, calls, region, judge)


def _refusals(calls: Sequence[Call], judge: Judge, insists: bool) -> Iterator[str | None]:
    """Why the kernels might not all run, as XLA would give a formula other bits than they do."""
    site, kernels = judge.site, [call.kernel for call in calls]
    if backend(judge) == "native":
        yield host.obstacle(Place(site.platform, exported=site.is_exported))
        yield from (kernel.refusal for kernel in kernels)
        meshes = {aval.sharding.mesh for kernel in kernels for aval in kernel.fast.in_avals}
        yield _MIXED_MESH if any(map(is_partly_automatic, meshes)) else None
    elif not judge.implementation:
        yield _TUNED_APART if insists or calls[1:] else None
    elif not routing.unavailable("pallas", PLATFORMS["pallas"]):
        yield from (kernel.job.gpu_refusal(*kernel.alone[1].operands) for kernel in kernels)


def backend(judge: Judge) -> Backend | None:
    """None lets a plan that is tuned for a GPU choose."""
    is_cpu = judge.site.platform == PLATFORMS["native"]
    return judge.implementation or ("native" if is_cpu else None)


def check_depth(cloud: Cloud) -> None:
    if cloud.depth > _DEEPEST:
        raise Inexpressible(Obstacle(f"a formula of over {_DEEPEST} levels", cloud.steps[-1]))


def check(calls: Sequence[Call], region: Region, judge: Judge, insists: bool) -> None:
    """Raise `Inexpressible` unless all of a cloud's kernels can run."""
    reasons = "\n".join(filter(None, _refusals(calls, judge, insists))).splitlines()
    refuse(Obstacle(why, region.steps[-1]) for why in dict.fromkeys(reasons))


def edge_of(calls: Sequence[Call], fusions: Fusions) -> set[Value]:
    """The arrays that the kernels read and write."""
    return {fusions.owner(x) for call in calls for x in (*call.inputs, *call.roots)}


def time_of(calls: Sequence[Call], judge: Judge) -> float:
    """With that to store the arrays beside them which XLA alone would not."""
    fusions = judge.fusions
    extra = (x for x in edge_of(calls, fusions) if not fusions.is_stored(x) and x in fusions.makers)
    stores = sum(costs.to_write(bytes_of(x)) for x in extra)
    return sum(call.kernel.time + _LAUNCH for call in calls) + stores


def _time(calls: Sequence[Call], region: Region, judge: Judge, insists: bool) -> float:
    """The time of a cloud's kernels, or 0 if it is no matter. Or raise `Inexpressible`."""
    last, fusions = region.steps[-1], judge.fusions
    check(calls, region, judge, insists)
    if insists or judge.insists or backend(judge) != "native":
        return 0
    own, xla, edge = time_of(calls, judge), judge.in_xla(region), edge_of(calls, fusions)
    saves_memory = _most_stored(region, fusions) >= max(HUGE_BYTES, 4 * max(map(bytes_of, edge)))
    if xla < MARGIN * own and not saves_memory:
        raise Inexpressible(no_gain(region.steps, xla, own))
    judge.allowance.admit_pairs([call.kernel.job.program for call in calls], last)
    return own


def _most_stored(region: Region, fusions: Fusions) -> int:
    """The bytes of the largest value that XLA may store.

    Beyond the model, that is an array which two steps broadcast alike, as the two passes of a
    gradient do with a weight. If XLA puts them in different tiles, it writes it out in full.
    """
    stored = [x for step in region.steps for x in step.results if x in fusions.stored]
    spread = set[tuple[Value, Shape]]()
    for step in (step for step in region.steps if step.kind is Kind.ELEMENTWISE):
        sources, shape = map(fusions.source, fusions.operands(step)), step.result.shape
        own = {(x, shape) for x in sources if 1 < x.size < step.result.size}
        stored += [] if spread.isdisjoint(own) else [step.result]
        spread |= own
    return max(map(bytes_of, stored), default=0)


def _as_chain(code: Code, calls: Sequence[Call], region: Region, judge: Judge) -> float:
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
