"""What clips and selects prove about values, so that a later cast need not test them again."""

import math

import numpy as np

from jax_ops._kernels.rows.program import RowProgram
from jax_ops._kernels.rows.traced import Value

# The lowest and highest number that a value can hold. It may also be NaN.
Bounds = tuple[float, float]
UNBOUNDED = (-math.inf, math.inf)


def bounds(program: RowProgram) -> dict[Value, Bounds]:
    """The bounds of those values of an elementary program that have any."""
    known = dict.fromkeys(program.inputs, UNBOUNDED)
    for step in program.steps:
        ranges = [
            known.get(x) or (UNBOUNDED if x.constant is None else (float(x.number),) * 2)
            for x in step.operands
        ]
        if step.name in ("max", "min"):
            pick = max if step.name == "max" else min
            lows, highs = zip(*ranges, strict=True)
            known[step.result] = pick(lows), pick(highs)
        elif step.name == "convert_element_type" and step.result.dtype == np.float32:
            with np.errstate(over="ignore"):
                low, high = np.array(ranges[0], np.float32).tolist()
            known[step.result] = low, high
    return known


def never_nan(program: RowProgram) -> set[Value]:
    """The values that come from `where(x != x, 0, x)` by rounding and clipping."""
    found = {x for x in program.values if x.constant is not None and x.number == x.number}
    tests = {step.result: step.operands for step in program.steps if step.name == "ne"}
    for step in program.steps:
        if step.name == "select_n" and len(step.operands) == 3:
            condition, no, yes = step.operands
            if yes in found and tests.get(condition) == (no, no):
                found.add(step.result)
        elif step.name in ("round", "max", "min") and found.issuperset(step.operands):
            found.add(step.result)
    return found
