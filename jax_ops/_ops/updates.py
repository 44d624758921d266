"""`q.at[index].set(floats)`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_ops._errors import ShapeError
from jax_ops._kernels.dispatch import primitive
from jax_ops._kernels.dispatch.sharding import sharded_by_xla
from jax_ops._kernels.formats import FLOAT32
from jax_ops._kernels.jobs.scatter import Scatter
from jax_ops._kernels.xla.groups import count
from jax_ops._ops import arguments, recoding, regions
from jax_ops._ops.quantized_array import QuantizedArray, blocks, checked, like, parts
from jax_ops._ops.regions import NAME, Region


@dataclasses.dataclass(frozen=True)
class At:
    """`q.at`, which takes an index."""

    array: QuantizedArray

    def __getitem__(self, index: Any) -> "Selection":
        return Selection(self.array, index)

    __iter__ = None  # Python would go on indexing for ever


@dataclasses.dataclass(frozen=True)
class Selection:
    """`q.at[index]`."""

    array: QuantizedArray
    index: Any

    def set(self, values: ArrayLike | QuantizedArray) -> QuantizedArray:
        """The array with `values` at the index, quantised in its format. No other element changes.

        The index must cover whole groups. A write that is out of range is dropped, and of two to
        one place the last counts. Under jit with the array donated, it is updated in place.

        Args:
            values: Floats that broadcast to the shape of `q[index]`, or a `QuantizedArray`. One in
                the same format and groups is copied exactly, and any other is quantised again.

        >>> cache = dynamic_quantize(jnp.zeros((3, 2)))
        >>> cache.at[1].set(jnp.array([254.0, -20])).values.tolist()
        [[0, 0], [127, -10], [0, 0]]
        """
        array = checked(NAME, self.array)
        region, starts = regions.read(self.index, array.shape, blocks(array))
        new = _as_values(values, region.shape)
        if 0 in region.shape or 0 in array.shape:
            return self.array
        written = jax.tree.leaves(_set(array, new, starts, region))
        # As it was given, and not as `checked` completes it: a loop's carry must keep its type.
        leaves, structure = jax.tree.flatten(self.array)
        return like(self.array, jax.tree.unflatten(structure, written + leaves[len(written) :]))


def _as_values(values: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(values, QuantizedArray):
        values = checked(NAME, values)
    elif isinstance(values, int | float):
        values = np.float32(values)
    else:
        values = arguments.as_array(NAME, "values", values, arguments.NUMBERS)
    lengths = zip(values.shape[::-1], (*shape[::-1], *[1] * values.ndim), strict=False)
    if any(own not in (1, n) for own, n in lengths):
        raise ShapeError(
            f"{NAME}: values of shape {values.shape} do not broadcast to {shape}, which the index "
            "selects."
        )
    return values


@functools.partial(jax.jit, static_argnums=3)
def _set(array: QuantizedArray, new: Any, starts: list[Array], region: Region) -> list[Any]:
    """The codes, the scale and the offset."""
    replicated = jax.typeof(array.values).sharding.update(spec=jax.P())

    def positions(unit: tuple[int, ...]) -> list[Array]:
        find = functools.partial(regions.positions, region, shape=array.shape, blocks=unit)
        return sharded_by_xla(find, replicated)(starts)

    of_codes, of_groups = positions((1,) * array.ndim), positions(blocks(array))
    divisor = array.divisor
    if divisor is not None:
        divisor = _sharded_like(divisor, region, _picked)(divisor, of_groups)
    coded = _quantized(array, region, new, divisor)
    if copied := _copied(array, region, new):
        is_same = divisor is None or (copied[3] == divisor).all()
        choose = (lambda x, _: x) if divisor is None else functools.partial(jnp.where, is_same)
        coded = jax.tree.map(choose, copied[:3], coded)

    def write(old: Any, x: Any, at: list[Array]) -> Any:
        return None if old is None else _write(old, x, {a + 1: at[a] for a in region.indexed})

    return list(map(write, parts(array), coded, (of_codes, of_groups, of_groups)))


def _sharded_like(part: Array, region: Region, function: Callable[..., Array]) -> Any:
    """`function`, whose arranged result lies on an explicit mesh as `part` does on whole axes."""
    own = jax.typeof(part).sharding
    spec = (None if axis in region.indexed else entry for axis, entry in enumerate(own.spec))
    return sharded_by_xla(function, own.update(spec=jax.P(None, *spec)))


def _picked(divisor: Array, positions: list[Array]) -> Array:
    """The divisors of the arranged groups."""
    pairs = zip(positions, divisor.shape, strict=True)
    first = np.zeros((1,) * (1 + divisor.ndim), np.int32)
    return divisor.at[tuple(first if n == 1 else at for at, n in pairs)].get(mode="clip")


def _backwards(array: QuantizedArray, region: Region) -> list[int]:
    """The arranged axes along which groups are listed from their last element."""
    pairs = enumerate(zip(region.runs, blocks(array), strict=True), 1)
    return [axis for axis, (run, size) in pairs if run and run.step < 0 and size != 1]


def _quantized(array: QuantizedArray, region: Region, new: Any, divisor: Any) -> list[Any]:
    x = new.dequantize() if isinstance(new, QuantizedArray) else new
    x = x if x.dtype in arguments.FLOATS else x.astype(FLOAT32)
    x = _sharded_like(array.values, region, lambda x: region.arranged(x, region.shape))(x)
    backwards = _backwards(array, region)
    codes, scale, offset = recoding.in_format_of(array, jnp.flip(x, backwards), divisor)
    return [jnp.flip(codes, backwards), scale, offset]


def _copied(array: QuantizedArray, region: Region, new: Any) -> list[Any] | None:
    """The arranged parts of `new`, if it has the dtypes and the groups of the selection."""
    if not isinstance(new, QuantizedArray) or _backwards(array, region):
        return None
    dtypes = [[None if x is None else str(x.dtype) for x in parts(q)] for q in (array, new)]
    sizes, counts = [], []
    for axis, n in zip(region.sources, region.shape, strict=True):
        size = 1 if axis is None else blocks(array)[axis]
        sizes.append(1 if size == 1 else min(size, n))
        counts.append(n if size == 1 else count(n, size))
    if dtypes[0] != dtypes[1] or [1] * (len(sizes) - new.ndim) + list(blocks(new)) != sizes:
        return None

    def arranged(x: Any, part: Any, shape: Sequence[int]) -> Any:
        arrange = functools.partial(region.arranged, shape=shape)
        return None if x is None else _sharded_like(part, region, arrange)(x)

    others = (arranged(x, array.scale, counts) for x in parts(new)[1:])
    return [arranged(new.values, array.values, region.shape), *others]


def _write(old: Array, new: Array, positions: dict[int, Array]) -> Array:
    """`old` with arranged elements at these positions on some of their axes."""
    if not positions:
        return new[0]
    front = (0, *positions)
    lengths = [1 if axis in front else n for axis, n in enumerate(new.shape)]
    places = [n if axis in front else 1 for axis, n in enumerate(new.shape)]
    writes = math.prod(places)
    new = jnp.moveaxis(new, front, range(len(front))).reshape(writes, *lengths[1:])
    listed = (
        jnp.broadcast_to(at, places).reshape(writes, *[1] * old.ndim) for at in positions.values()
    )
    return primitive.bind(Scatter(tuple(positions)), None, old[None], new, *listed)[0][0]
