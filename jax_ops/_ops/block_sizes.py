"""The block sizes of a `QuantizedArray`: inferred from its shapes, or else stated in its pytree.

A stated size is a key such as "128 in 192", in a dict of its own. It names its axis by length
and not by position, so it holds when vmap or scan add and remove other axes. And it is a part of
the tree's structure, so a checkpoint stores it beside the arrays.

Two axes are *twins* if their lengths and their numbers of groups are equal, but not their sizes.
No shape would show that `jax.tree.map(jnp.transpose, q)` has swapped them, so their key has a leaf,
the *marker*. It has the shape of the scale, but is twice as long on the twin with the second
smallest size, and so on. Version 0.2 stored none, and then twins have the order of the key.
"""

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._errors import ArgumentError, ShapeError
from jax_ops._kernels.xla.groups import count
from jax_ops._ops import arguments
from jax_ops._ops.scheme import as_size

Shape = tuple[int, ...]
Stated = Mapping[str, Any] | None
_NAME = "QuantizedArray"


def _is_grouped(length: int, groups: int) -> bool:
    return groups not in (0, 1, length)


def _inferred(length: int, groups: int) -> int | None:
    if groups == length:
        return 1
    return length // groups if groups and not length % groups else None


def stated(values: Any, scale: Any, group_size: Any, operator: str = _NAME) -> Stated:
    """What must be stored of the constructor's `group_size`. None for blocks that are equal."""
    if group_size is None:
        return None
    if isinstance(group_size, Mapping):  # as a checkpoint or a pickle gives it back
        return _with_marker(values, scale, group_size)
    shape, counts = np.shape(values), np.shape(scale)
    if not shape and not hasattr(values, "shape"):
        raise ArgumentError(
            f"{operator}: group_size needs values and a scale that have shapes, but got "
            f"{type(values).__name__}. For axes or shardings, jax.tree.map over the array."
        )
    if arguments.is_several(group_size):
        sizes = list(group_size)
    else:
        size = as_size(operator, group_size)
        axes = zip(shape, counts, strict=False)
        sizes = [size if _is_grouped(*axis) else None for axis in axes]
        if size not in sizes and not any(n <= size for n in shape) and size != 1:
            sizes = [size] * len(shape)  # no axis has such groups
    if not len(shape) == len(counts) == len(sizes):
        raise ShapeError(
            f"{operator}: values have shape {shape}, the scale {counts} and group_size is "
            f"{group_size}, but each needs one length for each axis."
        )
    grouped = {}
    for axis, (length, groups, given) in enumerate(zip(shape, counts, sizes, strict=True)):
        if given is None and _is_grouped(length, groups):
            given = _inferred(length, groups)
        is_plain = given in (1, length) and _inferred(length, groups) == given
        if given is None or is_plain or length == 0:
            continue
        size = as_size(operator, given)
        if count(length, size) != groups:
            raise ShapeError(
                f"{operator}: {length} values in groups of {size} need {count(length, size)} "
                f"scales, but the scale has shape {counts} and the values {shape}."
            )
        if _is_grouped(length, groups):
            grouped[axis] = size, length
    short = {length for size, length in grouped.values() if length % size}
    text = ", ".join(f"{size} in {length}" for size, length in grouped.values() if length in short)
    return {text: _marker(scale, grouped)} if text else None


def _with_marker(values: Any, scale: Any, known: Mapping[str, Any]) -> Stated:
    if jax.tree.leaves(known) or not (hasattr(values, "shape") and hasattr(scale, "shape")):
        return known
    try:
        return stated(values, scale, resolve(_NAME, values.shape, scale.shape, known))
    except ShapeError:  # a pytree may hold any arrays, until it is used
        return known


def _listed(known: Stated) -> list[tuple[int, int]]:
    """Each size, and the length of its axis."""
    return [(int(a), int(b)) for a, b in re.findall(r"(\d+) in (\d+)", " ".join(known or ()))]


def _twins(listed: Iterable[tuple[int, int]], length: int, groups: int) -> list[int]:
    """The distinct sizes that cut this length into so many groups, from the smallest."""
    return sorted({size for size, own in listed if own == length and count(own, size) == groups})


def _marker(scale: Any, grouped: Mapping[int, tuple[int, int]]) -> Any:
    shape = list(np.shape(scale))
    for axis, (size, length) in grouped.items():
        shape[axis] *= 1 + _twins(grouped.values(), length, shape[axis]).index(size)
    return None if tuple(shape) == np.shape(scale) else filled_like(scale, False, tuple(shape))


def filled_like(scale: Any, value: Any, shape: Shape) -> Any:
    """One `value` in a `shape` whose leading axes lie on an explicit mesh as the scale's do."""
    if isinstance(scale, jax.ShapeDtypeStruct):
        return scale.update(shape=shape, dtype=jnp.result_type(value))
    if not isinstance(scale, jax.Array) and not isinstance(value, jax.Array):
        return np.full(shape, value)
    return _on_the_mesh_of(scale, value, shape)


@functools.partial(jax.jit, static_argnums=2, keep_unused=True)
def _on_the_mesh_of(scale: jax.Array, value: jax.Array, shape: Shape) -> jax.Array:
    """Outside `jax.set_mesh`, only an operand tells JAX the devices."""
    own = jax.typeof(scale).sharding
    spec = jax.P(*(None if n == 1 else entry for entry, n in zip(own.spec, shape, strict=True)))
    sharding = own.update(spec=spec) if own.mesh.explicit_axes else None
    return jnp.broadcast_to(value, shape, out_sharding=sharding)


def of_grouped_axes(shape: Shape, counts: Shape, sizes: Sequence[int]) -> list[int | None]:
    """A `group_size` from the sizes of only those axes that have several groups of several."""
    remaining = iter(sizes)
    return [next(remaining) if _is_grouped(*a) else None for a in zip(shape, counts, strict=True)]


def resolve(operator: str, shape: Shape, counts: Shape, known: Stated) -> Shape:
    """The length of a block on each axis, for values and a scale of these shapes."""
    listed = _listed(known)
    pending = list(listed)
    marker = getattr(next(iter((known or {}).values()), None), "shape", ())
    sizes = []
    for axis, (length, groups) in enumerate(zip(shape, counts, strict=False)):
        size = _inferred(length, groups)
        if _is_grouped(length, groups) and any(own == length for _, own in listed):
            fitting = _twins(listed, length, groups)
            if marker:
                rank = marker[axis] // groups if len(marker) == len(counts) else 0
                fitting = fitting[rank - 1 : rank]
            size = next((n for n, own in pending if own == length and n in fitting), None)
            if size:
                pending.remove((size, length))
        sizes.append(size)
    if known and (pending or None in sizes):
        raise ShapeError(
            f"{operator}: the array was made with groups of {', '.join(known)}, which values of "
            f"shape {shape} and a scale of shape {counts} do not have. Index or transpose the "
            "QuantizedArray itself, and shard it along axes whose groups are equal."
        )
    if len(shape) != len(counts) or None in sizes:
        raise ShapeError(
            f"{operator}: a scale of shape {counts} does not fit values of shape {shape}. It must "
            "have the same rank, and lengths that divide theirs. If the last group is short, "
            "pass group_size to QuantizedArray."
        )
    return tuple(size for size in sizes if size is not None)
