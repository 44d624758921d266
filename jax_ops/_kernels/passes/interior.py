"""The columns of a row that lie away from its edges, where tests of the position all agree."""

import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from jax_ops._kernels.ir.steps import Step, Value

_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


class Interior(NamedTuple):
    """From `begin` to `end`, the comparisons that make the values in `known` have that answer."""

    begin: int
    end: int
    known: dict[Value, bool]


def interior(steps: Sequence[Step], column: Value | None, width: int, lanes: int) -> Interior:
    """The longest run of whole vectors in which `column` plus a number passes no constant."""
    shifts = {} if column is None else {column: 0}
    tests, cuts = [], {0, width}
    for step in steps:
        moving = [shifts[x] for x in step.operands if x in shifts]
        fixed = [x for x in step.operands if x.is_number]
        if len(moving) != 1 or len(fixed) != 1:
            continue
        if step.name == "add" and abs(shift := moving[0] + int(fixed[0].number)) + width < 2**31:
            shifts[step.result] = shift
        elif step.name in _COMPARISONS:
            tests.append(step)
            meeting = int(fixed[0].number) - moving[0]
            cuts.update(cut for cut in (meeting, meeting + 1) if 0 < cut < width)
    runs = ((a + -a % lanes, b - b % lanes) for a, b in itertools.pairwise(sorted(cuts)))
    begin, end = max(runs, key=lambda run: run[1] - run[0], default=(0, 0))

    def answer(step: Step) -> bool:
        sides = (begin + shifts[x] if x in shifts else int(x.number) for x in step.operands)
        return _COMPARISONS[step.name](*sides)

    return Interior(begin, end, {step.result: answer(step) for step in tests})
