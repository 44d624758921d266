"""The ways in which a reduction combines numbers."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from jax import Array, lax
from jax.extend.core import Primitive


@dataclass(frozen=True)
class Reducer:
    """`combine` takes two numbers, and `finish` reduces axes of an array. A bool is 0 or 1.

    `identity` is the result for no elements, where an infinity is the end of the dtype's range.
    One that `ignores_repeats` may be shown an element twice, as by tiles that overlap. Only one
    that works `in_chunks` reduces columns in a kernel.
    """

    primitive: Primitive
    combine: Primitive
    finish: Callable[[Array, tuple[int, ...]], Array]
    identity: float
    ignores_repeats: bool
    in_chunks: bool = True


MAX = Reducer(lax.reduce_max_p, lax.max_p, lax.reduce_max, -math.inf, ignores_repeats=True)
MIN = Reducer(lax.reduce_min_p, lax.min_p, lax.reduce_min, math.inf, ignores_repeats=True)
OR = Reducer(lax.reduce_or_p, lax.or_p, lax.reduce_or, 0, ignores_repeats=True)
AND = Reducer(lax.reduce_and_p, lax.and_p, lax.reduce_and, -1, ignores_repeats=True)
SUM = Reducer(lax.reduce_sum_p, lax.add_p, lax.reduce_sum, 0, ignores_repeats=False)
# Of [0, 3, 3, ...] one chunk would give 0 and the next infinity.
PROD = Reducer(
    lax.reduce_prod_p, lax.mul_p, lax.reduce_prod, 1, ignores_repeats=False, in_chunks=False
)
# These are an all-reduce across shards, and Mosaic lowers them.
FOR_BOOL = {OR: MAX, AND: MIN}
