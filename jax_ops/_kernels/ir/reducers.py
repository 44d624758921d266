"""The reductions of a row, by the name of their primitive."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from jax import Array, lax
from jax.extend.core import Primitive

from jax_ops._kernels.xla.reduce import Kind, across_shards, keeping_nan


@dataclass(frozen=True)
class Reducer:
    """How elements, vectors and shards combine. A bool counts as 0 or 1.

    `identity` is the result for no elements, where an infinity is the end of the dtype's range.
    `finish` reduces axes of an array, and `collective` the mesh axes that it is given. Where
    XLA may lose NaN, `keeping_nan` does not, and keeps the axes.
    """

    primitive: Primitive
    combine: Primitive
    identity: float
    finish: Callable[[Array, tuple[int, ...]], Array]
    collective: Callable[[Array, tuple[Hashable, ...]], Array]
    keeping_nan: Callable[[Array, tuple[int, ...]], Array] | None = None

    @property
    def ignores_repeats(self) -> bool:
        return self.combine is not lax.add_p


def _bitwise(name: str, identity: int) -> Reducer:
    primitive, combine, finish = (getattr(lax, n % name) for n in _NAMES)
    return Reducer(
        primitive, combine, identity, finish, lambda x, on: finish(lax.all_gather(x, on), (0,))
    )


def _extreme(kind: Kind, identity: float) -> Reducer:
    primitive, combine, finish = (getattr(lax, n % kind) for n in _NAMES)
    return Reducer(
        primitive,
        combine,
        identity,
        finish,
        lambda x, on: across_shards(x, kind, on),
        lambda x, axes: keeping_nan(x, kind, axes),
    )


_NAMES = "reduce_%s_p", "%s_p", "reduce_%s"
_MAX, _MIN = _extreme("max", -math.inf), _extreme("min", math.inf)
REDUCERS = {
    "reduce_max": _MAX,
    "reduce_min": _MIN,
    "reduce_sum": Reducer(lax.reduce_sum_p, lax.add_p, 0, lax.reduce_sum, lax.psum),
    "reduce_or": _bitwise("or", 0),
    "reduce_and": _bitwise("and", -1),
}
# These are an all-reduce across shards, and Mosaic lowers them.
OF_BOOL = REDUCERS | {"reduce_or": _MAX, "reduce_and": _MIN}
