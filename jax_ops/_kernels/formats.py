"""The number formats that values are quantised to."""

import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

FLOAT32, E4M3, E8M0 = map(np.dtype, (np.float32, jnp.float8_e4m3fn, jnp.float8_e8m0fnu))


@dataclass(frozen=True)
class Format:
    """Codes of one dtype, whose finite range is `low` to `high`, and how they are scaled.

    Without an offset the largest magnitude of a slice becomes `top`, which unsigned codes lack.
    An E8M0 `scale` is a power of two, and an E4M3 one is divided by a float32 for the whole array.
    Beside weights in this format, a matmul codes its rows as `activations`.
    """

    codes: np.dtype
    low: float
    high: float
    top: float | None
    activations: str
    scale: np.dtype = FLOAT32
    block: int | None = None

    @property
    def is_integer(self) -> bool:
        return jnp.issubdtype(self.codes, jnp.integer)

    @property
    def reach(self) -> float:
        """The largest magnitude of a finite code."""
        return max(-self.low, self.high)

    @property
    def middle(self) -> np.float32:
        """Halfway between the ends of the codes."""
        return np.float32((self.low + self.high) / 2)

    @property
    def has_two_levels(self) -> bool:
        return self.scale == E4M3

    def __repr__(self) -> str:
        return next(name for name, other in FORMATS.items() if other == self)


E5M2, E2M1 = np.dtype(jnp.float8_e5m2), np.dtype(jnp.float4_e2m1fn)
FORMATS = {
    "int8": Format(np.dtype(np.int8), -128.0, 127.0, 127.0, "int8"),
    "uint8": Format(np.dtype(np.uint8), 0.0, 255.0, None, "int8"),
    "float8_e4m3fn": Format(E4M3, -448.0, 448.0, 448.0, "float8_e4m3fn"),
    "float8_e5m2": Format(E5M2, -57344.0, 57344.0, 57344.0, "float8_e5m2"),
    "int4": Format(np.dtype(jnp.int4), -8.0, 7.0, 7.5, "int8"),
    "uint4": Format(np.dtype(jnp.uint4), 0.0, 15.0, None, "int8"),
    "float4_e2m1fn": Format(E2M1, -6.0, 6.0, 6.0, "int8"),
    "mxfp8": Format(E4M3, -448.0, 448.0, 448.0, "float8_e4m3fn", E8M0, 32),
    "mxfp4": Format(E2M1, -6.0, 6.0, 6.0, "int8", E8M0, 32),
    "nvfp4": Format(E2M1, -6.0, 6.0, 6.0, "int8", E4M3, 16),
}
# The format that is nothing but each code type.
CODES = {form.codes: form for form in FORMATS.values() if form.block is None}


def nbytes(x: Any) -> int:
    """The memory of a JAX array. Its own `nbytes` counts a byte for each 4-bit element."""
    bits = jax.dtypes.itemsize_bits(x.dtype) if x.dtype.itemsize == 1 else 8 * x.dtype.itemsize
    return -(-math.prod(x.shape) * bits // 8)


def type_name(x: Any) -> str:
    """An array's type as JAX writes it: `float16[4,32]`."""
    return f"{x.dtype}[{','.join(map(str, x.shape))}]"


def working_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype in which values of `dtype` are computed: float32 for the narrower floats."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
    return np.dtype(np.float32) if narrow else dtype


def accumulating_dtype(dtype: np.dtype) -> np.dtype:
    """The dtype of at least 32 bits in which a reduction of `dtype` gives the same result."""
    if dtype.itemsize >= 4 or jnp.issubdtype(dtype, jnp.floating):
        return working_dtype(dtype)
    return np.dtype(np.int32)
