"""Cutting a function into pieces: regions that gain from a kernel, and what stays with XLA."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from jax_ops._kernels.chains import assembly, cuts, partition
from jax_ops._kernels.chains.allowance import TooLong
from jax_ops._kernels.chains.assembly import Piece
from jax_ops._kernels.chains.outline import Outline
from jax_ops._kernels.chains.partition import Region
from jax_ops._kernels.chains.verdicts import TOO_LARGE, Judge, Verdict
from jax_ops._kernels.frontend.frame import Obstacle
from jax_ops._kernels.ir.rewrite import Code
from jax_ops._kernels.ir.steps import Step, Value
from jax_ops._kernels.jobs.fusion import Role
from jax_ops._kernels.passes import inexact

_CHEAP = 0.1  # nanoseconds for each element


@dataclass
class Cutter:
    """Cuts live `code`. Only the steps that have `roles` may be in a kernel, and those that
    are `required` are in one at any cost.
    """

    code: Code
    outline: Outline
    judge: Judge
    roles: Mapping[Step, Role | None]
    required: set[Step]
    # What the rounds of cutting have ruled out: steps to repeat, and outputs of kernels.
    _once: set[Step] = field(default_factory=set)
    _declined: dict[Value, str] = field(default_factory=dict)

    def cut(self) -> list[Piece]:
        """Pieces in an order that can be run, which compute no inexact value in two ways."""
        (steps, outputs), outline = self.code, self.outline
        numbers = outline.numbered(steps)
        foreign = {s for s in steps if s not in self.roles or not outline.fits_chain(s)}
        foreign |= self.judge.fusions.folded
        final, apart = {*self._hoisted(), *cuts.between_stencils(steps)}, list[Obstacle]()
        while True:
            regions = self._regions(Region(list(steps), list(outputs), False), foreign, final)
            pieces = self._pieces(regions, final)
            if twice := self._in_two_places(pieces, numbers):
                repeated = twice.intersection(s for p in pieces for s in p.region.repeated)
                if not repeated <= self._once:
                    self._once |= repeated
                    continue
                culprits = [step for step in steps if step in twice and step not in foreign]
                foreign.update(culprits)
                apart += (
                    Obstacle(f"{s.name}, which two parts would round apart", s) for s in culprits
                )
            elif not self._decline(pieces):
                return [*pieces, Piece(Region([], [], False), obstacles=apart)]

    def _hoisted(self) -> Iterator[Step]:
        """The ends of the invariant work that is too costly to repeat in each round of a loop.

        XLA then computes its regions before the loop, be they kernels or not.
        """
        fusions, costly = self.judge.fusions, set[Value]()
        for step in filter(fusions.once.__contains__, self.code.steps):
            is_long = step.reduces or step.facts.time.kernel > _CHEAP
            if is_long or not costly.isdisjoint(fusions.operands(step)):
                costly.update(step.results)
                yield from [] if fusions.hoisted.isdisjoint(step.results) else [step]

    def _may_repeat(self, step: Step) -> bool:
        site = self.judge.site
        is_certain = not (self.judge.implementation or site.is_sharded or site.tuned)
        return inexact.all_agree(step) or (is_certain and inexact.kernels_agree(step))

    def _in_two_places(self, pieces: Sequence[Piece], numbers: Mapping[Step, int]) -> set[Step]:
        kernels = [piece for piece in pieces if piece.kernel]
        others = (step for piece in pieces if not piece.kernel for step in piece.region.steps)
        xla = (part for step in others for part in self.outline.with_bodies(step))
        unsure = {
            step
            for region, kernel, *_ in kernels
            for step in region.steps
            if kernel and step.name in kernel.inexact_in_xla and not inexact.all_agree(step)
        }

        def may_repeat(step: Step) -> bool:
            return step not in unsure and self._may_repeat(step)

        return inexact.in_two_places(numbers, (p.region.steps for p in kernels), xla, may_repeat)

    def _decline(self, pieces: Sequence[Piece]) -> bool:
        """Give up any kernels that take too much memory or too long to compile."""
        kernels = sorted((piece for piece in pieces if piece.kernel), key=lambda p: -p.gain)
        if self.judge.implementation or not kernels:
            return False
        large = [] if self.insists else assembly.too_large(self.code, pieces, self.judge.boundary)
        found = [(piece, TOO_LARGE) for piece in large if self._is_optional(piece.region)]
        for piece in () if found else kernels:
            try:
                self.judge.allowance.compile(piece.kernel.job.program)  # type: ignore[union-attr]
            except TooLong as error:
                found.append((piece, error.args[0].text))
        self._declined.update((x, why) for piece, why in found for x in piece.region.outputs)
        return bool(found)

    def _is_optional(self, region: Region) -> bool:
        return self.required.isdisjoint(region.steps)

    @property
    def insists(self) -> bool:
        """Whether every chain gets a kernel: by name, or as all of a function that is tuned."""
        whole = self.judge.site.tuned and all(map(self.outline.fits_chain, self.code.steps))
        return self.judge.insists or whole

    def _regions(
        self, whole: Region, foreign: set[Step], final: set[Step], apart: bool = False
    ) -> list[Region]:
        def may_repeat(step: Step) -> bool:
            return step not in self._once and self._may_repeat(step)

        found = partition.regions(whole.steps, whole.outputs, foreign, final, may_repeat, apart)
        return [region.within(whole) for region in found if region.steps]

    def _pieces(self, regions: Sequence[Region], final: set[Step]) -> list[Piece]:
        insists = self.insists
        # The regions with the most work are first to draw on the allowance.
        chains = [(i, region) for i, region in enumerate(regions) if region.is_chain]
        chains.sort(key=lambda pair: -self.judge.in_xla(pair[1]))
        best = {
            i: self._best(region, final, insists or not self._is_optional(region))
            for i, region in chains
        }
        return [piece for i, own in enumerate(regions) for piece in best.get(i, [Piece(own)])]

    def _best(self, region: Region, final: set[Step], insists: bool) -> list[Piece]:
        """The region as one kernel, as several pieces, or as it was written."""
        if why := next(filter(None, map(self._declined.get, region.outputs)), None):
            return [Piece(region, obstacles=[Obstacle(why, region.steps[-1])])]
        verdict: Verdict = self.judge.verdict(region, self.roles[region.steps[-1]], insists)
        whole = Piece(region, verdict.kernel, verdict.gain, verdict.obstacles)
        ending = next(filter(None, (set(ends) - final for ends in verdict.ends)), set[Step]())
        barred = set() if ending else set(verdict.culprits)
        regions = self._regions(region, set(), final, True) if verdict.apart and not ending else []
        if sum(own.is_chain for own in regions) < 2:
            if not (ending or barred):
                return [whole]
            regions = self._regions(region, barred, final | ending)
        parts = self._pieces(regions, final | ending)
        if not any(part.kernel for part in parts):
            return [whole]
        if whole.kernel:
            return [whole] if whole.gain >= sum(part.gain for part in parts) else parts
        return [*parts, Piece(Region([], [], False), obstacles=verdict.obstacles)]
