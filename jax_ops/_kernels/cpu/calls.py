"""The FFI calls of the C++ kernels."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._kernels.cpu import library
from jax_ops._kernels.formats import E4M3, E5M2
from jax_ops._kernels.xla.reduce import Kind

# One thread codes a row, so a few very long rows do better in two passes that all threads share.
_LONGEST_ROW = 2**20
_CODES = (np.int8, np.uint8, E4M3, E5M2)  # those that the C++ knows
_Types = Sequence[tuple[tuple[int, ...], np.dtype]]


def reduce(x: Array, kind: Kind) -> Array:
    """Reduce the odd axes of an array with three or five."""
    return _call_shaped("jax_ops_reduce", x, [(x.shape[::2], x.dtype)], kind=kind)[0]


def locate(x: Array, kind: Kind, dtype: np.dtype) -> Array:
    """Where the extremes first lie along the middle one of three axes."""
    return _call_shaped("jax_ops_locate", x, [(x.shape[::2], dtype)], kind=kind)[0]


def quantizes_rows(x: Any, codes: np.dtype) -> bool:
    """Whether `quantize_rows` is the way to quantise this matrix."""
    return codes in _CODES and x.dtype != jnp.float64 and x.shape[1] <= _LONGEST_ROW


def quantize_rows(x: Array, asymmetric: bool, dtype: np.dtype) -> list[Array]:
    """The codes of a matrix, a scale for each row and, if asymmetric, an offset for each row."""
    per_row = [(x.shape[:1], np.dtype(np.float32))] * (1 + asymmetric)
    return _call_shaped("jax_ops_quantize_rows", x, [(x.shape, dtype), *per_row])


def _call_shaped(target: str, x: Array, results: _Types, **attributes: Any) -> list[Array]:
    attributes.update(shape=np.array(x.shape, np.int64), isa=library.forced_instruction_set())
    return call(target, [x], results, **attributes)


def call(target: str, operands: Sequence[Array], results: _Types, **attributes: Any) -> list[Array]:
    """Call a kernel on arrays that have lost their axes of length 1, and keep the others.

    Given bfloat16 [8192, 4096, 1], jax 0.10.2 copies it to move the last axis. And XLA takes seven
    times as long to transpose a flat result, as it does for the gradient of a matmul's weights.
    """
    squeezed = [jax.ShapeDtypeStruct([n for n in shape if n != 1], t) for shape, t in results]
    arrays = jax.ffi.ffi_call(target, squeezed)(*map(jnp.squeeze, operands), **attributes)
    return [array.reshape(shape) for array, (shape, _) in zip(arrays, results, strict=True)]
