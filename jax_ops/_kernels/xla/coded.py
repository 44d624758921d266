"""An operand of a matmul: codes, and their parameters for each block."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jax_ops._kernels.formats import FLOAT32
from jax_ops._kernels.xla.quantize import dequantize, whole_scale


def stretch(parameter: Array, axis: int, times: int, length: int) -> Array:
    """Each element so many `times`, up to this `length`."""
    stretched = parameter if times == 1 else jnp.repeat(parameter, times, axis)
    if stretched.shape[axis] == length:
        return stretched
    return lax.slice_in_dim(stretched, 0, length, axis=axis)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Coded:
    """The fields of a `QuantizedArray`, or float32 `values` alone.

    `blocks` has the length of a block on each axis. It is read from the end, as vmap takes axes off
    the front.
    """

    values: Array
    scale: Any
    offset: Any
    divisor: Any
    blocks: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    def block(self, axis: int) -> int:
        return self.blocks[axis % self.values.ndim - self.values.ndim]

    def along(self, axis: int, block: int, change: Callable[[Array], Array]) -> "Coded":
        """With another `block` on an axis, and a `change` of the parameters that vary along it."""
        scale, offset, divisor = jax.tree.map(
            lambda p: p if p.shape[axis] == 1 else change(p),
            (self.scale, self.offset, self.divisor),
        )
        blocks = list(self.blocks)
        blocks[axis % self.values.ndim - self.values.ndim] = block
        return Coded(self.values, scale, offset, divisor, tuple(blocks))

    def spread(self, axes: Iterable[int]) -> "Coded":
        """With parameters that broadcast against the values along these axes."""
        coded = self
        for axis in axes:
            times, length = self.block(axis), self.values.shape[axis]
            change = functools.partial(stretch, axis=axis, times=times, length=length)
            coded = coded.along(axis, 1, change)
        return coded

    def stacked(self) -> "Coded":
        """With parameters for each matrix of the stack."""
        stack = self.values.shape[:-2]
        spread = self.spread(range(len(stack)))
        return jax.tree.map(lambda p: jnp.broadcast_to(p, (*stack, *p.shape[-2:])), spread)

    def picked(self, picks: Array | None) -> "Coded":
        """The matrices at these positions along the third axis from the end, or else all."""
        if picks is None:
            return self
        take = functools.partial(jnp.take_along_axis, indices=picks, axis=-3, mode="clip")
        return jax.tree.map(take, self.stacked())

    def with_whole_scale(self) -> "Coded":
        return dataclasses.replace(self, scale=whole_scale(self.scale, self.divisor), divisor=None)

    def dequantized(self) -> Array:
        whole = self.with_whole_scale().spread(range(self.values.ndim))
        return dequantize(whole.values, whole.scale, whole.offset, FLOAT32)

    def with_axis(self, axis: int) -> "Coded":
        """With a new axis of length 1, which is `axis` of the result."""
        at = axis % (self.values.ndim + 1)
        expanded = jax.tree.map(lambda array: jnp.expand_dims(array, at), self)
        return dataclasses.replace(expanded, blocks=(*self.blocks[:at], 1, *self.blocks[at:]))

    def without_axis(self, axis: int) -> "Coded":
        blocks = list(self.blocks)
        del blocks[axis % self.values.ndim - self.values.ndim]
        squeezed = jax.tree.map(lambda array: jnp.squeeze(array, axis), self)
        return dataclasses.replace(squeezed, blocks=tuple(blocks))

    @property
    def mT(self) -> "Coded":
        swapped = jax.tree.map(jnp.matrix_transpose, self)
        return dataclasses.replace(swapped, blocks=(*self.blocks[:-2], *self.blocks[:-3:-1]))
