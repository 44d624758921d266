"""The *wide* matmuls of a function: those whose results may be scores, and so are never stored.

Their shapes only say which are worth reading. What gains is decided later, from the kernels.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ops._kernels.frontend.decompose import odd_type
from jax_ops._kernels.frontend.pairs.formulas import FEW, sides
from jax_ops._kernels.frontend.pairs.points import maps
from jax_ops._kernels.ir.facts import Kind, Trait
from jax_ops._kernels.ir.steps import Step, Value

_PRESETS = lax.DotAlgorithmPreset
# The algorithms that round both operands to one dtype, and then add in float32 or wider.
_ROUNDINGS = {
    _PRESETS.F16_F16_F32: np.dtype(np.float16),
    _PRESETS.BF16_BF16_F32: np.dtype(jnp.bfloat16),
    _PRESETS.F32_F32_F32: np.dtype(np.float32),
    _PRESETS.F64_F64_F64: np.dtype(np.float64),
}
_FEWEST_POINTS = 8


class Ratios(NamedTuple):
    """The least ratio of a result's shorter side to the terms, by what its elements lead to."""

    extreme: float
    total: float
    matmul: float


# A dense layer leads to sums and matmuls too, and is too common to read each one for nothing.
WORTH_READING, ALL = Ratios(1 / 8, 2, 16), Ratios(0, 0, 1)
# To compute these again is cheaper than to store them.
WORTH_REPEATING = Ratios(4, 4, 16)
# Two places that must agree on a value see the same shapes, but other uses.
BY_SHAPE = Ratios(*[min(WORTH_REPEATING)] * 3)


def is_plain(step: Step) -> bool:
    """Whether a step is a matmul of floats, by an algorithm that a kernel has."""
    if step.name != "dot_general" or odd_type(step):
        return False
    precision = step.params["precision"]
    is_named = isinstance(precision, lax.DotAlgorithm | _PRESETS) and precision != _PRESETS.DEFAULT
    is_known = not is_named or (isinstance(precision, _PRESETS) and precision in _ROUNDINGS)
    return is_known and all(x.size and x.dtype in _ROUNDINGS.values() for x in step.values)


def dtypes(step: Step) -> list[np.dtype]:
    """What the operands of a plain matmul are converted to in turn. It adds in the last."""
    if rounding := _ROUNDINGS.get(step.params["precision"]):
        return [rounding, np.dtype(np.float64 if rounding.itemsize == 8 else np.float32)]
    return [np.dtype(np.float64 if any(x.dtype.itemsize == 8 for x in step.values) else np.float32)]


def free_axes(step: Step, side: int) -> list[int]:
    """The axes of an operand that are neither summed nor a batch."""
    contracted, batch = step.params["dimension_numbers"]
    rank = len(step.operands[side].shape)
    return [axis for axis in range(rank) if axis not in (*contracted[side], *batch[side])]


def result_axes(step: Step, side: int) -> dict[int, int]:
    """The axis of the result for each one of an operand that is not summed."""
    batch = step.params["dimension_numbers"][1][side]
    first = len(batch) + side * len(free_axes(step, 0))
    own = *enumerate(batch), *enumerate(free_axes(step, side), first)
    return {int(axis): place for place, axis in own}


def wide(steps: Sequence[Step], ratios: Ratios, fewest: int) -> set[Step]:
    """Those with results of at least the `fewest` elements."""
    found = {}
    for step in filter(is_plain, steps):
        rows, columns, terms = sides(step)
        if terms >= FEW and min(rows, columns) >= _FEWEST_POINTS and step.result.size >= fewest:
            found[step] = min(rows, columns) / terms
    least = _least_ratios(steps, [step.result for step in found], ratios)
    return {step for step, ratio in found.items() if ratio >= least[step.result]}


def _least_ratios(
    steps: Sequence[Step], results: Collection[Value], ratios: Ratios
) -> dict[Value, float]:
    """For each result, by the uses of all the values that maps join it with."""
    parents: dict[Value, Value] = {}

    def first(x: Value) -> Value:
        while x in parents:
            parents[x] = parents.get(parents[x], parents[x])
            x = parents[x]
        return x

    uses: list[tuple[Value, float]] = []
    for step in steps if results else ():
        if odd_type(step):
            continue
        if maps(step) or step.name.startswith("scatter"):
            large = [x for x in step.values if 4 * x.size >= step.results[0].size and x.shape]
            joined = list(dict.fromkeys(map(first, large)))
            parents.update(dict.fromkeys(joined[1:], joined[0]) if joined else {})
        elif step.reduces or step.kind is Kind.ARG_REDUCTION:
            uses.append(
                (step.operands[0], ratios.total if step.has(Trait.BLENDS) else ratios.extreme)
            )
    least: dict[Value, float] = {}
    for x, ratio in uses:
        least[first(x)] = min(least.get(first(x), math.inf), ratio)
    return {x: least.get(first(x), ratios.matmul) for x in results}
