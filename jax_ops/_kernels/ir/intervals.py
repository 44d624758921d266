"""The bounds of a value, and those of a step's result given its operands'."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import jax.numpy as jnp
import numpy as np

if TYPE_CHECKING:
    from jax_ops._kernels.ir.steps import Step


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
# Takes the step, and the bounds of each operand.
Rule = Callable[..., Bounds]


def unknown(*_: object) -> Bounds:
    return UNBOUNDED


def larger(_: "Step", x: Bounds, y: Bounds) -> Bounds:
    return Bounds(max(x.low, y.low), max(x.high, y.high), x.may_be_nan or y.may_be_nan)


def smaller(_: "Step", x: Bounds, y: Bounds) -> Bounds:
    return Bounds(min(x.low, y.low), min(x.high, y.high), x.may_be_nan or y.may_be_nan)


def promised(step: "Step", _: Bounds) -> Bounds:
    return Bounds(step.params["low"], step.params["high"], False)


def rounded(_: "Step", x: Bounds) -> Bounds:
    return Bounds(float(np.floor(x.low)), float(np.ceil(x.high)), x.may_be_nan)


def converted(step: "Step", x: Bounds) -> Bounds:
    if step.result.dtype != np.float32:
        return UNBOUNDED
    with np.errstate(over="ignore"):
        low, high = np.array(x[:2], np.float32).tolist()
    return Bounds(low, high, jnp.issubdtype(step.operands[0].dtype, jnp.floating) and x.may_be_nan)
