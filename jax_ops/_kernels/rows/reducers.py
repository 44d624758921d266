"""The reductions of a row, by the name of their primitive."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from jax import Array, lax
from jax.extend.core import Primitive

from jax_ops._kernels.xla.reduce import across_shards


@dataclass(frozen=True)
class Reducer:
    """How elements, vectors and shards combine. A bool counts as 0 or 1.

    `identity` is the result for no elements, where an infinity is the end of the dtype's range.
    `finish` reduces axes of an array, and `collective` the mesh axes that it is given.
    """

    combine: Primitive
    identity: float
    finish: Callable[[Array, tuple[int, ...]], Array]
    collective: Callable[[Array, tuple[Hashable, ...]], Array]

    @property
    def ignores_repeats(self) -> bool:
        return self.combine is not lax.add_p


def _bitwise(combine: Primitive, identity: int, finish: Callable[..., Array]) -> Reducer:
    return Reducer(combine, identity, finish, lambda x, on: finish(lax.all_gather(x, on), (0,)))


_MAX = Reducer(lax.max_p, -math.inf, lax.reduce_max, lambda x, on: across_shards(x, "max", on))
_MIN = Reducer(lax.min_p, math.inf, lax.reduce_min, lambda x, on: across_shards(x, "min", on))
REDUCERS = {
    "reduce_max": _MAX,
    "reduce_min": _MIN,
    "reduce_sum": Reducer(lax.add_p, 0, lax.reduce_sum, lax.psum),
    "reduce_or": _bitwise(lax.or_p, 0, lax.reduce_or),
    "reduce_and": _bitwise(lax.and_p, -1, lax.reduce_and),
}
# These are an all-reduce across shards, and Mosaic lowers them.
OF_BOOL = REDUCERS | {"reduce_or": _MAX, "reduce_and": _MIN}
