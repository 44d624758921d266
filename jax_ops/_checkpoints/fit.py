"""Whether the tensors of a weight have the names, dtypes and shapes of a storage."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jax_ops._checkpoints.files import NAME, Tensor
from jax_ops._checkpoints.schemes import Storage
from jax_ops._errors import ArgumentError
from jax_ops._kernels.formats import E8M0, FLOAT32
from jax_ops._kernels.xla.groups import count
from jax_ops._ops.arguments import FLOATS

BYTE, INT8, WORD, _LONG = map(np.dtype, (np.uint8, np.int8, np.int32, np.int64))
Shape = tuple[int, ...]


class Misfit(ArgumentError):
    """A weight's tensors are not those of a storage."""


class Weight(NamedTuple):
    """The tensors of a weight, by what their names add to its own: "", "_scale" and so on."""

    storage: Storage
    shape: Shape
    block: Shape
    tensors: Mapping[str, Tensor]

    @property
    def scales(self) -> Shape:
        return tuple(map(count, self.shape, self.block))

    @property
    def bits(self) -> int:
        return jax.dtypes.itemsize_bits(self.storage.form.codes)


class _Parts:
    """The tensors of a weight, and those of them that a storage has a use for."""

    def __init__(self, name: str, storage: Storage, tensors: Mapping[str, Tensor]) -> None:
        self.name, self.storage, self.tensors = name, storage, tensors
        self.taken: dict[str, Tensor] = {}

    def take(self, part: str, dtypes: Sequence[np.dtype], *shapes: Shape) -> Tensor:
        """A tensor of one of these shapes, or else a matrix or a stack of them."""
        form, x = self.storage.form, self.tensors.get(part)
        wanted = f"{' or '.join(map(str, dtypes))} {list(shapes[0]) if shapes else '[N, K]'}"
        if x is None:
            raise Misfit(f"{NAME}: {self.name}{part} is missing, which {form} has as {wanted}.")
        fits = _trimmed(x.shape) in map(_trimmed, shapes) if shapes else len(x.shape) in (2, 3)
        if x.dtype not in dtypes or not fits:
            raise Misfit(
                f"{NAME}: {x.name} is {x.dtype} {list(x.shape)}, but by config.json it is stored "
                f"as {form} in blocks of {self.storage.block}, which needs {wanted}."
            )
        self.taken[part] = x
        return x


def _trimmed(shape: Shape) -> Shape:
    """A scale for each row may be [N] or [N, 1], and a single one [], [1] or [1, 1]."""
    return _trimmed(shape[:-1]) if shape[-1:] == (1,) else shape


def projections(name: str, shape: Shape) -> int:
    """Stacked experts may join two projections by their rows, each quantised by itself."""
    return 2 if len(shape) == 3 and "gate_up_proj" in name and shape[1] % 2 == 0 else 1


def fit(name: str, storage: Storage, tensors: Mapping[str, Tensor]) -> Weight:
    """The weight that these tensors are, or raise `Misfit`."""
    form, parts = storage.form, _Parts(name, storage, tensors)
    *stack, rows, columns = shape = _shape(parts)
    pieces = projections(name, shape)
    wholes = (*stack, 1, 1), (*stack, pieces, 1), (1,)
    dtypes = {FLOAT32: FLOATS[:3], E8M0: (BYTE, E8M0)}.get(form.scale, (form.scale,))
    if storage.block == (None, None):
        counts = (*parts.take("_scale", dtypes, *wholes).shape, 1, 1, 1)
        block = tuple(max(n // max(own, 1), 1) for n, own in zip(shape, counts, strict=False))
    else:
        block = (1,) * len(stack) + storage.block_in(rows, columns)
    weight = Weight(storage, shape, block, parts.taken)
    parts.take("_scale", dtypes, weight.scales)
    if form.has_two_levels:
        parts.take("_global_scale", (FLOAT32,), *wholes)
    shared_rows = max(storage.block[0] or 1, _take_offset(parts, weight))
    if pieces > 1 and rows // pieces % shared_rows:
        raise Misfit(
            f"{NAME}: {name} joins two projections of {rows // pieces} rows, and the files do not "
            f"say whether its blocks of {shared_rows} rows start anew in the second."
        )
    for part, x in tensors.items():
        # Older versions save the zeros of a symmetric scheme.
        if part not in parts.taken and (part != "_zero_point" or x.read().any()):
            raise Misfit(f"{NAME}: {x.name} is no part of a symmetric or plain {form} weight.")
    return weight


def _shape(parts: _Parts) -> Shape:
    form = parts.storage.form
    if not parts.storage.is_packed:
        return parts.take("", (INT8 if form.is_integer else form.codes,)).shape
    *stack, rows, words = parts.take("_packed", (WORD if form.is_integer else BYTE,)).shape
    if not form.is_integer:
        return (*stack, rows, 2 * words)
    # Stacking experts stacks their [N, K] too, and joining projections joins them.
    stated = parts.take("_shape", (_LONG, WORD), (2 + len(stack),), (*stack, 2), (*stack, 4)).read()
    shapes = stated.reshape(-1, stated.size if stated.shape == (3,) else 2)
    if len(np.unique(shapes, axis=0)) != 1:
        raise Misfit(f"{NAME}: {parts.name}_shape must hold one shape, but is {stated.tolist()}.")
    rows, columns = shapes[0, -2:].tolist()
    rows *= 2 if stated.shape[-1] == 4 else 1
    words = count(columns, 32 // jax.dtypes.itemsize_bits(form.codes))
    parts.take("_packed", (WORD,), (*stack, rows, words))
    return (*stack, rows, columns)


def _take_offset(parts: _Parts, weight: Weight) -> int:
    """Take the zero points, and return how many rows of them share a stored number."""
    storage, stored = weight.storage, parts.tensors.get("_zero_point")
    # Older versions leave out zero points that are all zero, as a single one may well be.
    if not storage.has_offset or (stored is None and storage.block == (None, None)):
        return 1
    # Versions before 0.9.4 do not pack them, and 0.4 has them in int64.
    is_packed = storage.is_packed and storage.form.is_integer and storage.block[0] == 1
    if not is_packed or (stored is not None and stored.dtype != WORD):
        dtypes = (INT8, _LONG) if storage.form.is_integer else (INT8, storage.form.codes)
        parts.take("_zero_point", dtypes, weight.scales)
        return 1
    (*stack, rows, groups), per_word = weight.scales, 32 // weight.bits
    parts.take("_zero_point", (WORD,), (*stack, count(rows, per_word), groups))
    return per_word
