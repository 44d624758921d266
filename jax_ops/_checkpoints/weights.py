"""The tensors of one module as a `QuantizedArray`."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

import jax
import numpy as np
from jax import Array, lax

from jax_ops._checkpoints.config import Storage
from jax_ops._checkpoints.files import NAME, Tensor
from jax_ops._errors import ArgumentError
from jax_ops._kernels.formats import E8M0, FLOAT32
from jax_ops._ops.arguments import FLOATS
from jax_ops._ops.groups import count
from jax_ops._ops.quantized_array import QuantizedArray

_BYTE, _INT8, _WORD = map(np.dtype, (np.uint8, np.int8, np.int32))


class Misfit(ArgumentError):
    """A module's tensors are not those of a storage."""


class Weight(NamedTuple):
    """The tensors of a weight of this `shape`, by the last parts of their names."""

    storage: Storage
    shape: tuple[int, int]
    tensors: Mapping[str, Tensor]

    @property
    def block(self) -> list[int]:
        return [size or max(n, 1) for size, n in zip(self.storage.block, self.shape, strict=True)]

    @property
    def scales(self) -> tuple[int, ...]:
        return tuple(map(count, self.shape, self.block))

    @property
    def bits(self) -> int:
        return jax.dtypes.itemsize_bits(self.storage.form.codes)

    @property
    def has_packed_offset(self) -> bool:
        return self.storage.is_packed and self.storage.block[0] == 1


def fit(module: str, storage: Storage, tensors: Mapping[str, Tensor]) -> Weight:
    """The weight that these tensors are, or raise `Misfit`."""
    form, taken = storage.form, {}

    def take(part: str, dtypes: tuple[np.dtype, ...], shape: tuple[int | None, ...]) -> Tensor:
        wanted = f"{' or '.join(map(str, dtypes))} {list(shape)}".replace("None", "any")
        if part not in tensors:
            raise Misfit(f"{NAME}: {module}.{part} is missing, which {form} has as {wanted}.")
        x = taken[part] = tensors[part]
        own = (1,) * len(shape) if x.shape in ((), (1,)) else x.shape
        fits = len(own) == len(shape) and all(
            n in (None, m) for n, m in zip(shape, own, strict=True)
        )
        if x.dtype not in dtypes or not fits:
            raise Misfit(
                f"{NAME}: {x.name} is {x.dtype} {list(x.shape)}, but by config.json it is stored "
                f"as {form} in blocks of {storage.block}, which needs {wanted}."
            )
        return x

    per_word = 32 // jax.dtypes.itemsize_bits(form.codes)
    if not storage.is_packed:
        rows, columns = take(
            "weight", (_INT8 if form.is_integer else form.codes,), (None, None)
        ).shape
    elif form.is_integer:
        rows, columns = take("weight_shape", (np.dtype(np.int64), _WORD), (2,)).read().tolist()
        take("weight_packed", (_WORD,), (rows, count(columns, per_word)))
    else:
        rows, pairs = take("weight_packed", (_BYTE,), (None, None)).shape
        columns = 2 * pairs
    weight = Weight(storage, (rows, columns), taken)
    scales = {FLOAT32: FLOATS[:3], E8M0: (_BYTE, E8M0)}.get(form.scale, (form.scale,))
    take("weight_scale", scales, weight.scales)
    if form.has_two_levels:
        take("weight_global_scale", (FLOAT32,), (1,))
    if storage.has_offset and weight.has_packed_offset:
        take("weight_zero_point", (_WORD,), (count(rows, per_word), weight.scales[1]))
    elif storage.has_offset:
        take("weight_zero_point", (_INT8,), weight.scales)
    for part, x in tensors.items():
        # Older versions save the zeros of a symmetric scheme.
        if part not in taken and (part != "weight_zero_point" or x.read().view(_BYTE).any()):
            raise Misfit(f"{NAME}: {x.name} is no part of a symmetric or plain {form} weight.")
    return weight


def load(weight: Weight) -> QuantizedArray:
    """Nothing is rounded: scales keep their dtype, and codes their width."""
    form, tensors = weight.storage.form, weight.tensors
    scale = tensors["weight_scale"].read().reshape(weight.scales)
    scale = scale.view(E8M0) if form.scale == E8M0 else scale
    divisor = tensors["weight_global_scale"].read().reshape(1, 1) if form.has_two_levels else None
    scale, offset, divisor = jax.device_put((scale, _offset(weight), divisor))
    return QuantizedArray(_codes(weight), scale, offset, group_size=weight.block, divisor=divisor)


def _codes(weight: Weight) -> Array:
    form = weight.storage.form
    if not weight.storage.is_packed:
        codes = weight.tensors["weight"].read()
        if (
            weight.bits < 8
            and codes.size
            and not form.low <= codes.min() <= codes.max() <= form.high
        ):
            raise ArgumentError(f"{NAME}: {weight.tensors['weight'].name} has codes beyond {form}.")
        return jax.device_put(codes.astype(form.codes, copy=False))
    packed = weight.tensors["weight_packed"].read().view(_BYTE)
    if form.is_integer:  # the file has half the range added to each code
        packed ^= 0x88 if weight.bits == 4 else 0x80
    if weight.bits == 8:
        return jax.device_put(packed.view(_INT8)[:, : weight.shape[1]])
    # NumPy would take a byte for each code. Waiting lets `packed` go before the next is read.
    return _unpacked(jax.device_put(packed), form.codes, weight.shape[1]).block_until_ready()


@functools.partial(jax.jit, static_argnums=(1, 2))
def _unpacked(packed: Array, dtype: np.dtype, columns: int) -> Array:
    return lax.collapse(lax.bitcast_convert_type(packed, dtype), 1)[:, :columns]


def _offset(weight: Weight) -> np.ndarray | None:
    if not weight.storage.has_offset:
        return None
    stored = weight.tensors["weight_zero_point"].read()
    if not weight.has_packed_offset:
        return stored.reshape(weight.scales)
    # A word holds those of neighbouring rows.
    shifts = np.arange(0, 32, weight.bits, dtype=_WORD)[:, None]
    codes = (stored[:, None] >> shifts & 2**weight.bits - 1) - 2 ** (weight.bits - 1)
    return codes.astype(_INT8).reshape(-1, stored.shape[1])[: weight.shape[0]]
