"""Whether a region gets a kernel: whether it can be read as one, and what that would save."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from jax_ops._kernels.chains import cuts, kernel, xla_time
from jax_ops._kernels.chains.allowance import Allowance, TooLong
from jax_ops._kernels.chains.buffers import Boundary
from jax_ops._kernels.chains.fusions import Fusions, bytes_of
from jax_ops._kernels.chains.kernel import Kernel
from jax_ops._kernels.chains.partition import Region
from jax_ops._kernels.chains.site import Site
from jax_ops._kernels.cpu.rows.memory import CACHED_BYTES
from jax_ops._kernels.dispatch.job import PLATFORMS, Backend
from jax_ops._kernels.frontend.frame import Inexpressible, Obstacle, Unrelated
from jax_ops._kernels.ir.facts import Kind
from jax_ops._kernels.ir.rewrite import Code
from jax_ops._kernels.ir.steps import JobStep, Step, Value
from jax_ops._kernels.jobs.fusion import Role
from jax_ops._kernels.passes import costs, inexact

# XLA must be estimated to take this many times as long as the kernel.
MARGIN, _TIE = 1.15, 0.88
TOO_LARGE = "a kernel that would store more than XLA does"
_ONLY_MOVES = "results that only copy or repeat values"
_MAPS = Kind.ELEMENTWISE, Kind.RESHAPE
# The nanoseconds to start one of XLA's loops and a kernel, for a region that is most of a program.
_AS_PROGRAM = 500.0, 700.0
# XLA compiles a small loop to one function unless it holds a kernel, so the rest loses too.
_AS_PART = 0.0, 4000.0
# A step that takes a kernel so many times as long is better left to XLA.
_SLOW = 3.0
_LENDERS_SHARE = 0.75


class Refusal(NamedTuple):
    """Why steps cannot be one kernel, with the position of the step that shows it, or None."""

    reasons: list[tuple[str, int | None]]
    error: type[Inexpressible]


# What is known of each form of region, for all the lowerings of one fused function.
Readings = dict[Hashable, Kernel | Refusal]


class Verdict(NamedTuple):
    """A region's `kernel` and the time that it saves, or else the `obstacles`.

    It might do better if XLA ran the `culprits`, or if kernels ended at some `ends`. The first
    of those that are new are tried. Before the culprits, so are its chains `apart`.
    """

    kernel: Kernel | None = None
    gain: float = 0.0
    obstacles: Sequence[Obstacle] = ()
    culprits: Sequence[Step] = ()
    ends: Sequence[Sequence[Step]] = ()
    apart: bool = False


class Judge:
    """For the regions of some code, which XLA would run as `fusions`."""

    def __init__(
        self,
        code: Code,
        boundary: Boundary,
        site: Site,
        implementation: Backend | None,
        readings: Readings,
    ) -> None:
        self.boundary, self.site, self.implementation = boundary, site, implementation
        self.fusions, self.readings = Fusions(*code, boundary.invariant), readings
        self.allowance = Allowance(implementation, len(code.steps), self.fusions.distinct)

    @property
    def insists(self) -> bool:
        """Whether there are to be kernels at any cost."""
        return bool(self.implementation)

    def _launches(self, region: Region) -> tuple[float, float]:
        is_all = self.site.scope == "program" and 2 * len(region.steps) > len(self.fusions.of)
        return _AS_PROGRAM if is_all else _AS_PART

    def _margin(self, region: Region) -> float:
        """A map that is a whole program has no neighbours to lose, and a kernel starts sooner."""
        is_all = self.site.scope == "program" and self.fusions.of.keys() <= set(region.steps)
        is_map = not any(step.reduces or step.kind not in _MAPS for step in region.steps)
        return _TIE if is_all and is_map and not self.boundary.homes else MARGIN

    def in_xla(self, region: Region) -> float:
        own = [step for step in region.steps if step not in region.repeated]
        return xla_time.of(self.fusions, own, self._launches(region)[0])

    def verdict(self, region: Region, role: Role | None, insists: bool) -> Verdict:
        """With `insists`, any kernel will do."""
        work = [step for step in region.steps if not step.rearranges]
        if not work:
            moved = (step for step in region.steps if step in self.fusions.roots)
            return Verdict(obstacles=[Obstacle(_ONLY_MOVES, step) for step in moved])
        xla, around = self.in_xla(region), self._around(region)
        limit = math.inf if insists else xla / self._margin(region) - around
        if _least(region) > limit or (not self.implementation and _is_own_kernel(work)):
            return Verdict(obstacles=[no_gain(work, xla)])
        found = self._read(region, role)
        if isinstance(found, Refusal):
            return self._refused(region, found)
        on_cpu = self.site.platform == PLATFORMS["native"]
        if not self.implementation and on_cpu and found.refusal:
            return Verdict(obstacles=list(map(Obstacle, found.refusal.splitlines())))
        slow = [] if insists else list(filter(_is_slow, work))
        if not insists and found.time > limit:
            obstacle = no_gain(work, xla, found.time + around)
            return Verdict(None, 0, [obstacle], slow, () if slow else [cuts.inner(region.steps)])
        ends = [[*cuts.totals(region.steps)]] if found.leaves_a_reduction and not insists else []
        gain = xla - around - (0 if insists else found.time)
        return Verdict(found, gain, (), slow, ends, bool(ends))

    def _around(self, region: Region) -> float:
        """The call, and storing the values at the region's edge that XLA alone would not."""
        fusions = self.fusions
        inputs, outputs = (set(map(fusions.owner, xs)) for xs in (region.inputs, region.outputs))
        time = self._launches(region)[1]
        # A kernel that saves a store leaves work to a later one, and so pays a share of it.
        time += _LENDERS_SHARE * (_to_repeat(region.lent) - _to_repeat(region.repeated))
        time += sum(costs.to_write(bytes_of(x)) for x in inputs if not fusions.is_stored(x))
        time += sum(costs.to_read(bytes_of(x)) for x in outputs if not fusions.is_stored(x))
        # A result that could take an operand's place is not streamed, nor a fresh store for XLA.
        fresh = fusions.outputs - set(map(fusions.owner, self.boundary.homes))
        sizes = (size for x in outputs - fresh if (size := bytes_of(x)) >= CACHED_BYTES)
        time += sum(costs.to_write(size) - costs.to_write(size, False) for size in sizes)
        if self.site.scope == "part" and not any(step.reduces for step in region.steps):
            time += sum(costs.to_write(bytes_of(x)) for x in outputs & fusions.outputs)
        return time

    def _read(self, region: Region, role: Role | None) -> Kernel | Refusal:
        strides: kernel.Strides = "within shards" if self.site.is_sharded else "by cost"
        if self.site.platform != PLATFORMS["native"] or self.implementation == "pallas":
            strides = "never"
        key = form(region), self.implementation, role, strides
        if key not in self.readings:
            options = self.implementation, role, self.allowance, strides
            try:
                self.readings[key] = kernel.build(
                    region.steps, region.inputs, region.outputs, *options
                )
            except Inexpressible as error:
                positions = {step: i for i, step in enumerate(region.steps)}
                reasons = [(text, positions.get(step)) for text, step in error.args]
                self.readings[key] = Refusal(reasons, type(error))
        return self.readings[key]

    def _refused(self, region: Region, refusal: Refusal) -> Verdict:
        steps = region.steps
        obstacles = [Obstacle(text, steps[-1 if i is None else i]) for text, i in refusal.reasons]
        if refusal.error is TooLong:
            ends = [step for step in cuts.inner(steps) if step.reduces]
            return Verdict(None, 0, obstacles, (), () if self.allowance.is_spent else [ends])
        culprits = [steps[i] for _, i in refusal.reasons if i is not None]
        reductions = [step for step in culprits if step.reduces]
        if refusal.error is Unrelated:
            return Verdict(None, 0, obstacles, culprits, [[*cuts.totals(steps), *reductions]], True)
        turns = list(cuts.turns(steps)) if reductions else []
        return Verdict(None, 0, obstacles, culprits, [turns, reductions])


def _least(region: Region) -> float:
    """No kernel of a region takes less than it does to write its outputs."""
    return sum(costs.to_read(bytes_of(x)) for x in region.outputs)


def _to_repeat(steps: Iterable[Step]) -> float:
    inexact_maps = (s for s in steps if s.kind is Kind.ELEMENTWISE and not inexact.is_exact(s))
    return sum(step.result.size * costs.for_each_element(step).kernel for step in inexact_maps)


def _is_own_kernel(work: Sequence[Step]) -> bool:
    return len(work) == 1 and isinstance(work[0], JobStep)


def _is_slow(step: Step) -> bool:
    time = costs.for_each_element(step) if step.kind is Kind.ELEMENTWISE else None
    return bool(time and time.kernel > max(_SLOW * time.xla, 1))


def no_gain(work: Sequence[Step], xla: float, own: float | None = None) -> Obstacle:
    if _is_own_kernel(work):
        return Obstacle(f"nothing but a {work[0].name}, which has a kernel of its own", work[0])
    kernel = "no less" if own is None else _duration(own)
    text = f"too little to gain: XLA is estimated at {_duration(xla)}, and a kernel at {kernel}"
    return Obstacle(text, work[-1])


def _duration(nanoseconds: float) -> str:
    return f"{float(f'{nanoseconds / 1000:.2g}'):,g} us"


def form(region: Region) -> Hashable:
    """What regions share if they do the same with other inputs, as for the leaves of a tree."""
    names: dict[Value, int] = {}

    def name(x: Value) -> Hashable:
        if x.constant is not None:
            return x.identity if x.is_number else _Same(x.constant), x.aval
        return names.setdefault(x, len(names)), x.aval

    def named(values: Iterable[Value]) -> tuple[Hashable, ...]:
        return tuple(map(name, values))

    inputs = named(region.inputs)
    work = tuple(
        (s.operation, s.equation and s.equation.ctx, named(s.values)) for s in region.steps
    )
    return inputs, work, named(region.outputs)


class _Same:
    """Equal only for the very same array, which it keeps alive."""

    def __init__(self, array: object) -> None:
        self.array = array

    def __hash__(self) -> int:
        return id(self.array)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.array is self.array
