"""Tensors, workspaces and streams, and the phase 2 that aclnn and ATB share."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_ops._errors import ArgumentError, DTypeError, ShapeError
from jax_ops._executor import arrays
from jax_ops._executor.phases import Prepared
from jax_ops._kernels import x64
from jax_ops._ops import arguments
from jax_ops.ascend._data_type import as_dtype
from jax_ops.ascend._status import ACLNN, with_status


class Tensor:
    """A mutable holder of a `jax.Array`, where C has an `aclTensor` or an `atb::Tensor`.

    An operation that writes a tensor takes over the buffer of its `array`, which is then deleted,
    and stores the result as the new `array`. Assigning to `array` stands for writing to the memory.
    """

    __slots__ = ("__weakref__", "_array")

    def __init__(self, array: Any) -> None:
        self.array = array

    @classmethod
    def empty(cls, shape: Any, dtype: Any) -> "Tensor":
        """A tensor to be written."""
        with ACLNN:
            given = shape if np.iterable(shape) else [shape]
            lengths = tuple(_as_size("Tensor.empty", "a length", length) for length in given)
            return cls(arrays.zeros(lengths, as_dtype("Tensor.empty", dtype)))

    @property
    def array(self) -> jax.Array:
        return self._array

    @array.setter
    def array(self, value: Any) -> None:
        with ACLNN:
            value = read("Tensor: the value", value, concrete=True)
        if isinstance(value, np.ndarray):
            with x64.mode_for([value]):
                value = jax.device_put(arrays.private(value))
        self._array = value

    @property
    def shape(self) -> tuple[int, ...]:
        return self._array.shape

    @property
    def dtype(self) -> np.dtype:
        return self._array.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        # A view would keep the next write from reusing the buffer.
        return np.array(self._array, dtype, copy=copy is not False)

    def __repr__(self) -> str:
        return f"Tensor({self._array!r})"


class Workspace:
    """A budget of `size` bytes that phase 2 checks. XLA allocates the memory itself."""

    size: int

    def __init__(self, size: int) -> None:
        with ACLNN:
            self.size = _as_size("Workspace", "size", size)

    def __repr__(self) -> str:
        return f"Workspace({self.size})"


class Stream:
    """Work that was launched and can be waited for. JAX orders it by the tensors that it uses."""

    def __init__(self) -> None:
        self._written: weakref.WeakSet[Tensor] = weakref.WeakSet()
        self._lock = threading.Lock()

    def synchronize(self) -> None:
        """Wait until every tensor that was written on this stream holds its result."""
        with self._lock, ACLNN:
            while self._written:
                tensor = self._written.pop()
                if not tensor.array.is_deleted():
                    tensor.array.block_until_ready()


def _as_size(subject: str, name: str, value: Any) -> int:
    size = arguments.as_integer(subject, name, value)
    if size < 0:
        raise ArgumentError(f"{subject}: {name} cannot be negative, but got {size}.")
    return size


def read(subject: str, x: Any, *, concrete: bool = False) -> Any:
    """The JAX or NumPy array that a tensor argument holds now."""
    if not hasattr(x, "__array__"):
        raise ArgumentError(f"{subject} must be an array or a Tensor, but got {type(x).__name__}.")
    array = x.array if isinstance(x, Tensor) else arrays.as_array(subject, x)
    if isinstance(array, jax.core.Tracer):
        if concrete:
            raise ArgumentError(
                f"{subject} is a tracer, but tensors and two-phase calls need real memory. Under "
                "jit, vmap or grad use aclnn.MaxV2, or call the ATB operation itself."
            )
    elif not isinstance(array, np.ndarray) and array.is_deleted():
        raise ArgumentError(
            f"{subject} has been deleted. Writing a Tensor deletes the array that it held; pass "
            "the Tensor itself, or its new .array."
        )
    return array


def check_out(subject: str, out: Any, spec: jax.ShapeDtypeStruct) -> None:
    """Raise unless `out` is a tensor of exactly the type of the result."""
    if not isinstance(out, Tensor):
        raise ArgumentError(
            f"{subject} must be a Tensor, because arrays cannot be written, but got "
            f"{type(out).__name__}. Use Tensor.empty({spec.shape}, '{spec.dtype}')."
        )
    if out.dtype != spec.dtype:
        raise DTypeError(f"{subject} is {out.dtype}, but the result is {spec.dtype}.")
    if out.shape != spec.shape:
        raise ShapeError(f"{subject} has shape {out.shape}, but the result has {spec.shape}.")


def check_launch(
    subject: str, needed: int, workspace: Any, size: Any, stream: Any, too_small: int
) -> None:
    """Check the arguments that every phase 2 takes. None is no workspace, or the default stream."""
    for name, value, cls in (("workspace", workspace, Workspace), ("stream", stream, Stream)):
        if value is not None and not isinstance(value, cls):
            raise ArgumentError(
                f"{subject}: {name} must be a {cls.__name__} or None, but got "
                f"{type(value).__name__}."
            )
    size = arguments.as_integer(subject, "workspace_size", size)
    held = 0 if workspace is None else workspace.size
    if not needed <= size <= held:
        message = (
            f"{subject}: workspace_size is {size}, but must be at least the {needed} bytes that "
            f"the call needs and at most the {held} bytes of the workspace."
        )
        raise with_status(ArgumentError(message), too_small)


def launch(
    prepared: Prepared, inputs: Sequence[Any], outs: Sequence[Tensor], stream: Stream | None
) -> None:
    """Start a call that has passed its checks."""
    results = prepared.run(inputs, [out.array for out in outs])
    for out, result in zip(outs, results, strict=True):
        out._array = result
    if stream is not None:
        with stream._lock:
            stream._written.update(outs)
