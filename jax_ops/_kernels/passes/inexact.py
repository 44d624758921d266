"""The invariant that an inexact value is computed in one place.

XLA and a kernel round `x / 7` or `tanh(x)` differently. If one copy gives the largest element and
the other is compared with it, that element misses its own threshold.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import jax.numpy as jnp

from jax_ops._kernels.ir.facts import Kind, Trait
from jax_ops._kernels.ir.steps import Step, Value


def is_float(x: Value) -> bool:
    return jnp.issubdtype(x.dtype, jnp.inexact)


def is_exact(step: Step) -> bool:
    """Whether every compiler gives the same bits for the same operands."""
    if step.name == "convert_element_type" and is_float(step.result):
        before, after = (x.dtype.itemsize for x in step.values)
        return before < after or before == after >= 4 or _only_retypes(step)
    return step.has(Trait.EXACT) or step.rearranges or not any(map(is_float, step.results))


def widens(step: Step) -> bool:
    """Kernels agree on such a cast. XLA may skip the rounding to 16 bits that came before it."""
    is_cast = step.name == "convert_element_type" and all(map(is_float, step.values))
    return is_cast and step.operands[0].dtype.itemsize < min(4, step.result.dtype.itemsize)


def adds(step: Step) -> bool:
    """Kernels agree on this too, as on `x - mean`. XLA may merge it with a product."""
    return step.name in ("add", "sub") and is_float(step.result) and step.result.dtype.itemsize >= 4


def may_differ(step: Step) -> bool:
    return widens(step) or not is_exact(step)


def _only_retypes(step: Step) -> bool:
    return step.name == "convert_element_type" and step.operands[0].dtype == step.result.dtype


def numbered(steps: Sequence[Step]) -> dict[Step, int]:
    """The value number of each step that `may_differ`.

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
        number = numbers.setdefault((*_operation(step), *operands), len(numbers))
        known.update((x, (number, i)) for i, x in enumerate(step.results))
        if may_differ(step):
            found[step] = number
    return found


def _operation(step: Step) -> tuple[Hashable, ...]:
    if step.kind is Kind.ELEMENTWISE:
        return step.operation
    if step.kind is Kind.REDUCTION:
        lengths = enumerate(step.operands[0].shape)
        return step.name, tuple((n, axis in step.axes) for axis, n in lengths if n != 1)
    return step.operation, *(x.shape for x in step.values)


def kernels_agree(step: Step) -> bool:
    """Whether all generated CPU kernels give the same bits. One may merge a cast with a sine."""
    narrows = step.name == "convert_element_type" and not widens(step)
    return step.kind in (Kind.ELEMENTWISE, Kind.POLYNOMIAL) and not narrows


def all_agree(step: Step) -> bool:
    """Whether all kernels do, and the replay that may stand in for one."""
    return widens(step) or adds(step)


def in_two_places(
    numbers: Mapping[Step, int],
    kernels: Iterable[Iterable[Step]],
    xla: Iterable[Step],
    may_repeat: Callable[[Step], bool] = all_agree,
) -> set[Step]:
    """The steps that break the invariant. Kernels `may_repeat` those on which they agree."""
    places = [[step for step in place if step in numbers] for place in (xla, *kernels)]
    counts = Counter(number for steps in places for number in {numbers[step] for step in steps})
    twice = [step for steps in places for step in steps if counts[numbers[step]] > 1]
    apart = {numbers[step] for step in (*places[0], *(s for s in twice if not may_repeat(s)))}
    return {step for step in twice if numbers[step] in apart}
