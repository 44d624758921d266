"""Which axes of a step's result count points."""

from collections.abc import Sequence

from jax_ops._kernels.ir.facts import Kind
from jax_ops._kernels.ir.steps import Step

# An axis of points has this length at least, and outranks any that is so many times shorter.
FEWEST_POINTS = 4


def maps(step: Step) -> bool:
    """Whether each element of its results comes from one position in each operand."""
    return step.kind in (Kind.ELEMENTWISE, Kind.RESHAPE, Kind.MOVE) or step.rearranges


def keeps_shape(step: Step) -> bool:
    return step.operands[0].shape == step.result.shape


def joined_axes(step: Step) -> list[int]:
    """The axes along which a move puts different things side by side."""
    if step.name == "pad":
        return [axis for axis, config in enumerate(step.params["padding_config"]) if any(config)]
    key = {"concatenate": "dimension", "stack": "axis"}.get(step.name)
    return [step.params[key]] if key else []


def crossed_axes(spans: Sequence[set[int]], shape: Sequence[int]) -> tuple[int, ...]:
    """The longest two axes of which two operands each vary along only one, if they are long."""
    distinct = {frozenset(span) for span in spans}
    found = [(i, j) for x in distinct for y in distinct for i in x - y for j in y - x if i < j]
    best = max(found, key=lambda pair: (sorted(shape[i] for i in pair), pair), default=())
    return best if all(shape[axis] >= FEWEST_POINTS for axis in best) else ()


def carried(
    points: Sequence[int], runs: Sequence[tuple[list[int], list[int]]], shape: Sequence[int]
) -> list[int]:
    """The counts of points after a step. Of an axis that is split, the longest parts get them."""
    found = [0] * len(shape)
    for own, new in runs:
        longest = sorted(new, key=lambda axis: -shape[axis])
        for n in range(sum(points[axis] for axis in own)):
            found[longest[n % len(longest)]] += 1
    return found
