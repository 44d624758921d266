"""A `QuantizedArray` as the tensors of one weight."""

import numpy as np

from jax_ops._checkpoints.fit import BYTE, WORD
from jax_ops._checkpoints.leaves import on_host
from jax_ops._checkpoints.storing import Stored, divisor_of, offset_of, signed
from jax_ops._kernels.formats import E8M0
from jax_ops._kernels.xla.groups import count
from jax_ops._ops.quantized_array import blocks


def tensors_of(weight: Stored) -> dict[str, np.ndarray]:
    """Nothing is rounded, but that a float64 scale becomes the float32 that it counts as."""
    scale = on_host(weight.array.scale)
    scale = scale.view(BYTE) if scale.dtype == E8M0 else scale
    scale = scale.astype(np.float32) if scale.dtype == np.float64 else scale
    parts = _codes(weight) | {"_scale": _for_each_matrix(weight, scale)}
    if (offset := offset_of(weight)) is not None:
        offset = _for_each_matrix(weight, offset)
        if weight.packs_offset:  # a word holds those of neighbouring rows
            offset = _packed(offset.mT, weight.bits, WORD, is_signed=True).mT
        parts["_zero_point"] = offset
    if (divisor := divisor_of(weight)) is not None:
        parts["_global_scale"] = divisor
    return {weight.name + part: on_host(x) for part, x in parts.items()}


def _codes(weight: Stored) -> dict[str, np.ndarray]:
    codes, form = on_host(weight.array.values), weight.storage.form
    if not form.is_integer:
        return {"_packed": _packed(codes, 4, BYTE)} if weight.storage.is_packed else {"": codes}
    if not weight.storage.is_packed:
        return {"": signed(codes)}
    is_signed, shape = codes.dtype == form.codes, np.array(codes.shape, np.int64)
    return {"_packed": _packed(codes, weight.bits, WORD, is_signed), "_shape": shape}


def _packed(codes: np.ndarray, bits: int, word: np.dtype, is_signed: bool = False) -> np.ndarray:
    """The first code takes a word's lowest bits. A signed one has half the range added."""
    *rows, columns = codes.shape
    per_byte, half = 8 // bits, BYTE.type(is_signed << bits - 1)
    packed = np.zeros((*rows, count(columns, per_byte * word.itemsize) * word.itemsize), BYTE)
    for place in range(per_byte):
        some = codes.view(BYTE)[..., place::per_byte] ^ half
        some &= 2**bits - 1
        some <<= place * bits
        packed[..., : some.shape[-1]] |= some
    return packed.view(word)


def _for_each_matrix(weight: Stored, parameter: np.ndarray) -> np.ndarray:
    """Matrices can share a scale only if it is the one scale of the whole stack."""
    q = weight.array
    if weight.storage.block == (None, None) and parameter.size == 1:
        return parameter.reshape(1)
    return parameter if q.ndim == 2 else parameter[np.arange(q.shape[0]) // blocks(q)[0]]
