"""Score programs: pair programs whose sums over coordinates are matmuls.

A *score* has a number for each position along the row axis and the column axis. A matmul is a `mul`
along one of the `depths`, and the sum that follows. Its *factors* are inputs, perhaps converted.

| A matmul that sums along | Multiplies | And gives |
|---|---|---|
| A depth | A factor of the rows and one of the columns | A score |
| The column axis | A score and a factor of the columns | A result for each row |
| The row axis | A score and a factor of the rows | A result for each column |
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

from jax_ops._kernels.ir.pairs import PairProgram, along
from jax_ops._kernels.ir.steps import Step, Value


class Matmul(NamedTuple):
    """`first` is a score, or else the factor of the rows. `factor` varies along the `depth`."""

    first: Value
    factor: Value
    depth: int


@dataclass(frozen=True, eq=False, repr=False)
class ScoreProgram(PairProgram):
    """`orders` has the axes of each operand and then of each result, as they lie in memory."""

    row_axis: int = 0
    column_axis: int = 0
    depths: tuple[int, ...] = ()
    orders: tuple[tuple[int, ...], ...] = ()

    @functools.cached_property
    def cut_axes(self) -> tuple[int, ...]:
        return tuple(sorted({0, self.column_axis, *self.depths}))

    @functools.cached_property
    def shared_axes(self) -> list[int]:
        return [axis for axis in range(self.ndim) if axis not in self.cut_axes]

    def is_wide(self, value: Value) -> bool:
        """Whether it varies along the columns."""
        return self.column_axis in self.varies[value]

    def matmul(self, terms: Value) -> Matmul | None:
        """The one that sums this value, if it varies along a depth."""
        step, depths = self.maker(terms), self.varies[terms].intersection(self.depths)
        if not (step and depths):
            return None
        (depth,) = depths
        first, factor = sorted(
            step.operands, key=lambda x: (depth in self.varies[x], self.is_wide(x))
        )
        return Matmul(first, factor, depth)

    @functools.cached_property
    def scores(self) -> dict[Value, Matmul]:
        """The matmuls that make scores."""
        return self._matmuls(self.depths)

    @functools.cached_property
    def row_matmuls(self) -> dict[Value, Matmul]:
        return self._matmuls((self.column_axis,))

    def _matmuls(self, axes: tuple[int, ...]) -> dict[Value, Matmul]:
        sums = (step for step in self.steps if step.reduces and along(step) in axes)
        return {s.result: own for s in sums if (own := self.matmul(s.operands[0]))}

    @functools.cached_property
    def row_reductions(self) -> list[Step]:
        """Those that are no matmul. Scores may use their results."""
        matmuls = self.scores | self.row_matmuls
        return [step for step in self.steps if step.reduces and step.result not in matmuls]

    @functools.cached_property
    def column_outputs(self) -> list[int]:
        """The numbers of those that are reduced along the rows, to a result for each column."""
        own = enumerate(self.results)
        return [i for i, x in own if self.column_axis in x.axes and self.row_axis in x.reduced]

    @functools.cached_property
    def stored_outputs(self) -> list[int]:
        """The numbers of those that are scores themselves."""
        return [
            i for i, x in enumerate(self.results) if {self.row_axis, self.column_axis} <= {*x.axes}
        ]

    @functools.cached_property
    def column_matmuls(self) -> dict[int, Matmul]:
        return {i: own for i in self.column_outputs if (own := self.matmul(self.outputs[i]))}

    def terms(self, output: int) -> Value:
        """The score that a column output or a stored one comes from."""
        matmul = self.column_matmuls.get(output)
        return matmul.first if matmul else self.outputs[output]

    def source(self, factor: Value) -> Value:
        """The input that a factor is converted from."""
        while step := self.maker(factor):
            (factor,) = step.operands
        return factor

    def __repr__(self) -> str:
        return f"ScoreProgram({len(self.steps)} steps)"
