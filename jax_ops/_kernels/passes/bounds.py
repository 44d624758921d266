"""What clips, selects and promises prove about values, so that a cast need not test them again."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jax_ops._kernels.ir.program import RowProgram
from jax_ops._kernels.ir.steps import Step, Value


class Bounds(NamedTuple):
    """The lowest and highest number that a value can hold, and whether it may also be NaN.

    Only a NaN that `has_payload` may have any of the low 16 bits of its float32 set.
    """

    low: float = -math.inf
    high: float = math.inf
    may_be_nan: bool = True
    has_payload: bool = True

    def lies_within(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high


UNBOUNDED = Bounds()
# A NaN from one of these is an operand's, or the processor's own.
_KEEP_PAYLOADS = (
    *("add", "sub", "mul", "div", "neg", "abs", "max", "min", "round", "select_n"),
    *("convert_element_type", "reduce_max", "reduce_min"),
)


def bounds(program: RowProgram) -> dict[Value, Bounds]:
    """The bounds of each value of an elementary program."""
    known = {value: _alone(value) for value in program.values}
    tests = {step.result: step.operands for step in program.steps if step.name == "ne"}
    for step in program.steps:
        operands = [known[x] for x in step.operands]
        found = _of_result(step, operands)
        if step.name == "select_n" and len(step.operands) == 3:
            condition, no, yes = step.operands
            if tests.get(condition) == (no, no):
                found = found._replace(may_be_nan=known[yes].may_be_nan)
        has_payload = known[step.result].has_payload and makes_payload(step, operands)
        known[step.result] = found._replace(has_payload=has_payload and found.may_be_nan)
    return known


def makes_payload(step: Step, operands: Sequence[Bounds]) -> bool:
    """Whether the result may be a NaN with a payload, before it is rounded to its dtype."""
    return step.name not in _KEEP_PAYLOADS or any(x.has_payload for x in operands)


def _alone(value: Value) -> Bounds:
    if value.constant is not None and value.dtype.kind != "c":
        number = float(value.number)
        if number == number:
            return Bounds(number, number, False, False)
        return Bounds(has_payload=bool(np.float32(number).view(np.uint32) & 0xFFFF))
    return Bounds(has_payload=value.dtype in (np.float16, np.float32, np.float64))


def _of_result(step: Step, operands: Sequence[Bounds]) -> Bounds:
    first = operands[0]
    if step.name in ("max", "min"):
        pick = max if step.name == "max" else min
        lows, highs, nans, _ = zip(*operands, strict=True)
        return Bounds(pick(lows), pick(highs), any(nans))
    if step.name == "jax_ops_bounded":
        return first._replace(low=step.params["low"], high=step.params["high"], may_be_nan=False)
    if step.name == "round":
        low, high = np.floor(first.low), np.ceil(first.high)
        return Bounds(float(low), float(high), first.may_be_nan)
    if step.name == "convert_element_type" and step.result.dtype == np.float32:
        with np.errstate(over="ignore"):
            low, high = np.array(first[:2], np.float32).tolist()
        is_float = jnp.issubdtype(step.operands[0].dtype, jnp.floating)
        return Bounds(low, high, is_float and first.may_be_nan)
    return UNBOUNDED
