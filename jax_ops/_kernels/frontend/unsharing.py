"""One small array on two axes, as in `x[:, None] - x`, read as two arrays.

Axes are matched through the values that have them, so there the two would count as one.
"""

from collections.abc import Container, Sequence
from dataclasses import replace

from jax_ops._kernels.frontend.windows import Slicer, Window
from jax_ops._kernels.ir.facts import Kind
from jax_ops._kernels.ir.steps import Step, Value, making


def unshared(steps: Sequence[Step], traced: Container[Value], slicer: Slicer) -> dict[Step, Step]:
    """The new steps, each with the old one that it stands for.

    Each use that broadcasts a small value gets its own copy of all that it comes from. Positions
    and reshapes are repeated. Any other value that was `traced` comes from XLA, and its copy is a
    new window of the whole of it.
    """
    spread = _spread(steps)
    repeated = _repeatable(steps, spread, traced, slicer.given)
    found: dict[Step, Step] = {}

    def copy_of(value: Value) -> Value:
        own: dict[Value, Value] = {}

        def renamed(x: Value) -> Value:
            if x not in own and not x.is_number:
                own[x] = Value(x.dtype, x.shape)
                if x not in repeated:
                    slicer.windows[own[x]] = slicer.windows.get(x) or Window(x, {})
            return own.get(x, x)

        for step in making(steps, repeated, [value]):
            operands, results = (tuple(map(renamed, xs)) for xs in (step.operands, step.results))
            found[replace(step, operands=operands, results=results)] = step
        return renamed(value)

    for step in steps:
        is_spread = not spread.isdisjoint(step.results)
        small = (x for x in step.operands if is_spread and x not in spread and x.size > 1)
        found[step.substitute({x: copy_of(x) for x in small})] = step
    return found


def _spread(steps: Sequence[Step]) -> set[Value]:
    """The largest values, those that broadcast an array, and all that comes from either."""
    largest = max(x.size for step in steps for x in step.values)
    found = {x for step in steps for x in step.values if x.size == largest}
    for step in steps:
        own = max((x.size for x in step.operands), default=1)
        grows = step.kind in (Kind.ELEMENTWISE, Kind.RESHAPE) and 1 < own < step.results[0].size
        if grows or not found.isdisjoint(step.operands):
            found.update(step.results)
    return found


def _repeatable(
    steps: Sequence[Step], spread: set[Value], traced: Container[Value], given: Container[Value]
) -> dict[Value, int]:
    """The small values that a copy computes again, each with the position of its step."""
    found: dict[Value, int] = {}
    counts: set[Value] = set()  # integers that come from positions alone
    for position, step in enumerate(steps):
        if any(x in spread or x in given for x in step.results):
            continue
        is_whole = all(x.dtype.kind in "biu" for x in step.results) and not step.reduces
        if is_whole and all(x.is_number or x in counts for x in step.operands):
            counts.update(step.results)
        if step.kind is Kind.RESHAPE or any(x in counts or x not in traced for x in step.results):
            found.update(dict.fromkeys(step.results, position))
    return found
