"""Axes that are cut into groups, each with a scale of its own. The last group may be short."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jax_ops._kernels.xla.coded import stretch


def count(length: int, size: int) -> int:
    """How many groups of this size cover an axis."""
    return -(-length // size)


@dataclass(frozen=True)
class Grouping:
    """An array of this `shape`, seen with an axis of groups and one within them for each size.

    An axis whose size is None stays as it is.
    """

    shape: tuple[int, ...]
    sizes: tuple[int | None, ...]

    @classmethod
    def of(cls, shape: Sequence[int], sizes: Sequence[int | None]) -> "Grouping":
        """Only an axis with several groups of several elements is split."""
        pairs = zip(shape, sizes, strict=True)
        return cls(tuple(shape), tuple(None if size in (1, n) else size for n, size in pairs))

    def in_two(self) -> tuple["Grouping", tuple[int | None, ...]]:
        """The axes of whole groups alone, and the other sizes on the axes of their `split`."""
        short = [size if size and n % size else None for n, size in self._axes]
        pairs = zip(self.sizes, short, strict=True)
        whole = Grouping(self.shape, tuple(None if own else size for size, own in pairs))
        for axis in whole._new_axes:
            short.insert(axis, None)
        return whole, tuple(short)

    def within(self, axis: int) -> int:
        """The axis of the split array that runs within the groups of `axis`."""
        return axis + sum(map(bool, self.sizes[: axis + 1]))

    @property
    def _axes(self) -> list[tuple[int, int | None]]:
        return list(zip(self.shape, self.sizes, strict=True))

    @property
    def _new_axes(self) -> list[int]:
        return [self.within(axis) for axis, size in enumerate(self.sizes) if size]

    @property
    def _filled(self) -> tuple[int, ...]:
        return tuple(count(n, size) * size if size else n for n, size in self._axes)

    def split(self, x: Array) -> Array:
        """`x` in groups. A short one is filled with its last element, which moves no extreme."""
        for axis, (n, filled) in enumerate(zip(self.shape, self._filled, strict=True)):
            if filled != n:
                last = lax.slice_in_dim(x, n - 1, n, axis=axis)
                shape = (*x.shape[:axis], filled - n, *x.shape[axis + 1 :])
                x = lax.concatenate([x, jnp.broadcast_to(last, shape)], axis)
        # On an explicit mesh, JAX splits and joins only one axis at a time.
        for axis, size in reversed(list(enumerate(self.sizes))):
            if size:
                x = x.reshape(*x.shape[:axis], x.shape[axis] // size, size, *x.shape[axis + 1 :])
        return x

    def weights(self, given: Array | None) -> Array | None:
        """Weights that broadcast to `shape`, or None for ones, to go with a `split` array.

        What fills a short group has weight 0.
        """
        if given is None and self._filled == self.shape:
            return None
        x = jnp.ones((1,) * len(self.shape), jnp.float32) if given is None else given
        for axis, (n, filled) in enumerate(zip(self.shape, self._filled, strict=True)):
            if filled != n:
                x = jnp.broadcast_to(x, (*x.shape[:axis], n, *x.shape[axis + 1 :]))
                x = jnp.pad(x, [(0, filled - n if own == axis else 0) for own in range(x.ndim)])
        whole = [axis for axis, size in enumerate(self.sizes) if size and x.shape[axis] == 1]
        sizes = tuple(None if axis in whole else size for axis, size in enumerate(self.sizes))
        return lax.expand_dims(Grouping(x.shape, sizes).split(x), list(map(self.within, whole)))

    def join(self, x: Array) -> Array:
        """What was `split`, in its own shape again."""
        for axis in reversed(self._new_axes):
            x = lax.collapse(x, axis - 1, axis + 1)
        for axis, (n, filled) in enumerate(zip(self.shape, self._filled, strict=True)):
            x = x if filled == n else lax.slice_in_dim(x, 0, n, axis=axis)
        return x

    def beside(self, parameter: Any) -> Any:
        """A parameter with a number for each group, or None, to broadcast against a split array."""
        return None if parameter is None else lax.expand_dims(parameter, self._new_axes)

    def spread(self, parameter: Array) -> Array:
        """Such a parameter with a number for each element. XLA makes those as it needs them."""
        for axis, (n, size) in enumerate(self._axes):
            if size and parameter.ndim and parameter.shape[axis] > 1:
                parameter = stretch(parameter, axis, size, n)
        return parameter

    def apart(self, parameter: Array) -> Array:
        """The opposite of `beside`."""
        return lax.squeeze(parameter, self._new_axes)
