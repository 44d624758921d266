"""Pair programs: a formula of two sets of points, and its reductions over one of them.

The operands and results share their axes, and a value is one number for each position along some
of those. Axis 0 holds parts. A step may reduce an *inner* axis, such as that of the coordinates.
The results may all reduce one more, which is *swept*.
"""

import functools
import math
from collections.abc import Iterable
from dataclasses import dataclass

from jax_ops._kernels.ir.program import Result, RowProgram, Shape
from jax_ops._kernels.ir.steps import Step, Value


@dataclass(frozen=True)
class PairResult(Result):
    """An array with the frame's length along its `axes`."""

    axes: tuple[int, ...] = ()

    def shape(self, frame: Shape, reduced: bool = True) -> Shape:
        own = {*self.axes, *(() if reduced else self.reduced)}
        return self.count, *(frame[i] if i in own else 1 for i in range(1, len(frame)))


def along(step: Step) -> int:
    """The inner axis that a step reduces."""
    return step.params["along"]


def factors(step: Step) -> tuple[Value, Value] | None:
    """Those of a product or a square."""
    is_square = step.name == "square" or (step.name == "integer_pow" and step.params["y"] == 2)
    is_product = step.name == "mul" and step.operands[0].dtype == step.result.dtype
    return (step.operands[0], step.operands[-1]) if is_square or is_product else None


@dataclass(frozen=True, eq=False, repr=False)
class PairProgram(RowProgram):
    """Each input varies along the axes in `spans`. Every axis is in one of those."""

    results: tuple[PairResult, ...]
    spans: tuple[tuple[int, ...], ...] = ()

    @property
    def swept(self) -> int | None:
        return next(iter(self.results[0].reduced), None)

    @functools.cached_property
    def inner_axes(self) -> set[int]:
        return {along(step) for step in self.steps if step.reduces}

    @functools.cached_property
    def shared_axes(self) -> list[int]:
        """The axes that all results have and no step reduces. Work along them is independent."""
        shared = set.intersection(*(set(result.axes) for result in self.results))
        return sorted(shared - self.inner_axes)

    @functools.cached_property
    def cut_axes(self) -> tuple[int, ...]:
        return 0, *sorted(self.inner_axes)

    @functools.cached_property
    def varies(self) -> dict[Value, frozenset[int]]:
        """The axes along which each value does."""
        found = dict.fromkeys(self.values, frozenset[int]())
        found.update(zip(self.inputs, map(frozenset, self.spans), strict=True))
        for step in self.steps:
            own = frozenset[int]().union(*(found[x] for x in step.operands))
            found[step.result] = own - {along(step)} if step.reduces else own
        return found

    def maker(self, value: Value) -> Step | None:
        return self.steps[self.positions[value]] if value in self.positions else None

    def result_of(self, output: int) -> PairResult:
        return self.results[self.places[output].array]

    def __repr__(self) -> str:
        return f"PairProgram({len(self.steps)} steps)"


def volume(frame: Shape, axes: Iterable[int]) -> int:
    """The number of positions along some axes."""
    return math.prod(frame[axis] for axis in axes)
