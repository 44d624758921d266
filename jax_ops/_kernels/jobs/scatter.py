"""The job behind `QuantizedArray.at`, for one of its arrays.

XLA:CPU converts the whole of an array of 4 bits, of fp8 or of bfloat16 to update a part of it. One
token then costs 40 to 140 ms in a cache of 16 million codes.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.interpreters import ad

from jax_ops._kernels.cpu import scatter as generated
from jax_ops._kernels.cpu.llvm import host
from jax_ops._kernels.dispatch.job import Kernel, Place, shift_axes, traced_types


def _on_shard(job: "Scatter", place: Place, x: Array, positions: Sequence[Array]) -> list[Array]:
    """Counted from the start of this device's shard, which so drops those of the others."""
    pairs = zip(job.axes, positions, strict=True)
    return [
        at - lax.axis_index(names) * x.shape[axis] if (names := place.splitting([axis])) else at
        for axis, at in pairs
    ]


def _natively(job: "Scatter", place: Place, x: Array, new: Array, *positions: Array) -> list[Array]:
    return [generated.run(job.axes, x, new, *_on_shard(job, place, x, positions))]


def _with_xla(job: "Scatter", place: Place, x: Array, new: Array, *positions: Array) -> list[Array]:
    return job.definition(x, new, *_on_shard(job, place, x, positions))


def _refusal(_job: "Scatter", place: Place, x: Array, new: Array, *_: Array) -> str | None:
    is_known = all(isinstance(n, int) for n in (*x.shape, *new.shape))
    return host.obstacle(place) or (None if is_known and new.size else "there is nothing to write")


@dataclasses.dataclass(frozen=True)
class Scatter:
    """Write new elements into `x`, at a position on each of the `axes`.

    The first axis counts the writes, and in `x` has length 1. On the `axes` the other operands have
    length 1. The positions are int32 and broadcast against the new elements. No two writes have the
    same ones, and a write is dropped if one is negative or too large.
    """

    axes: tuple[int, ...]

    name = "QuantizedArray.at"
    composite = False
    cut_axes = (0,)
    ignores_repeats = True
    kernels = (Kernel("native", "native", _natively, _refusal), Kernel("xla", "xla", _with_xla))

    def reduced_axes(self, ndim: int) -> tuple[int, ...]:
        return ()

    def definition(self, *operands: Array) -> list[Array]:
        x, new, *positions = operands
        stacked = jnp.stack(jnp.broadcast_arrays(*positions), -1)
        batch = [axis for axis in range(1, x.ndim) if stacked.shape[axis] != 1]
        windows = [axis for axis in range(1, x.ndim) if axis not in (*batch, *self.axes)]
        numbers = lax.ScatterDimensionNumbers(
            update_window_dims=tuple(a - sum(b < a for b in self.axes) for a in windows),
            inserted_window_dims=tuple(axis - 1 for axis in self.axes),
            scatter_dims_to_operand_dims=tuple(axis - 1 for axis in self.axes),
            operand_batching_dims=tuple(axis - 1 for axis in batch),
            scatter_indices_batching_dims=tuple(range(1, 1 + len(batch))),
        )
        stacked, new = lax.squeeze(stacked, (*windows, *self.axes)), lax.squeeze(new, self.axes)
        return [lax.scatter(x[0], stacked, new, numbers, unique_indices=True, mode="drop")[None]]

    def result_types(self, *operands: ShapedArray) -> list[ShapedArray]:
        """That of `x`, which varies over the mesh axes that any operand varies over."""

        def stand_in(x: Array, *others: Array) -> list[Array]:
            return [jnp.where(jnp.stack([(own == own).all() for own in others]).all(), x, x)]

        return traced_types(stand_in, *operands)

    def batched(
        self, operands: Sequence[Array], axes: Sequence[Any]
    ) -> tuple["Scatter", Sequence[Array], int]:
        moved = [
            x[:, None] if axis is None else jnp.moveaxis(x, axis, 1)
            for x, axis in zip(operands, axes, strict=True)
        ]
        size = next(x.shape[1] for x, axis in zip(moved, axes, strict=True) if axis is not None)
        moved[:2] = (jnp.broadcast_to(x, (len(x), size, *x.shape[2:])) for x in moved[:2])
        return Scatter(shift_axes(self.axes, 1)), moved, 1

    def tangents(
        self, operands: Sequence[Array], tangents: Sequence[Array], results: Sequence[Array]
    ) -> list[Array]:
        return self.definition(*map(ad.instantiate_zeros, tangents[:2]), *operands[2:])
