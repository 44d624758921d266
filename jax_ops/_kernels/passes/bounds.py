"""What clips, selects and promises prove about values, so that a cast need not test them again."""

from collections.abc import Sequence

import numpy as np

from jax_ops._kernels.ir.facts import Trait
from jax_ops._kernels.ir.intervals import Bounds
from jax_ops._kernels.ir.program import RowProgram
from jax_ops._kernels.ir.steps import Step, Value


def bounds(program: RowProgram) -> dict[Value, Bounds]:
    """The bounds of each value of an elementary program."""
    known = {value: _alone(value) for value in program.values}
    tests = {step.result: step.operands for step in program.steps if step.name == "ne"}
    for step in program.steps:
        operands = [known[x] for x in step.operands]
        found = step.facts.bounds(step, *operands)
        if step.name == "select_n" and len(step.operands) == 3:
            condition, no, yes = step.operands
            if tests.get(condition) == (no, no):
                found = found._replace(may_be_nan=known[yes].may_be_nan)
        has_payload = known[step.result].has_payload and makes_payload(step, operands)
        known[step.result] = found._replace(has_payload=has_payload and found.may_be_nan)
    return known


def makes_payload(step: Step, operands: Sequence[Bounds]) -> bool:
    """Whether the result may be a NaN with a payload, before it is rounded to its dtype."""
    return not step.has(Trait.KEEPS_PAYLOAD) or any(x.has_payload for x in operands)


def _alone(value: Value) -> Bounds:
    if value.constant is not None and value.dtype.kind != "c":
        number = float(value.number)
        if number == number:
            return Bounds(number, number, False, False)
        return Bounds(has_payload=bool(np.float32(number).view(np.uint32) & 0xFFFF))
    return Bounds(has_payload=value.dtype in (np.float16, np.float32, np.float64))
