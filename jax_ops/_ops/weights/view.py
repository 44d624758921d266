"""A float array of a jaxpr that is still the codes of a weight, however it has been moved about."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._kernels.dispatch.automatic import as_typed
from jax_ops._kernels.formats import FLOAT32
from jax_ops._kernels.xla.rounding import convert
from jax_ops._ops.quantized_array import QuantizedArray, checked, like, transposed
from jax_ops._ops.weights.meshes import automatically
from jax_ops._ops.weights.regroup import reshaped

NAME = "with_quantized_weights"
_STATIC = {"static": True}


class Dim(NamedTuple):
    """An axis of the stored array, or a factor of one. It comes from this axis of the leaf."""

    stride: int
    length: int
    kept: range
    origin: int | None

    @property
    def part(self) -> slice:
        return slice(self.kept.start, self.kept.stop, self.kept.step)

    @property
    def is_whole(self) -> bool:
        return len(self.kept) == self.length


def in_memory_order(dims: Iterable[Dim]) -> list[Dim]:
    return sorted(dims, key=lambda dim: -dim.stride)


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class View:
    """Floats of type `aval` that are elements of `array`. Making a view copies no codes.

    Each of its `axes` runs through some dims, the last one fastest. The other dims are `picked`:
    `picks` has a flat index among them, and broadcasts along the view's axes that have dims. A
    negative one stands for the number that `fill` spells. The floats pass through the `casts`.

    Only a survey sets `leaf`, which says whose elements these are. A view `is_copied` once its
    `array` is no longer the leaf's own.
    """

    array: QuantizedArray
    picks: Any
    aval: Any = field(metadata=_STATIC)
    axes: tuple[tuple[Dim, ...], ...] = field(metadata=_STATIC)
    casts: tuple[np.dtype, ...] = field(metadata=_STATIC)
    picked: tuple[Dim, ...] = field(default=(), metadata=_STATIC)
    fill: str | None = field(default=None, metadata=_STATIC)
    is_looked_up: bool = field(default=False, metadata=_STATIC)
    leaf: int | None = field(default=None, metadata=_STATIC)
    is_copied: bool = field(default=False, metadata=_STATIC)

    @classmethod
    def of(cls, array: QuantizedArray, dtype: Any, leaf: int | None = None) -> "View":
        aval = jax.typeof(array.values).update(dtype=np.dtype(dtype), weak_type=False)
        order = list(range(array.ndim))
        while array._source:
            array, before = array._source
            order = [before[axis] for axis in order]
        stored = _dims_of(array.shape, map(order.index, range(array.ndim)))
        axes = tuple(stored[axis] for axis in order)
        return cls(like(array, checked(NAME, array)), None, aval, axes, (aval.dtype,), leaf=leaf)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def dims(self) -> list[Dim]:
        """Those that its axes run through."""
        return in_memory_order(dim for axis in self.axes for dim in axis)

    @property
    def picking_axes(self) -> list[int]:
        """The axes along which it has other picks, or repeats."""
        return [i for i, dims in enumerate(self.axes) if not dims and self.shape[i] != 1]

    @property
    def labels(self) -> list[Sequence[Hashable]]:
        """For each axis its dims, or the number of a picking axis."""
        return [[i] if i in self.picking_axes else dims for i, dims in enumerate(self.axes)]

    @property
    def lengths(self) -> dict[Hashable, int]:
        return {dim: len(dim.kept) for dim in self.dims} | dict(enumerate(self.shape))

    @property
    def is_plain(self) -> bool:
        """Whether its elements are those of the array, in their order and shape."""
        dims = [dim for axis in self.axes for dim in axis]
        return self.picks is None and self.shape == self.array.shape and dims == self.dims

    @property
    def is_as_given(self) -> bool:
        """Whether it has every element of its leaf, on the same axes and in the same dtype."""
        origins = [[dim.origin for dim in dims if dim.is_whole] for dims in self.axes]
        is_in_order = origins == [[] if n == 1 else [i] for i, n in enumerate(self.shape)]
        is_whole = self.picks is None and len(self.shape) == self.array.ndim and not self.is_copied
        return is_in_order and is_whole and len(set(self.casts)) == 1

    @property
    def is_rows(self) -> bool:
        """Whether what each pick gives is less than a matrix."""
        return sum(map(bool, self.axes)) < 2

    def picking(self, axes: Iterable[int]) -> "View":
        """The same floats, with a pick for each position along these axes."""
        rank, chosen = len(self.shape), {*axes, *self.picking_axes}
        picks = jnp.zeros((1,) * rank, np.int32) if self.picks is None else self.picks
        order = sorted(chosen, key=lambda i: -max((dim.stride for dim in self.axes[i]), default=0))
        for axis in order:
            own = (
                positions(self.axes[axis]) if self.axes[axis] else jnp.zeros(self.shape[axis], int)
            )
            own = jnp.expand_dims(own.astype(np.int32), [i for i in range(rank) if i != axis])
            picks = picks * math.prod(dim.length for dim in self.axes[axis]) + own
        picked = (*self.picked, *(dim for axis in order for dim in self.axes[axis]))
        rest = tuple(() if i in chosen else dims for i, dims in enumerate(self.axes))
        return replace(self, picks=picks, picked=picked, axes=rest)

    @property
    def is_indexed(self) -> bool:
        """Whether it leaves out or repeats some elements of the array."""
        is_whole = all(dim.is_whole for dim in self.dims)
        return self.picks is not None or bool(self.picking_axes) or not is_whole

    def elements(self) -> QuantizedArray:
        """Its codes alone, in the order of its picking axes and then of its dims."""
        axes, dims = self.picking_axes, self.dims
        if not self.is_indexed:
            return self.array
        stored = in_memory_order([*self.picked, *dims])
        array = reshaped(self.array, [1, *(dim.length for dim in stored)])
        index: dict[Dim, Any] = {dim: dim.part for dim in dims}
        rest = picks = self.picking(()).picks.ravel()
        for dim in reversed(self.picked):
            rest, index[dim] = jnp.divmod(rest, dim.length)
        # An array in the first place also puts the picks' axis first.
        first = jnp.zeros_like(picks) if self.picked or axes else slice(None)
        return array[first, *(index[dim] for dim in stored)]

    def taken(self) -> "View":
        """The same floats but for holes, from an array of its `elements`."""
        if not self.is_indexed:
            return self
        axes, dims = self.picking_axes, self.dims
        labels = [*axes, *dims]
        array = reshaped(self.elements(), [self.lengths[label] for label in labels])
        origins = [*[None] * len(axes), *(dim.origin for dim in dims)]
        new = dict(zip(labels, _dims_of(array.shape, origins), strict=True))
        own = tuple(tuple(dim for label in axis for dim in new[label]) for axis in self.labels)
        return self._holding(array, own)

    def settled(self) -> "View":
        """The same floats as a plain view."""
        view = self.taken()
        if view.is_plain:
            return view
        array = reshaped(view.array, [dim.length for dim in view.dims])
        order = [view.dims.index(dim) for axis in view.axes for dim in axis]
        return view.of_array(reshaped(transposed(NAME, array, order), self.shape), self.aval)

    def of_array(self, array: QuantizedArray, aval: Any) -> "View":
        """A plain view of an array whose axes come from those of this one."""
        origins = [dims[-1].origin if dims else None for dims in self.axes]
        return replace(self._holding(array, _dims_of(array.shape, origins)), aval=aval)

    def _holding(self, array: QuantizedArray, axes: Any) -> "View":
        fresh = {"picks": None, "picked": (), "fill": None, "is_copied": True}
        return replace(self, array=array, axes=axes, **fresh)  # type: ignore[arg-type]


def _dims_of(shape: Sequence[int], origins: Iterable[int | None]) -> tuple[tuple[Dim, ...], ...]:
    return tuple(
        () if n == 1 else (Dim(math.prod(shape[axis + 1 :]), n, range(n), origin),)
        for axis, (n, origin) in enumerate(zip(shape, origins, strict=True))
    )


def positions(dims: Sequence[Dim]) -> Array:
    """The flat index among these dims of each element that they keep."""
    flat = jnp.zeros(1, np.int32)
    for dim in dims:
        kept = dim.kept.start + dim.kept.step * jax.lax.iota(np.int32, len(dim.kept))
        flat = (flat[:, None] * dim.length + kept[None]).ravel()
    return flat


def rearranged(
    x: Array,
    old: Sequence[Hashable],
    new: Sequence[Sequence[Hashable]],
    lengths: Mapping[Hashable, int],
) -> Array:
    """`x`, whose elements run through the `old` labels, with an axis for each run of `new` ones.

    A label that `x` lacks counts as one of length 1.
    """
    order = [old.index(label) for run in new for label in run if label in old]
    shape = [math.prod(lengths[label] for label in run if label in old) for run in new]
    return x.reshape([lengths[label] for label in old]).transpose(order).reshape(shape)


@jax.jit
def dequantized(view: View) -> Array:
    def floats(view: View) -> Array:
        first = view.casts[0] if view.casts[0].itemsize < 4 else FLOAT32
        labels = [*view.picking_axes, *view.dims]
        x = rearranged(view.elements().dequantize(first), labels, view.labels, view.lengths)
        for dtype in view.casts:
            x = convert(x, dtype)
        return jnp.where(view.picks < 0, float(view.fill), x) if view.fill else x

    return as_typed(automatically(view.aval, floats, view), view.aval)
