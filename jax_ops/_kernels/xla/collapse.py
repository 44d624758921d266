"""A reduction over any axes as a few steps that one kernel can serve."""

import itertools
import math
from collections.abc import Callable

from jax import Array


def collapse(shape: tuple[int, ...], axes: tuple[int, ...]) -> list[int]:
    """Merge neighbouring axes into lengths that alternate: kept, reduced, kept, ..., kept."""
    lengths = [1]
    long_axes = [axis for axis, length in enumerate(shape) if length != 1]
    for reduced, run in itertools.groupby(long_axes, key=lambda axis: axis in axes):
        length = math.prod(shape[axis] for axis in run)
        if reduced:
            lengths += [length, 1]
        else:
            lengths[-1] = length
    return lengths if len(lengths) > 1 else [*lengths, 1, 1]


def kept_shape(shape: tuple[int, ...], axes: tuple[int, ...]) -> tuple[int, ...]:
    """`shape` with each of `axes` at length 1."""
    return tuple(1 if axis in axes else length for axis, length in enumerate(shape))


def reduce_in_steps(
    x: Array, axes: tuple[int, ...], step: Callable[[Array], Array], runs: int = 1
) -> Array:
    """Reduce `axes`, keeping them, with a kernel that reduces the odd axes of its operand.

    `step` gets [outer, reduced, inner], or up to `runs` reduced axes with kept ones between them.
    The step that shrinks the array most goes first.
    """
    result_shape = kept_shape(x.shape, axes)
    lengths = collapse(x.shape, axes)
    while len(lengths) > 1:
        width = min(2 * runs - 1, len(lengths) - 2)
        windows = [(i, i + width) for i in range(1, len(lengths) - width, 2)]
        start, stop = max(windows, key=lambda w: math.prod(lengths[w[0] : w[1] : 2]))
        x = step(
            x.reshape(math.prod(lengths[:start]), *lengths[start:stop], math.prod(lengths[stop:]))
        )
        lengths[start - 1 : stop + 1] = [math.prod(lengths[start - 1 : stop + 1 : 2])]
    return x.reshape(result_shape)
