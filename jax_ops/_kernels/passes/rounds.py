"""The rounds of a score program: one sweep along the columns for each level of row reductions."""

import functools
from dataclasses import dataclass, field

from jax_ops._kernels.ir.scores import ScoreProgram
from jax_ops._kernels.ir.steps import Step, Value
from jax_ops._kernels.passes import costs

# A later round reads a value that takes so many nanoseconds, and does not compute it again.
_COSTLY = 0.07


@dataclass
class Round:
    """It `makes` some values for each column, from `row_values` and from the tables it `reads`."""

    reductions: list[Step] = field(default_factory=list)
    makes: list[Value] = field(default_factory=list)
    reads: list[Value] = field(default_factory=list)
    row_values: list[Value] = field(default_factory=list)


class Rounds:
    """The last round alone has the matmuls of scores, and all results along the columns.

    If it `ends_in_sums`, it finds no extreme of a row.
    """

    def __init__(self, program: ScoreProgram, ends_in_sums: bool = False) -> None:
        self.program, levels = program, dict.fromkeys(program.values, 0)
        for step in program.steps:
            is_reduction = step in program.row_reductions
            levels[step.result] = max(levels[x] for x in step.operands) + is_reduction
        ends = [levels[x] for x in self.final_scores]
        for step in program.row_reductions:
            ends.append(levels[step.result] - 1 + (ends_in_sums and step.reducer.ignores_repeats))
        self.all = [Round() for _ in range(max(ends) + 1)]
        for step in program.row_reductions:
            self.all[levels[step.result] - 1].reductions.append(step)
        self.homes: dict[Value, int] = {}
        for number, own in enumerate(self.all):
            wanted = [step.operands[0] for step in own.reductions]
            self._follow(number, [*wanted, *(self.final_scores if own is self.all[-1] else ())])

    @functools.cached_property
    def factors(self) -> list[Value]:
        """The scores that a matmul takes."""
        matmuls = *self.program.row_matmuls.values(), *self.program.column_matmuls.values()
        return list(dict.fromkeys(matmul.first for matmul in matmuls))

    @functools.cached_property
    def final_scores(self) -> list[Value]:
        program = self.program
        outputs = *program.column_outputs, *program.stored_outputs
        return list(dict.fromkeys([*self.factors, *map(program.terms, outputs)]))

    @functools.cached_property
    def _worth_keeping(self) -> set[Value]:
        found = set(self.program.scores)
        for step in self.program.steps:
            is_costly = costs.for_each_element(step).kernel > _COSTLY
            if self.program.is_wide(step.result) and (is_costly or found & {*step.operands}):
                found.add(step.result)
        return found

    def _follow(self, number: int, pending: list[Value]) -> None:
        program, own, seen = self.program, self.all[number], set[Value]()
        while pending:
            x = pending.pop()
            if x in seen or x.constant is not None:
                continue
            seen.add(x)
            if not program.is_wide(x):
                own.row_values.append(x)
            elif self.homes.setdefault(x, number) < number and x in self._worth_keeping:
                own.reads.append(x)
            else:
                own.makes.append(x)
                step = program.maker(x)
                pending += step.operands if step and x not in program.scores else ()

    @functools.cached_property
    def tables(self) -> dict[Value, Value]:
        """For each value that waits for later rounds, the first one that had its place."""
        last = {x: number for number, own in enumerate(self.all) for x in own.reads}
        found, holders = dict[Value, Value](), dict[Value, Value]()
        for x in sorted(last, key=self.homes.__getitem__):
            free = (
                first
                for first, holder in holders.items()
                if last[holder] <= self.homes[x] and table_size(first) == table_size(x)
            )
            found[x] = next(free, x)
            holders[found[x]] = x
        return found


def table_size(x: Value) -> int:
    """The bytes of an element that waits."""
    return max(x.dtype.itemsize, 4)
