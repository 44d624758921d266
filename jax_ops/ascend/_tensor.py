"""Tensors, which behave like device memory: each has its own, unless it is a view of another's."""

from typing import Any

import jax
import numpy as np

from jax_ops._errors import ArgumentError, DTypeError, ShapeError
from jax_ops._executor import arrays
from jax_ops._kernels import x64
from jax_ops._ops import arguments
from jax_ops.ascend._data_type import as_dtype
from jax_ops.ascend._status import ACLNN
from jax_ops.ascend._view import View


class _Storage:
    """A buffer that no other storage has, so that a write may give it up."""

    def __init__(self, array: Any) -> None:
        self.array = _copied(array)

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled jax.Array of 64 bits comes back narrowed.
        return _Storage, (np.array(self.array),)

    def __deepcopy__(self, _memo: Any) -> "_Storage":
        return _Storage(self.array)


def _copied(x: Any) -> jax.Array:
    """`x` in XLA's own memory. `device_put` borrows an aligned NumPy array even with
    `may_alias=False`, and XLA neither writes into that nor is done reading it on return.
    """
    with x64.mode_for([x]):
        copy = jax.device_put(jax.device_put(x), may_alias=False)
    return jax.block_until_ready(copy) if isinstance(x, np.ndarray) else copy


class Tensor:
    """Mutable memory that holds an array, where C has an `aclTensor` or an `atb::Tensor`.

    Making a tensor, or assigning to its `array`, copies the value. An operation that writes a
    tensor takes over the buffer of its `array`, which is then deleted.

    An output may also be an input. It then gets a new buffer, as do the outputs of sharded inputs.
    If phase 2 fails while it runs, or is interrupted, its outputs are lost until they are assigned.
    Copying or pickling a tensor copies its data.
    """

    __slots__ = ("__weakref__", "_storage", "_view")
    _storage: _Storage
    _view: View | None

    def __init__(self, array: Any) -> None:
        with ACLNN:
            self._storage = _Storage(read("Tensor: the value", array, concrete=True))
        self._view = None

    # Version 0.1 pickled a slot of this name.
    _array = property(fset=__init__)

    @classmethod
    def empty(cls, shape: Any, dtype: Any) -> "Tensor":
        """A tensor to be written."""
        with ACLNN:
            lengths = _as_shape("Tensor.empty", shape)
            return cls(np.broadcast_to(np.zeros((), as_dtype("Tensor.empty", dtype)), lengths))

    def as_strided(self, shape: Any, strides: Any, offset: int = 0) -> "Tensor":
        """A tensor on the same storage, whose element `i` lies at `offset + sum(i * strides)`.

        `strides` and `offset` count elements of the whole storage, also on a view. An input may
        have strides that are zero or negative; an output must not overlap itself.

        Writing a view changes its own elements alone. It costs a gather or a scatter, which
        compiles on first use. If the tensor is assigned another size or dtype, its views keep the
        old memory.

        >>> Tensor(np.arange(6, dtype="int8")).as_strided((2, 2), (1, 3), 1).array.tolist()
        [[1, 4], [2, 5]]
        """
        subject = "Tensor.as_strided"
        with ACLNN:
            steps = tuple(arguments.as_integer(subject, "a stride", n) for n in _listed(strides))
            view = View(_as_shape(subject, shape), steps, as_size(subject, "offset", offset))
            if len(view.shape) != len(steps):
                raise ShapeError(
                    f"{subject}: shape {view.shape} and strides {steps} differ in rank."
                )
            view.check_inside(subject, self._storage.array.size)
        tensor = object.__new__(type(self))
        tensor._storage, tensor._view = self._storage, view
        return tensor

    @property
    def array(self) -> jax.Array:
        """What the tensor holds now. A view gathers a new array each time."""
        if self._view is None:
            return self._storage.array
        with ACLNN:
            return self._view.read(read("Tensor: the storage", self._storage.array))

    @array.setter
    def array(self, value: Any) -> None:
        with ACLNN:
            value, held = read("Tensor: the value", value, concrete=True), self._storage.array
            if self._view:
                check_out("Tensor: the view", self, value)
            elif (value.size, value.dtype) != (held.size, held.dtype):
                self._storage = _Storage(value)  # its views keep the memory that they fit
                return
            write(self, _copied(value))

    @property
    def shape(self) -> tuple[int, ...]:
        return (self._view or self._storage.array).shape

    @property
    def dtype(self) -> np.dtype:
        return self._storage.array.dtype

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        # A view would keep the next write from reusing the buffer.
        return np.array(self.array, dtype, copy=copy is not False)

    def __copy__(self) -> "Tensor":
        return type(self)(self)

    def __repr__(self) -> str:
        return f"Tensor({self.array!r})"


def _listed(numbers: Any) -> Any:
    return numbers if np.iterable(numbers) else [numbers]


def _as_shape(subject: str, shape: Any) -> tuple[int, ...]:
    return tuple(as_size(subject, "a length", length) for length in _listed(shape))


def as_size(subject: str, name: str, value: Any) -> int:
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


def check_out(subject: str, out: Any, spec: Any) -> None:
    """Raise unless `out` is a tensor that can be written, of exactly the type of the result."""
    if not isinstance(out, Tensor):
        raise ArgumentError(
            f"{subject} must be a Tensor, because arrays cannot be written, but got "
            f"{type(out).__name__}. Use Tensor.empty({spec.shape}, '{spec.dtype}')."
        )
    if out.dtype != spec.dtype:
        raise DTypeError(f"{subject} is {out.dtype}, but the result is {spec.dtype}.")
    if out.shape != spec.shape:
        raise ShapeError(f"{subject} has shape {out.shape}, but the result has {spec.shape}.")
    if out._view and out._view.overlaps_itself:
        raise ArgumentError(
            f"{subject} overlaps itself: with shape {out.shape} and strides {out._view.strides}, "
            "two of its elements have one place."
        )


def overlap(a: Tensor, b: Tensor) -> bool:
    if a._storage is not b._storage or 0 in (*a.shape, *b.shape):
        return a is b
    return not (a._view and b._view) or a._view.overlaps(b._view)


def buffer(out: Tensor) -> jax.Array | None:
    """What a result may be written into at once."""
    return None if out._view else out._storage.array


def write(out: Tensor, values: jax.Array) -> None:
    """`values` are the tensor's from now on, and must have no other owner."""
    storage = out._storage
    if out._view:
        values = out._view.write(read("Tensor: the storage", storage.array), values)
    storage.array = values


def wait_for(tensor: Tensor) -> None:
    if not tensor._storage.array.is_deleted():
        tensor._storage.array.block_until_ready()
