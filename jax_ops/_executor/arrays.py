"""The types of what callers pass, and buffers that are safe to hand to an executable."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import ShapeDtypeStruct

from jax_ops._errors import DTypeError
from jax_ops._kernels import x64
from jax_ops._ops import arguments


def as_array(subject: str, x: Any) -> Any:
    """`x` as a JAX or NumPy array of numbers, copied only to fix its byte order."""
    if isinstance(x, jax.Array):
        return x
    if not arguments.is_foreign(x):
        raise DTypeError(f"{subject} must be an array, but got {type(x).__name__}.")
    array = arguments.from_foreign(subject, x)
    if array.dtype.kind not in "biufc" and not jnp.issubdtype(array.dtype, jnp.number):
        raise DTypeError(f"{subject} must hold numbers, but its dtype is {array.dtype}.")
    return array


def placement(x: Any) -> jax.sharding.Sharding | None:
    """The sharding that an array or spec is bound to. None goes wherever it is needed."""
    if isinstance(x, ShapeDtypeStruct):
        return x.sharding
    if isinstance(x, np.ndarray | jax.core.Tracer):
        return None
    return x.sharding if x.committed else None


def spec_of(subject: str, x: Any) -> ShapeDtypeStruct:
    """The type of an array, a Python number or a spec. A 64-bit dtype stays one."""
    if isinstance(x, ShapeDtypeStruct):
        return x
    if is_number(x):
        x = jax.typeof(type(x)())
        return ShapeDtypeStruct((), x.dtype, weak_type=x.weak_type)
    x = as_array(subject, x)
    weak = getattr(x, "weak_type", False)
    return ShapeDtypeStruct(x.shape, x.dtype, sharding=placement(x), weak_type=weak)


def is_number(x: Any) -> bool:
    """Whether `x` is a Python number. NumPy's float64 is one too, but has a dtype to keep."""
    return type(x) in (bool, int, float, complex)


def private(x: Any) -> Any:
    """`x`, or a copy if it is a NumPy array.

    XLA reads an aligned NumPy array in place after the call has returned, so `f(x); x[:] = 0`
    changes the result. `device_put(may_alias=False)` does not prevent that.
    """
    return x.copy() if isinstance(x, np.ndarray) else x


def zeros(shape: tuple[int, ...], dtype: np.dtype, sharding: Any = None) -> jax.Array:
    """A buffer that an executable can write into, made without compiling anything.

    `device_put(np.zeros((64, 64)))` borrows NumPy's memory whenever that happens to be aligned, and
    XLA does not reuse borrowed memory. A broadcast array has to be copied into XLA's own.
    """
    zero = np.zeros((), dtype)
    with x64.mode_for([zero]):
        return jax.device_put(np.broadcast_to(zero, shape), sharding)
