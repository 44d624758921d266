"""Which values may be computed twice.

Two compilers, or two of XLA's loops, round `x / 0.7` or `tanh(x)` differently. If one copy gives
the k-th largest element and the other is compared with it, that element misses its own threshold.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

import jax.numpy as jnp

from jax_ops._kernels.rows.axes import is_basic
from jax_ops._kernels.rows.moves import MOVES
from jax_ops._kernels.rows.traced import Step, Value

_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "sign")
_CHOICES = ("select_n", "max", "min", "gather", "jax_ops_bounded")
_EXACT = (*MOVES, *_COMPARISONS, *_CHOICES, "iota", "neg", "abs")
# After these two equal numbers are still found equal, as in `x - top >= 0` or `x / top == 1`.
_KEEP_TIES = ("add", "sub", "mul", "div", "convert_element_type")
# No result of these is one of the operands' elements.
_BLENDS = ("reduce_sum", "dot_general", "quantized_matmul", "conv_general_dilated")
_EXTREMES = ("reduce_max", "reduce_min", "reduce_absmax")


def _is_float(x: Value) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def is_exact(step: Step) -> bool:
    """Whether every compiler gives the same bits for the same operands."""
    if step.name == "convert_element_type" and _is_float(step.result):
        before, after = (x.dtype.itemsize for x in step.values)
        return before < after or before == after >= 4
    return step.rearranges or step.name in _EXACT or not any(map(_is_float, step.results))


def merged(steps: Sequence[Step], outputs: Sequence[Value]) -> tuple[list[Step], list[Value]]:
    """The steps and outputs with arithmetic that is written twice done once, as XLA has it."""
    first: dict[Hashable, Step] = {}
    same: dict[Value, Value] = {}
    for step in (step.reading(same) for step in steps):
        # A constant's type may be weak, and its mesh axes may vary.
        operands = ((x.identity, x.aval) for x in step.operands)
        work = (step.primitive, *step.params.items(), *operands) if is_basic(step) else step
        same.update(zip(step.results, first.setdefault(work, step).results, strict=True))
    return list(first.values()), [same.get(x, x) for x in outputs]


def compared_with_themselves(
    steps: Sequence[Step], saved: Collection[Value]
) -> dict[Step, set[Step]]:
    """The comparisons of a value that is rounded again with `saved` ones that may be its elements.

    Each has the steps that make those saved values.
    """
    rounded: set[Value] = set()
    picked_by: dict[Value, set[Step]] = defaultdict(set)
    found = {}
    for step in steps:
        pickers = set().union(*(picked_by[x] for x in step.operands if _is_float(x)))
        from_rounded = any(x in rounded and _is_float(x) for x in step.operands)
        if step.name in _COMPARISONS and pickers and from_rounded:
            found[step] = pickers
        for value in step.results:
            if value in saved:
                picked_by[value] = set() if step.name in _BLENDS else {step}
                continue
            if from_rounded or not is_exact(step):
                rounded.add(value)
            if is_exact(step) or step.name in _KEEP_TIES:
                picked_by[value] = pickers
    return found


def is_extreme_of_rows(step: Step) -> bool:
    """A kernel that holds the row can find such a value again, from its own copy."""
    if step.name not in _EXTREMES:
        return False
    return all(length == 1 for length in step.operands[0].shape[min(step.axes, default=0) + 1 :])
