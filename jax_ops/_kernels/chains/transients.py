"""The large values that are made again from the points wherever they are needed."""

import functools
from collections.abc import Collection, Iterable, Sequence

from jax_ops._kernels.chains.holders import is_holder
from jax_ops._kernels.chains.outline import Outline
from jax_ops._kernels.dispatch import devices
from jax_ops._kernels.dispatch.job import PLATFORMS
from jax_ops._kernels.frontend.pairs import matmuls
from jax_ops._kernels.frontend.pairs.clouds import FEWEST_ELEMENTS
from jax_ops._kernels.frontend.pairs.formulas import sides
from jax_ops._kernels.frontend.pairs.survey import Survey
from jax_ops._kernels.ir.facts import Trait
from jax_ops._kernels.ir.rewrite import Code
from jax_ops._kernels.ir.steps import Step, Value, making
from jax_ops._kernels.passes import costs


def is_large(x: Value) -> bool:
    return isinstance(x.size, int) and x.size >= FEWEST_ELEMENTS


def _surveyed(steps: Sequence[Step], outline: Outline, compares: bool) -> Survey:
    """A matmul is repeated only where a kernel could keep its scores out of memory.

    While a derivative is traced its platform is not known, and the default one stands in.
    """
    ratios = matmuls.BY_SHAPE if compares else matmuls.WORTH_REPEATING
    wide = matmuls.wide(steps, ratios, FEWEST_ELEMENTS)
    if wide and not outline.is_lowered and devices.default_platform() != PLATFORMS["native"]:
        wide = set()
    handed_on = {x for step in filter(is_holder, steps) for x in step.operands}
    while True:
        survey = Survey(Code(steps, ()), outline.fits_pairs, may_store=False, wide=wide)
        places = {x: i for i, s in enumerate(survey.steps) for x in s.results if x in survey.scores}
        whole = making(survey.steps, places, survey.needed - handed_on)
        if compares or wide.isdisjoint(whole):
            return survey
        wide = wide.difference(whole)


class Transients:
    """The `pairs` among the values of some steps, and the `sums` or other reductions of those.

    `values` also has the broadcasts beside them, and the results of the given `maps`. If another
    place `compares` its own copies with them, both must count the same matmuls.
    """

    def __init__(
        self,
        outline: Outline,
        steps: Sequence[Step],
        maps: Collection[Value] = (),
        compares: bool = False,
    ) -> None:
        has_large = any(is_large(x) for step in steps for x in step.results)
        parts = [part for step in steps for part in outline.inside(step)] if has_large else []
        self._survey = survey = _surveyed(parts, outline, compares)
        self.pairs = {
            x for x, own in survey.pairs.items() if own.peak >= FEWEST_ELEMENTS or is_large(x)
        }
        self.sums = {x for x in survey.reduced if self.pairs & {*survey.makers[x].operands}}
        for step in survey.steps:
            if step.rearranges and step.operands[0] in self.sums:
                self.sums.add(step.result)
        spread = (x for x in survey.repeats if is_large(x) and x not in survey.reduced)
        self.maps, self.values = maps, {*spread, *maps, *(survey.pairs if self.pairs else ())}
        self._steps, self._positions = steps, self._places(steps)

    def _places(self, steps: Sequence[Step]) -> dict[Value, int]:
        return {x: i for i, step in enumerate(steps) for x in step.results if x in self.values}

    @property
    def inexact(self) -> set[Value]:
        return self._survey.inexact_pairs(FEWEST_ELEMENTS)

    @property
    def has_extremes(self) -> bool:
        makers = map(self._survey.makers.__getitem__, self.sums)
        return any(not (step.rearranges or step.has(Trait.BLENDS)) for step in makers)

    def formula(self, values: Iterable[Value]) -> list[Step]:
        """The steps that make some of the values from stored arrays."""
        return making(self._steps, self._positions, values)

    @functools.cached_property
    def _for_others(self) -> set[Step]:
        return set(self.formula(self._survey.needed & self._survey.rounded))

    def may_move(self, value: Value) -> bool:
        """Whether kernels elsewhere may compute a value. Not if XLA or a chain rounds it here."""
        formula = self.formula([value])
        return (
            bool(formula)
            and self._for_others.isdisjoint(formula)
            and not any(s.acts for s in formula)
        )

    def time(self, value: Value) -> float:
        """That of the formula, for each element of a value."""
        steps, size = self._survey.steps, self._survey.size
        work = [s for s in making(steps, self._places(steps), [value]) if not s.rearranges]
        times = (max(map(size, s.values)) * costs.for_each_element(s).kernel for s in work)
        terms = (s.result.size * sides(s)[2] for s in work if s.name == "dot_general")
        return (sum(times) + costs.MULTIPLY_ADD * sum(terms)) / value.size
