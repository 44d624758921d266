"""The second moments of what each matrix multiplies, from one run of the model."""

import functools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.experimental import io_callback

from jax_ops._kernels import compat
from jax_ops._kernels.dispatch.automatic import as_typed
from jax_ops._kernels.formats import FLOAT32
from jax_ops._ops.weights import contraction, meshes
from jax_ops._ops.weights.contraction import Axes
from jax_ops._ops.weights.survey import origins
from jax_ops._ops.weights.view import Dim, View
from jax_ops._ops.weights.walk import Walk


@dataclass
class Moments:
    """For a leaf of this shape, `x.T @ x` of each matrix that was used, by place in the `stack`.

    The columns of `x` run through the `contracted` axes.
    """

    shape: tuple[int, ...]
    contracted: tuple[int, ...]
    stack: tuple[int, ...]
    sums: dict[tuple[int, ...], np.ndarray] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)

    @property
    def depth(self) -> int:
        return math.prod(self.shape[axis] for axis in self.contracted)

    def add(self, starts: np.ndarray, rows: np.ndarray) -> None:
        """`rows` has a matrix for each of `starts`: a weight that it met, unless negative."""
        starts, _ = np.broadcast_arrays(starts, rows[..., 0, 0])
        rows = np.broadcast_to(rows, (*starts.shape, *rows.shape[-2:]))
        for start in np.unique(starts[starts >= 0]):
            index = np.unravel_index(start, self.shape)
            x = rows[starts == start].reshape(-1, self.depth)
            place, square = tuple(int(index[axis]) for axis in self.stack), x.T @ x
            with self.lock:
                self.sums[place] = square + self.sums.get(place, 0)


def _starts(picked: Sequence[Dim], batch: Sequence[Dim], picks: np.ndarray) -> np.ndarray:
    """Where in the leaf each matrix lies, with an axis for each of the `batch` after the picks'."""
    starts, rest = np.zeros(picks.shape, np.int64), picks.astype(np.int64)
    for dim in reversed(picked):
        rest, position = np.divmod(rest, dim.length)
        starts += position * dim.stride
    starts = np.where(picks < 0, np.iinfo(np.int64).min, starts)
    for dim in batch:
        starts = np.add.outer(starts, np.array(dim.kept) * dim.stride)
    return starts


@dataclass(frozen=True, eq=False)
class _Calibration(Walk):
    moments: Mapping[int | None, Moments]
    seen: Callable[[int | None], None]
    watches = True

    def multiply(self, view: View, x: Array, axes: Axes, aval: Any) -> Array:
        own, roles = self.moments.get(view.leaf), axes.roles(view)
        depth = [dim for dim in view.dims if roles[dim] == "K"]
        is_whole = own and math.prod(len(dim.kept) for dim in depth) == own.depth
        is_placed = own and origins(view, axes.contracted) == own.contracted and not view.is_copied
        if own and is_whole and is_placed:
            # The product waits for the host, or XLA might keep every input until the end.
            show = functools.partial(self._show, own, axes, depth)
            x = as_typed(meshes.automatically(aval, show, view, x), jax.typeof(x))
        return super().multiply(view, x, axes, aval)

    def _show(self, own: Moments, axes: Axes, depth: list[Dim], view: View, x: Array) -> Array:
        roles, picked, leaf = axes.roles(view), view.picked, view.leaf
        batch = [dim for dim in view.dims if roles[dim] == "batch"]
        stack: list[Any] = [*view.picking_axes, *batch]
        rows, _ = contraction.as_rows(view, x.astype(FLOAT32), axes, stack, list(depth))
        picks = view.picking(()).picks.reshape([view.shape[axis] for axis in view.picking_axes])

        def on_the_host(picks: Array, rows: Array) -> np.ndarray:
            own.add(_starts(picked, batch, np.asarray(picks)), np.asarray(rows))
            self.seen(leaf)
            return np.zeros((), x.dtype)

        rows = rows.reshape(*rows.shape[: len(stack)], -1, own.depth)
        return x + io_callback(on_the_host, jax.ShapeDtypeStruct((), x.dtype), picks, rows)


def calibrate(
    jaxpr: Any,
    operands: Sequence[Any],
    moments: Mapping[int | None, Moments],
    seen: Callable[[int | None], None],
) -> None:
    """Run a closed jaxpr, and add to the `moments` of the leaves that its views number."""
    inner, constants = compat.without_constants(jaxpr)

    @jax.jit
    def run(*arguments: Any) -> Array:
        _Calibration("float", moments, seen).run(inner, arguments)
        return jax.numpy.zeros(())

    run(*constants, *operands).block_until_ready()
    jax.effects_barrier()
