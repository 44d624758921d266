"""Deciding which regions of a function get a kernel."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jax_ops._kernels.chains import kernel, partition
from jax_ops._kernels.chains.allowance import Allowance, TooLong
from jax_ops._kernels.chains.kernel import Kernel
from jax_ops._kernels.chains.outline import Outline
from jax_ops._kernels.chains.partition import Region
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.frontend.frame import Inexpressible, Obstacle
from jax_ops._kernels.ir import jaxprs
from jax_ops._kernels.ir.steps import Step, Value, live_steps
from jax_ops._kernels.jobs.fusion import Role
from jax_ops._kernels.passes import inexact

# With fewer elements a call takes as long either way.
FEWEST_ELEMENTS = 2**12


class Compiled(NamedTuple):
    """A region's kernel, and the same function as it was written."""

    kernel: Kernel
    plain: Any


class _Refused(NamedTuple):
    """Why a region has no kernel, and the steps to cut it at. Numbers are positions in it."""

    reasons: list[tuple[str, int]]
    culprits: list[int]


class Piece(NamedTuple):
    """A region. XLA runs it unless it is `compiled`, which regions of one form share."""

    region: Region
    compiled: Compiled | None = None


class Cutter:
    """Cuts live steps into pieces. `obstacles` say why XLA has each chain that it has."""

    def __init__(self, outline: Outline, role: Role | None, allowance: Allowance) -> None:
        self.outline, self.role, self.allowance = outline, role, allowance
        self.obstacles: dict[Obstacle, None] = {}
        self._verdicts: dict[Hashable, Compiled | _Refused] = {}
        # Calls with custom derivatives never have one form, but the steps inside them may.
        self._kernels: dict[Hashable, Kernel] = {}

    def cut(self, steps: Sequence[Step], outputs: Sequence[Value]) -> list[Piece]:
        """Pieces in an order that can be run, among which no inexact value is computed twice."""
        parts, numbers = self.outline.with_bodies, self.outline.numbered(steps)
        foreign = {step for step in steps if not self.outline.fits_chain(step)}
        apart: dict[Obstacle, None] = {}
        while True:
            self.obstacles = dict(apart)
            pieces = list(self._pieces(steps, outputs, foreign, set()))
            places = [[part for s in piece.region.steps for part in parts(s)] for piece in pieces]
            kernels = [place for place, piece in zip(places, pieces, strict=True) if piece.compiled]
            xla = (s for own, p in zip(places, pieces, strict=True) if not p.compiled for s in own)
            if not (twice := inexact.in_two_places(numbers, kernels, xla)):
                return pieces
            culprits = [s for s in steps if s not in foreign and not twice.isdisjoint(parts(s))]
            foreign.update(culprits)
            texts = (Obstacle(f"{s.name}, which two parts would round apart", s) for s in culprits)
            apart.update(dict.fromkeys(texts))

    def _pieces(
        self, steps: Sequence[Step], outputs: Sequence[Value], foreign: set[Step], final: set[Step]
    ) -> Iterator[Piece]:
        regions = list(partition.regions(steps, outputs, foreign, final))
        forms = [_form(region.steps, region) if region.is_chain else None for region in regions]
        self._judge(regions, forms)
        for region, form in zip(regions, forms, strict=True):
            verdict = self._verdicts.get(form)
            if not isinstance(verdict, _Refused):
                yield Piece(region, verdict)
                continue
            self.obstacles |= {Obstacle(text, region.steps[i]): None for text, i in verdict.reasons}
            if not verdict.culprits:
                yield Piece(region)
                continue
            # A reduction may do as the end of one kernel, with its users in the next.
            culprits = {region.steps[position] for position in verdict.culprits}
            ending = {step for step in culprits - final if self._reduces(step)}
            barred = set() if ending else culprits
            yield from self._pieces(region.steps, region.outputs, barred, final | ending)

    def _judge(self, regions: Sequence[Region], forms: Sequence[Hashable]) -> None:
        """The forms with the most work are first to draw on the allowance."""
        new: dict[Hashable, list[Region]] = defaultdict(list)
        for region, form in zip(regions, forms, strict=True):
            if form and form not in self._verdicts:
                new[form].append(region)
        for form, alike in sorted(new.items(), key=lambda item: -len(item[1]) * _work(item[1][0])):
            self._verdicts[form] = self._verdict(alike[0])

    def _reduces(self, step: Step) -> bool:
        return any(part.reduces for part in self.outline.inside(step))

    def _verdict(self, region: Region) -> Compiled | _Refused:
        backend, inside = self.outline.implementation, self.outline.inside
        owners = {part: i for i, step in enumerate(region.steps) for part in inside(step)}
        parts, inputs = live_steps(list(owners), region.outputs), region.inputs

        def refused(obstacles: Iterable[Obstacle], culprits: list[int]) -> _Refused:
            return _Refused(
                [(text, owners.get(step or parts[-1], -1)) for text, step in obstacles], culprits
            )

        if all(step.rearranges for step in parts):
            return _Refused([], [])
        if obstacles := _too_little(parts, backend) or kernel.no_gain(parts, backend):
            return refused(obstacles, [])
        form, options = _form(parts, region), (backend, self.role, self.allowance)
        try:
            made = self._kernels.get(form) or kernel.build(parts, inputs, region.outputs, *options)
        except TooLong as error:
            used = {x for step in region.steps for x in step.operands}
            inner = (i for i, step in enumerate(region.steps) if used.intersection(step.results))
            cuts = (
                []
                if self.allowance.is_spent
                else [i for i in inner if self._reduces(region.steps[i])]
            )
            return refused(() if cuts else error.args, cuts)
        except Inexpressible as error:
            return refused(error.args, [owners[o.step] for o in error.args if o.step in owners])
        self._kernels[form] = made
        return Compiled(made, jaxprs.as_jaxpr(region.steps, inputs, region.outputs))


def _too_little(steps: Collection[Step], implementation: Backend | None) -> list[Obstacle]:
    """XLA merges a single element-wise step into its neighbours, and a kernel cannot."""
    work = [step for step in steps if not step.rearranges]
    large = [step for step in work if max(x.size for x in step.values) >= FEWEST_ELEMENTS]
    if implementation or len(large) > 1 or any(step.reduces for step in large):
        return []
    if large:
        return [Obstacle(f"a lone {large[0].name}, which XLA merges with its neighbours", large[0])]
    return [Obstacle(f"a chain of fewer than {FEWEST_ELEMENTS} elements", work[-1])]


def _work(region: Region) -> int:
    return sum(x.size for step in region.steps if not step.rearranges for x in step.results)


def _form(steps: Sequence[Step], region: Region) -> Hashable:
    """What regions share if they do the same with other inputs, as for the leaves of a tree."""
    names: dict[Value, int] = {}

    def name(x: Value) -> Hashable:
        if x.constant is not None:
            return x.identity if x.is_number else id(x.constant), x.aval
        return names.setdefault(x, len(names)), x.aval

    inputs = tuple(map(name, region.inputs))
    work = tuple((s.operation, s.equation and s.equation.ctx, *map(name, s.values)) for s in steps)
    return inputs, work, *map(name, region.outputs)
