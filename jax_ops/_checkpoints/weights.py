"""The tensors of one weight as a `QuantizedArray`."""

import functools

import jax
import numpy as np
from jax import Array, lax

from jax_ops._checkpoints.files import NAME
from jax_ops._checkpoints.fit import BYTE, INT8, WORD, Weight
from jax_ops._errors import ArgumentError
from jax_ops._kernels.formats import E8M0
from jax_ops._ops.quantized_array import QuantizedArray


def load(weight: Weight) -> QuantizedArray:
    """Nothing is rounded: scales keep their dtype, and codes their width."""
    scale = weight.tensors["_scale"].read().reshape(weight.scales)
    scale = scale.view(E8M0) if weight.storage.form.scale == E8M0 else scale
    scale, offset, divisor = jax.device_put((scale, _offset(weight), _divisor(weight)))
    return QuantizedArray(_codes(weight), scale, offset, group_size=weight.block, divisor=divisor)


def _codes(weight: Weight) -> Array:
    form, columns = weight.storage.form, weight.shape[-1]
    if not weight.storage.is_packed:
        codes = weight.tensors[""].read()
        if (
            weight.bits < 8
            and codes.size
            and not form.low <= codes.min() <= codes.max() <= form.high
        ):
            raise ArgumentError(f"{NAME}: {weight.tensors[''].name} has codes beyond {form}.")
        return jax.device_put(codes.astype(form.codes, copy=False))
    packed = weight.tensors["_packed"].read().view(BYTE)
    if form.is_integer:  # the file has half the range added to each code
        packed ^= 0x88 if weight.bits == 4 else 0x80
    if weight.bits == 8:
        return jax.device_put(packed.view(INT8)[..., :columns])
    # NumPy would take a byte for each code. Waiting lets `packed` go before the next is read.
    return _unpacked(jax.device_put(packed), form.codes, columns).block_until_ready()


@functools.partial(jax.jit, static_argnums=(1, 2))
def _unpacked(packed: Array, dtype: np.dtype, columns: int) -> Array:
    return lax.collapse(lax.bitcast_convert_type(packed, dtype), packed.ndim - 1)[..., :columns]


def _offset(weight: Weight) -> np.ndarray | None:
    if "_zero_point" not in weight.tensors:
        return None
    stored, (*stack, rows, groups) = weight.tensors["_zero_point"].read(), weight.scales
    if stored.dtype != WORD:
        offset = stored.reshape(weight.scales)
        return offset if offset.dtype == INT8 else offset.astype(np.float32)
    # A word holds those of neighbouring rows.
    shifts = np.arange(0, 32, weight.bits, dtype=WORD)[:, None]
    codes = stored.reshape(*stack, -1, 1, groups) >> shifts & 2**weight.bits - 1
    return (codes - 2 ** (weight.bits - 1)).astype(INT8).reshape(*stack, -1, groups)[..., :rows, :]


def _divisor(weight: Weight) -> np.ndarray | None:
    """One for the weight or for each expert. Joined projections need one for each row."""
    if "_global_scale" not in weight.tensors:
        return None
    stored = weight.tensors["_global_scale"].read()
    stored = stored.reshape((*stored.shape, 1, 1, 1)[: len(weight.shape)])
    pieces = stored.shape[-2]
    return stored.repeat(weight.scales[-2] // pieces, -2) if pieces > 1 else stored
