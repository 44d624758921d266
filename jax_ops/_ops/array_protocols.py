"""How a `QuantizedArray` meets the operators and conversions of NumPy and JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._errors import ArgumentError, DTypeError
from jax_ops._kernels import compat


def _matmul(left: Any, right: Any) -> Array:
    from jax_ops._ops.weights.infix import matmul  # it is built on the class

    return matmul(left, right)


class ArrayProtocols:
    """`@` reads the codes. NumPy gets the floats, and `jnp` an error."""

    __slots__ = ()
    dequantize: Any

    def __matmul__(self, other: Any) -> Array:
        return _matmul(self, other)

    def __rmatmul__(self, other: Any) -> Array:
        return _matmul(other, self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ArgumentError("QuantizedArray: its floats must be computed, but copy is False.")
        # Only `dequantize` keeps a finite value finite in 16 bits.
        own = dtype if dtype in (np.float16, jnp.bfloat16) else None
        return np.array(self.dequantize(own), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(x, ArrayProtocols) for x in options.get("out", ())):
            return NotImplemented
        if ufunc is np.matmul and method == "__call__" and not options:
            dtypes = [x.dtype for x in inputs if isinstance(x, np.ndarray)]
            if all(_is_taken_by_jax(dtype) for dtype in dtypes):
                return _matmul(*inputs)
        floats = (np.asarray(x) if isinstance(x, ArrayProtocols) else x for x in inputs)
        return getattr(ufunc, method)(*floats, **options)

    def __jax_array__(self) -> Any:
        if compat.is_asked_by_matmul():
            return self
        # Without this, `jnp.asarray` would cast the floats of `__array__` to the codes' dtype.
        raise DTypeError(
            "A QuantizedArray holds codes and scales. Pass its .dequantize() for the floats, or "
            "pass it as an argument to with_quantized_weights(fn)."
        )


def _is_taken_by_jax(dtype: np.dtype) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and jax.dtypes.canonicalize_dtype(dtype) == dtype
