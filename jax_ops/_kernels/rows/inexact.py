"""The invariant that an inexact value is computed in one place.

XLA and a kernel round `x / 7` or `tanh(x)` differently. If one copy gives the largest element and
the other is compared with it, that element misses its own threshold.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence

import jax.numpy as jnp

from jax_ops._kernels.rows.axes import ELEMENTWISE
from jax_ops._kernels.rows.moves import MOVES
from jax_ops._kernels.rows.traced import Step, Value

COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_CHOICES = ("select_n", "max", "min", "clamp", "gather", "jax_ops_bounded", "jax_ops_opaque")
_EXACT = {*MOVES, *_CHOICES, "iota", "neg", "abs", "sign"}


def is_float(x: Value) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def is_exact(step: Step) -> bool:
    """Whether every compiler gives the same bits for the same operands."""
    if step.name == "convert_element_type" and is_float(step.result):
        before, after = (x.dtype.itemsize for x in step.values)
        return before < after or before == after >= 4 or _only_retypes(step)
    return step.name in _EXACT or step.rearranges or not any(map(is_float, step.results))


def _only_retypes(step: Step) -> bool:
    return step.name == "convert_element_type" and step.operands[0].dtype == step.result.dtype


def numbered(steps: Sequence[Step]) -> dict[Step, int]:
    """The value number of each inexact step.

    Steps share one if they do the same work on the same elements, however those are arranged. XLA
    would compute `w[:, None] / 7` and `w / 7` alike, so a program may count on that.
    """
    numbers: dict[Hashable, int] = {}
    known: dict[Value, Hashable] = {}
    found = {}
    for step in steps:
        operands = [known.get(x, x.identity) for x in step.operands]
        if step.rearranges or _only_retypes(step):
            known[step.result] = operands[0]
            continue
        shapes = () if step.name in ELEMENTWISE else (x.shape for x in step.values)
        number = numbers.setdefault((step.operation, *shapes, *operands), len(numbers))
        known.update((x, (number, i)) for i, x in enumerate(step.results))
        if not is_exact(step):
            found[step] = number
    return found


def in_two_places(numbers: Mapping[Step, int], places: Iterable[Iterable[Step]]) -> set[Step]:
    """The steps that break the invariant, if each of `places` is compiled on its own."""
    inexact = [[step for step in place if step in numbers] for place in places]
    counts = Counter(number for steps in inexact for number in {numbers[step] for step in steps})
    return {step for steps in inexact for step in steps if counts[numbers[step]] > 1}
