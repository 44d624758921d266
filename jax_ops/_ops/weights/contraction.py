"""Any `dot_general` of floats and a view, as a stack of quantised matmuls."""

import functools
import itertools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._kernels.dispatch.automatic import as_typed
from jax_ops._kernels.xla.rounding import convert
from jax_ops._ops import dynamic, matmul
from jax_ops._ops.quantized_array import transposed
from jax_ops._ops.weights.meshes import automatically
from jax_ops._ops.weights.regroup import reshaped
from jax_ops._ops.weights.view import NAME, Dim, View, in_memory_order, positions, rearranged
from jax_ops._record import admit

# A stack of matrices with a shorter side than this is slower than one copy of their codes.
_SHORTEST = 32
# For so few rows, multiplying by so many times the columns that are wanted beats copying those.
_FEW_ROWS, _MOST_EXCESS = 32, 8
Labels = list[Hashable]


class Axes(NamedTuple):
    """The contracted and the batch axes of the weights and of `x`, and whether they are first."""

    contracted: tuple[int, ...]
    batch: tuple[int, ...]
    x_contracted: tuple[int, ...]
    x_batch: tuple[int, ...]
    is_first: bool

    @classmethod
    def of(cls, numbers: Any, side: int) -> "Axes":
        contracted, batch = ([tuple(map(int, axes)) for axes in own] for own in numbers)
        return cls(contracted[side], batch[side], contracted[1 - side], batch[1 - side], not side)

    def free(self, view: View) -> list[int]:
        return [i for i in range(len(view.shape)) if i not in (*self.contracted, *self.batch)]

    def roles(self, view: View) -> dict[Hashable, str]:
        """Whether each label of the view is a part of K, of N or of the batch."""
        own = dict.fromkeys(self.contracted, "K") | dict.fromkeys(self.batch, "batch")
        return {label: own.get(i, "N") for i, labels in enumerate(view.labels) for label in labels}


def obstacle(view: View, axes: Axes) -> str | None:
    if math.prod(view.shape[axis] for axis in axes.contracted) == 1:
        return "a product that sums along none of its axes"
    if math.prod(view.shape[axis] for axis in axes.free(view)) == 1:
        return "a product in which it is a vector"
    if view.fill not in (None, "nan"):
        return f"a product after a lookup that fills with {view.fill}"
    return None


def as_rows(view: View, x: Array, axes: Axes, stack: Labels, depth: Labels) -> tuple[Array, Labels]:
    """`x` as [*stack, *rows, K], where K runs through `depth`, and the labels of its rows."""
    pairs = zip((*axes.x_contracted, *axes.x_batch), (*axes.contracted, *axes.batch), strict=True)
    shared = {own: view.labels[theirs] for own, theirs in pairs}
    rows: Labels = [("x", axis) for axis in range(x.ndim) if axis not in shared]
    old = [label for axis in range(x.ndim) for label in shared.get(axis, [("x", axis)])]
    new = [*([label] for label in (*stack, *rows)), depth]
    return rearranged(x, old, new, _lengths(view, x)), rows


def _lengths(view: View, x: Array) -> dict[Hashable, int]:
    return view.lengths | {("x", axis): n for axis, n in enumerate(x.shape)}


def _matrices(view: View, roles: dict[Hashable, str]) -> tuple[list[Dim], list[Dim], list[Dim]]:
    """The dims of the stack, and of the two axes of a matrix. If possible they keep their order."""
    dims = view.dims
    runs = [list(run) for _, run in itertools.groupby(dims, roles.get)]
    if {roles[run[0]] for run in runs[-2:]} == {"K", "N"}:
        stack = [dim for run in runs[:-2] for dim in run]
        shortest = min(math.prod(dim.length for dim in run) for run in runs[-2:])
        if shortest >= _SHORTEST or all(roles[dim] == "batch" for dim in stack):
            return stack, runs[-2], runs[-1]
    is_deep = next((roles[d] == "K" for d in reversed(dims) if roles[d] != "batch"), True)
    order = ("batch", "N", "K") if is_deep else ("batch", "K", "N")
    stack, outer, inner = ([dim for dim in dims if roles[dim] == role] for role in order)
    return stack, outer, inner


def _is_read_in_place(view: View, x: Array, axes: Axes, devices: int) -> bool:
    """Whether the kernel can pick whole matrices. It would gather experts that are sharded."""
    roles = axes.roles(view)
    stack, outer, inner = _matrices(view, roles)
    dims = [*view.picked, *stack, *outer, *inner]
    if (
        not (outer and inner)
        or dims != in_memory_order(dims)
        or (devices > 1 and view.is_looked_up)
    ):
        return False
    cut = [dim for dim in (*outer, *inner) if not dim.is_whole]
    shared = (*axes.x_contracted, *axes.x_batch)
    rows = math.prod(n for axis, n in enumerate(x.shape) if axis not in shared)
    is_few = not jax.export.is_symbolic_dim(rows) and rows <= _FEW_ROWS
    excess = math.prod(dim.length / len(dim.kept) for dim in cut)
    return not cut or (is_few and excess <= _MOST_EXCESS and all(roles[d] == "N" for d in cut))


def _product(view: View, x: Array, axes: Axes, activations: str, devices: int) -> Array:
    """In float32, with the elements of the result in their order."""
    is_picking = view.is_indexed
    if is_picking and not _is_read_in_place(view, x, axes, devices):
        view, is_picking = view.taken(), False
    roles, lengths = axes.roles(view), _lengths(view, x)
    dims, outer, inner = _matrices(view, roles)
    is_transposed = roles[inner[0]] == "K"
    columns, depth = (outer, inner) if is_transposed else (inner, outer)
    stack: Labels = [*view.picking_axes, *dims]
    rows, of_rows = as_rows(view, x, axes, stack, list(depth))

    matrix = [math.prod(dim.length for dim in run) for run in (outer, inner)]
    array, picks, ones = view.array, None, [1] * len(of_rows)
    if is_picking:
        picks = view.picking(()).picks if view.picks is None else view.picks
        shape = [picks.shape[axis] for axis in view.picking_axes]
        picks = picks.reshape(-1, 1) * math.prod(d.length for d in dims) + positions(dims)[None]
        picks = jnp.maximum(picks, 0).reshape(*shape, *(len(d.kept) for d in dims), *ones, 1)
        rows = jnp.expand_dims(rows, -2)
        array = reshaped(array, [math.prod(array.shape) // math.prod(matrix), *matrix])
    else:
        order = [view.dims.index(dim) for dim in (*dims, *outer, *inner)]
        if order != sorted(order):
            array = transposed(NAME, reshaped(array, [dim.length for dim in view.dims]), order)
        array = reshaped(array, [*(dim.length for dim in dims), *ones, *matrix])

    is_summed = not matmul.scales_each_term(array, -1 if is_transposed else -2)
    scheme = matmul.scheme_of_rows(rows, array, activations, is_transposed) if is_summed else None
    if scheme:
        dynamic.admit_scheme(rows, scheme)
    admit("quantized_matmul", rows, array.values, dtype=x.dtype, transposed=is_transposed)
    result = matmul.multiply(rows, array, picks, scheme, is_transposed, None)
    result = result.squeeze(-2) if is_picking else result
    result = result.reshape(*result.shape[:-1], *(dim.length for dim in columns))
    result = result[..., *(dim.part for dim in columns)]

    result = jnp.broadcast_to(result, [lengths[label] for label in (*stack, *of_rows, *columns)])
    result = result.sum([i for i, label in enumerate(stack) if roles[label] == "K"])
    old = [*(label for label in stack if roles[label] != "K"), *of_rows, *columns]
    own = [view.labels[axis] for axis in axes.free(view)]
    theirs: list[Sequence[Hashable]] = [[label] for label in of_rows]
    free = [*own, *theirs] if axes.is_first else [*theirs, *own]
    return rearranged(result, old, [*(view.labels[axis] for axis in axes.batch), *free], lengths)


def _meets_hole(view: View, axes: Axes, rank: int) -> Array:
    """Whether each element of the result has a term that was picked out of range."""
    free = axes.free(view)
    holes = (view.picks < 0).transpose([*axes.batch, *free, *axes.contracted])
    holes = holes.any(range(len(axes.batch) + len(free), holes.ndim))
    first = holes.ndim if axes.is_first else len(axes.batch)
    return jnp.expand_dims(holes, range(first, first + rank - holes.ndim))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def contract(view: View, x: Array, axes: Axes, aval: Any, activations: str) -> Array:
    """The product, which has the type `aval`."""
    devices = aval.sharding.mesh.size

    def multiply(view: View, x: Array) -> Array:
        result = _product(view, x, axes, activations, devices)
        if view.fill:
            result *= jnp.where(_meets_hole(view, axes, result.ndim), np.float32(np.nan), 1)
        return convert(result, aval.dtype)

    return as_typed(automatically(aval, multiply, view, x), aval)
