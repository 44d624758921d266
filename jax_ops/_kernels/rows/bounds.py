"""What clipping to constants proves about values, so that a later cast need not clip again."""

import math

import numpy as np

from jax_ops._kernels.rows.program import RowProgram, Value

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
