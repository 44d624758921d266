"""How a Python scalar meets an array: it takes the array's type, but never wraps or overflows."""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._errors import DTypeError
from jax_ops._kernels.formats import working_dtype
from jax_ops._ops.arguments import ORDERED, as_array


def is_scalar(x: Any) -> bool:
    """Whether `x` has no dtype of its own: a number, or what jit turns a Python number into."""
    return isinstance(x, int | float | np.generic) or getattr(x, "weak_type", False)


def as_scalar(operator: str, name: str, scalar: Any, dtype: np.dtype) -> Any:
    """`scalar` as an operand beside an array of `dtype`.

    Beside a 16-bit float it is float32, so that float16 `1e-3 * 1e5` is not infinite. A traced
    integer cannot be checked and keeps its own type.
    """
    floats = jnp.issubdtype(dtype, jnp.floating)
    if _is_traced(scalar) or np.ndim(scalar):
        scalar = as_array(operator, name, scalar, ORDERED)
        if not floats and (dtype == jnp.bool_ or jnp.issubdtype(scalar.dtype, jnp.floating)):
            raise DTypeError(f"{operator}: {name} is {scalar.dtype}, which {dtype} cannot hold.")
        return scalar
    value = scalar.item() if hasattr(scalar, "item") else scalar
    if not isinstance(value, int | float):
        raise DTypeError(f"{operator}: {name} must be a real number, but got {value!r}.")
    if floats:
        with np.errstate(over="ignore"):
            return np.asarray(value, working_dtype(dtype))
    _check_fits(operator, f"{name} is", value, dtype)
    return np.asarray(value, dtype)


def _check_fits(operator: str, subject: str, value: float, dtype: np.dtype) -> None:
    low, high = (0, 1) if dtype == jnp.bool_ else (jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    if isinstance(value, float) or not low <= value <= high:
        raise DTypeError(
            f"{operator}: {subject} {value!r}, which {dtype} cannot hold; it holds the integers "
            f"{low} to {high}. Cast the array to a wider type first."
        )


def refuse_wrapping(operator: str, dtype: np.dtype, **operands: Any) -> None:
    """Raise for an array of Python integers, as is `jnp.full(2, 300)`, that `dtype` cannot hold."""
    for name, x in operands.items():
        if x.dtype != dtype and dtype.kind in "iu" and not _is_traced(x) and x.size:
            with jax.ensure_compile_time_eval():
                for extreme in (x.min(), x.max()):
                    _check_fits(operator, f"{name} holds", int(extreme), dtype)


def _is_traced(x: Any) -> bool:
    return isinstance(x, jax.core.Tracer)


def as_pair(
    operator: str, x: Any, y: Any, allowed: Collection[np.dtype]
) -> tuple[Any, Any, np.dtype]:
    """The operands of a binary operator, and the one dtype that they stand for."""
    if _authority(x) < _authority(y):
        y = as_array(operator, "y", y, allowed)
        return as_scalar(operator, "x", x, y.dtype), y, y.dtype
    x = as_array(operator, "x", x, allowed)
    if is_scalar(y):
        return x, as_scalar(operator, "y", y, x.dtype), x.dtype
    y = as_array(operator, "y", y, allowed)
    if x.dtype != y.dtype:
        raise DTypeError(
            f"{operator}: x is {x.dtype} and y is {y.dtype}, but they must share one dtype. "
            "Convert one with jax_ops.cast."
        )
    return x, y, x.dtype


def _authority(x: Any) -> tuple[bool, bool, bool]:
    """Which operand sets the dtype: an array, then a NumPy scalar, then a float over an integer."""
    if not is_scalar(x):
        return True, True, True
    floats = isinstance(x, float) or jnp.issubdtype(getattr(x, "dtype", int), jnp.floating)
    return False, isinstance(x, np.generic) and not getattr(x, "ndim", 0), floats
