"""Turning what callers pass into clean arrays, axes, dtypes and options, or into a clear error."""

import array
import contextlib
import operator as builtin
from collections.abc import Collection, Sequence
from typing import Any, SupportsIndex

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops._errors import ArgumentError, DTypeError, NarrowingError, ShapeError
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.dispatch.routing import BACKENDS

Axes = SupportsIndex | Sequence[SupportsIndex] | np.ndarray | jax.Array | None


def _dtypes(*names: str) -> tuple[np.dtype, ...]:
    return tuple(map(jnp.dtype, names))


FLOATS = _dtypes("float16", "bfloat16", "float32", "float64")
FLOAT8S = _dtypes("float8_e4m3fn", "float8_e5m2")
INTEGERS = _dtypes("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
NUMBERS = FLOATS + INTEGERS
OFFSETS = NUMBERS + _dtypes("int4", "uint4")
ORDERED = NUMBERS + _dtypes("bool")


def refuse_narrowing(operator: str, name: str, dtype: np.dtype) -> None:
    """Raise where JAX would silently drop half the bits: int64 2**40 + 1 would become 1."""
    if dtype.itemsize == 8 and (narrow := jax.dtypes.canonicalize_dtype(dtype)) != dtype:
        raise NarrowingError(
            f"{operator}: {name} is {dtype}, which JAX would narrow to {narrow} because its 64-bit "
            "mode is off. Turn it on with `with jax.enable_x64(True):` or JAX_ENABLE_X64=1, run "
            f"the call through jax_ops.plan, or use {narrow}."
        )


def _check_dtype(operator: str, name: str, dtype: np.dtype, allowed: Collection[np.dtype]) -> None:
    if dtype not in allowed:
        raise DTypeError(
            f"{operator}: {name} is {dtype}, but must be one of {', '.join(map(str, allowed))}."
        )
    refuse_narrowing(operator, name, dtype)


def is_foreign(x: Any) -> bool:
    """Whether `x` is an array, with a dtype of its own, of any library but JAX."""
    is_buffer = isinstance(x, array.array | bytearray | memoryview)
    return not isinstance(x, jax.Array | jax.core.Tracer) and (is_buffer or hasattr(x, "__array__"))


def from_foreign(subject: str, x: Any) -> Any:
    """Such an array as one that JAX takes, in its own dtype and this machine's byte order."""
    if isinstance(x, np.ma.MaskedArray):
        raise DTypeError(f"{subject} is a masked array; pass its .filled(value).")
    try:
        if str(getattr(x, "dtype", "")).startswith(("torch.bfloat16", "torch.float8")):
            # NumPy lacks these, and torch refuses to hand them over. float32 holds them all.
            return np.asarray(x.float()).astype(str(x.dtype).removeprefix("torch."))
        x = np.asarray(x)
    except (TypeError, ValueError, RuntimeError) as error:
        raise DTypeError(
            f"{subject} is a {type(x).__name__} that cannot be read: {error}"
        ) from None
    return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder("="))


def as_array(operator: str, name: str, x: Any, allowed: Collection[np.dtype]) -> Any:
    """`x` as a JAX or NumPy array with one of the `allowed` dtypes."""
    if not isinstance(x, jax.Array):
        is_numpy = isinstance(x, np.ndarray | np.generic)
        x = from_foreign(f"{operator}: {name}", x) if is_numpy else _from_python(operator, name, x)
    _check_dtype(operator, name, x.dtype, allowed)
    return x


def _from_python(operator: str, name: str, x: Any) -> jax.Array:
    """A number, a nested list or another library's array, as a JAX array."""

    def checked(leaf: Any) -> Any:
        leaf = from_foreign(f"{operator}: {name}", leaf) if is_foreign(leaf) else leaf
        if hasattr(leaf, "dtype"):
            refuse_narrowing(operator, name, leaf.dtype)
        return leaf

    arrays = jax.tree.map(checked, x)
    try:
        return jnp.asarray(arrays)
    except (TypeError, ValueError, OverflowError) as error:
        raise DTypeError(
            f"{operator}: {name} must be an array or a number, but this {type(x).__name__} "
            f"cannot become one: {error}"
        ) from None


def as_dtype(operator: str, dtype: Any, allowed: Collection[np.dtype]) -> np.dtype:
    """A requested result dtype, given as a string, a NumPy type or a `jnp` type."""
    if any(dtype is python_type for python_type in (int, float)):
        dtype = jax.dtypes.canonicalize_dtype(dtype)
    try:
        # NumPy reads None as float64.
        parsed = jnp.dtype(dtype.lower() if isinstance(dtype, str) else dtype or "")
    except (TypeError, ValueError):
        raise DTypeError(
            f"{operator}: {dtype!r} is not a dtype; use one of {', '.join(map(str, allowed))}."
        ) from None
    _check_dtype(operator, "dtype", parsed, allowed)
    return parsed


def as_integer(operator: str, name: str, value: Any) -> int:
    """A Python, NumPy or concrete JAX integer."""
    try:
        if not isinstance(value, bool):
            return builtin.index(value)
    except TypeError:
        pass
    raise ArgumentError(
        f"{operator}: {name} must be an integer that is known while tracing, but got {value!r}."
    )


def as_bytes(operator: str, name: str, value: Any) -> int:
    """A positive whole number, which may be written as a float such as 1e9."""
    is_float = isinstance(value, float | np.floating)
    with contextlib.suppress(ArgumentError):
        whole = int(value) if is_float and float(value).is_integer() else value
        if (count := as_integer(operator, name, whole)) > 0:
            return count
    raise ArgumentError(
        f"{operator}: {name} must be a positive whole number of bytes, such as 2**30 or 1e9, but "
        f"got {value!r}."
    )


def as_flag(operator: str, name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise ArgumentError(f"{operator}: {name} must be True or False, but got {value!r}.")
    return bool(value)


def is_several(value: Any) -> bool:
    """Whether an option that is one integer or a collection of them is the latter."""
    is_collection = isinstance(value, list | tuple | range | set | frozenset)
    return is_collection or bool(getattr(value, "shape", ()))


def as_axes(operator: str, axis: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """The axes to reduce, counted from 0 and sorted. None means all."""
    return tuple(sorted(axes_as_given(operator, axis, shape)))


def axes_as_given(operator: str, axis: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    rank = len(shape)
    if axis is None:
        axis = range(rank)
    given = [
        as_integer(operator, "axis", entry) for entry in (axis if is_several(axis) else [axis])
    ]
    for entry in given:
        if not -rank <= entry < rank:
            valid = f"use {-rank} to {rank - 1}" if rank else "a scalar has no axes"
            raise ShapeError(
                f"{operator}: axis {entry} is out of range for shape {shape}; {valid}."
            )
        if shape[entry] == 0:
            raise ShapeError(
                f"{operator}: axis {entry} of shape {shape} has length 0, so there is nothing to "
                "reduce. Only an axis that is kept may be empty."
            )
    axes = tuple(entry % rank for entry in given)
    if len(set(axes)) < len(axes):
        raise ShapeError(f"{operator}: axes {given} name an axis of shape {shape} more than once.")
    return axes


def as_implementation(operator: str, implementation: Any) -> Backend | None:
    if implementation is None:
        return None
    for backend in BACKENDS:
        if isinstance(implementation, str) and implementation.lower() == backend:
            return backend
    raise ArgumentError(
        f"{operator}: unknown implementation {implementation!r}; "
        f"use None, {', '.join(map(repr, BACKENDS))}."
    )


def broadcast_shape(operator: str, **operands: Any) -> tuple[int, ...]:
    """The shape that the named operands broadcast to."""
    try:
        return jax.lax.broadcast_shapes(*(x.shape for x in operands.values()))
    except (TypeError, ValueError):
        shapes = " and ".join(f"{name} {x.shape}" for name, x in operands.items())
        raise ShapeError(
            f"{operator}: the shapes of {shapes} do not broadcast. Aligned at the right, the "
            "lengths on each axis must be equal or 1."
        ) from None


def with_rank(x: jax.Array, rank: int) -> jax.Array:
    """`x` with leading axes of length 1, so that broadcasting needs no rank promotion."""
    return jax.lax.expand_dims(x, range(rank - x.ndim)) if x.ndim else x


def require_callable(operator: str, fn: Any) -> None:
    if not callable(fn):
        raise ArgumentError(f"{operator}: fn must be a function, but got {type(fn).__name__}.")
