"""Formulas as one score program, with the work that puts arrays on its axes and takes them off.

The kernel reads and writes arrays as they lie in memory. So each transpose here meets its inverse
in the kernel's call or in the user's code, and XLA drops both.
"""

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from jax import Array, lax

from jax_ops._kernels.frontend.pairs.assembly import Assembly, as_root
from jax_ops._kernels.frontend.pairs.indices import Index, Variable
from jax_ops._kernels.frontend.pairs.operands import Operand, Reads
from jax_ops._kernels.frontend.pairs.reader import Formula
from jax_ops._kernels.frontend.scores.reader import Digits, ScoreReader
from jax_ops._kernels.ir.pairs import PairResult
from jax_ops._kernels.ir.scores import ScoreProgram
from jax_ops._kernels.ir.steps import Value


@dataclass(frozen=True)
class ScoreAssembly(Assembly):
    """The program's axes after the first are the `groups` of variables.

    Each root lies in memory with its axes in the order of its `permutations`.
    """

    program: ScoreProgram
    groups: Sequence[Digits]
    permutations: Sequence[Sequence[int]]

    @property
    def form(self) -> Hashable:
        own = self.program.row_axis, self.program.orders, *self.groups
        return super().form, own, *map(tuple, self.permutations)

    def _digits(self, axes: Iterable[int]) -> list[Variable]:
        return [variable for axis in axes if axis for variable in self.groups[axis - 1]]

    def _length(self, axis: int) -> int:
        return math.prod(variable.length for variable in self._digits([axis]))

    def prepare(self, arrays: dict[Value, Array]) -> list[Array]:
        def operand(own: Operand, order: Sequence[int]) -> Array:
            digits = self._digits(order)
            x = own.make(arrays[own.array] if own.array else None, digits)
            x = lax.broadcast_in_dim(x, (len(x), *(v.length for v in digits)), range(x.ndim))
            x = lax.reshape(x, (len(x), *map(self._length, order[1:])))
            x = lax.transpose(x, np.argsort(order).tolist())
            return lax.expand_dims(x, [i for i in range(self.program.ndim) if i not in order])

        return list(map(operand, self.operands, self.program.orders))

    def finish(self, results: Sequence[Array]) -> list[Array]:
        return list(map(self._finished, range(len(results)), results))

    def _finished(self, number: int, x: Array) -> Array:
        formula, varying = self.formulas[number], self.varying[number]
        axes, permutation = self.program.results[number].axes, self.permutations[number]
        order = [i for i in self.program.orders[len(self.operands) + number] if i in axes]
        x = lax.squeeze(x, [i for i in range(x.ndim) if i not in axes])
        x = lax.transpose(x, [axes.index(i) for i in order])
        digits, wanted = self._digits(order), _in_memory(formula, varying, permutation)
        x = lax.reshape(x, [variable.length for variable in digits])
        x = lax.transpose(x, [digits.index(variable) for variable in wanted])
        x = lax.reshape(x, [formula.root.shape[i] if i in varying else 1 for i in permutation])
        return as_root(formula.root, varying, lax.transpose(x, np.argsort(permutation).tolist()))


def _in_memory(
    formula: Formula, varying: Sequence[int], permutation: Sequence[int]
) -> list[Variable]:
    """The variables of a root, slowest first."""
    rest, digits = iter(formula.variables), {axis: list[Variable]() for axis in varying}
    for axis, own in digits.items():
        while math.prod(v.length for v in own) < formula.root.shape[axis]:
            own.append(next(rest))
    return [variable for axis in permutation for variable in digits.get(axis, ())]


def _as_stored(operand: Operand) -> list[Variable]:
    terms = (index.terms for index in operand.at if isinstance(index, Index))
    ranked = (sorted(own, key=lambda term: -abs(term[1])) for own in terms)
    return list(dict.fromkeys(variable for own in ranked for variable, _ in own))


def _rows(
    row: Variable, others: Sequence[Variable], orders: Sequence[Sequence[Variable]]
) -> Digits:
    """A row's variable, with the neighbours that it has in every array."""

    def follows(first: Variable, second: Variable) -> bool:
        having = (own for own in orders if first in own or second in own)
        return all((first, second) in itertools.pairwise(own) for own in having)

    rows: Digits = (row,)
    while before := [v for v in others if v not in rows and follows(v, rows[0])]:
        rows = before[0], *rows
    while after := [v for v in others if v not in rows and follows(rows[-1], v)]:
        rows = *rows, after[0]
    return rows


def assemble(
    reader: ScoreReader, formulas: Sequence[Formula], permutations: Sequence[Sequence[int]]
) -> ScoreAssembly:
    """The user's code takes the roots through transposes by these `permutations`."""
    assert reader.loops
    (row, columns), survey = reader.loops, reader.survey
    outputs = [formula.outputs[0] for formula in formulas]
    needed = [row, *(variable for formula in formulas for variable in formula.variables)]
    reads = Reads(reader, outputs, needed, survey.makers[formulas[0].root])
    varying = [survey.varying(formula.root) for formula in formulas]
    kept = list(map(_in_memory, formulas, varying, permutations))
    stored = list(map(_as_stored, reads.operands))
    present = set(itertools.chain(*stored))
    others = sorted(v for v in present if v.role == "point" and v not in columns)
    rows = _rows(row, others, [*stored, *kept])
    depths = [own for own in reader.depths.values() if present.intersection(own)]
    outer = sorted((v for v in others if v not in rows), key=lambda v: v.number)
    groups = [*((v,) for v in outer), rows, columns, *depths]
    axis = {variable: i for i, group in enumerate(groups, 1) for variable in group}

    def axes(variables: Iterable[Variable]) -> tuple[int, ...]:
        return tuple(dict.fromkeys(map(axis.__getitem__, variables)))

    def result(formula: Formula, own: Sequence[Variable]) -> PairResult:
        reduced = tuple(sorted(axes(formula.variables[formula.kept :])))
        dtype = formula.outputs[0].dtype
        return PairResult(dtype, False, {0: 1}, formula.reducer, reduced, tuple(sorted(axes(own))))

    results = tuple(map(result, formulas, kept))
    program = ScoreProgram(
        reads.inputs,
        reads.views,
        reads.along(axis),
        tuple(outputs),
        results,
        len(groups) + 1,
        spans=reads.spans(axis),
        row_axis=axis[row],
        column_axis=axis[columns[0]],
        depths=axes(own[0] for own in depths),
        orders=(
            *((0, *axes(own)) for own in stored),
            *((0, *x.reduced, *axes(own)) for x, own in zip(results, kept, strict=True)),
        ),
    )
    return ScoreAssembly(program, formulas, [], reads.operands, varying, groups, permutations)
