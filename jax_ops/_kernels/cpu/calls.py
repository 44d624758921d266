"""The FFI calls of the C++ kernels."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._kernels.cpu import library
from jax_ops._kernels.xla.reduce import Kind

# One thread codes a row, so a few very long rows do better in two passes that all threads share.
_LONGEST_ROW = 2**20


def reduce(x: Array, kind: Kind) -> Array:
    """Reduce the odd axes of an array with three or five."""
    call = jax.ffi.ffi_call("jax_ops_reduce", jax.ShapeDtypeStruct(x.shape[::2], x.dtype))
    return call(x, kind=kind, isa=library.forced_instruction_set())


def quantizes_rows(x: Any) -> bool:
    """Whether `quantize_rows` is the way to quantise this matrix."""
    return x.dtype != jnp.float64 and x.shape[1] <= _LONGEST_ROW


def quantize_rows(x: Array, asymmetric: bool, dtype: np.dtype) -> list[Array]:
    """The codes of a matrix, a scale for each row and, if asymmetric, an offset for each row."""
    per_row = jax.ShapeDtypeStruct(x.shape[:1], jnp.float32)
    types = [jax.ShapeDtypeStruct(x.shape, dtype), *[per_row] * (1 + asymmetric)]
    call = jax.ffi.ffi_call("jax_ops_quantize_rows", types)
    return list(call(x, isa=library.forced_instruction_set()))
