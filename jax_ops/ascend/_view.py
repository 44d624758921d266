"""Where the elements of a non-contiguous tensor lie in its storage."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._errors import ArgumentError
from jax_ops._kernels import x64


@dataclass(frozen=True)
class View:
    """Counted in elements of a storage in row-major order."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def extent(self) -> range:
        """From its first place in the storage to its last."""
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        first = self.offset + sum(reach for reach in reaches if reach < 0)
        return range(first, first + (sum(map(abs, reaches)) + 1) * (0 not in self.shape))

    def check_inside(self, subject: str, size: int) -> None:
        if self.extent.start < 0 or self.extent.stop > size:
            raise ArgumentError(
                f"{subject}: shape {self.shape} with strides {self.strides} and offset "
                f"{self.offset} reaches from element {self.extent.start} to "
                f"{self.extent.stop - 1}, but the storage has {size}."
            )

    def places(self, xp: Any = np) -> Any:
        dtype = np.int64 if self.extent.stop > 2**31 else np.int32
        places = xp.full(self.shape, self.offset, dtype)
        for steps, stride in zip(xp.indices(self.shape, dtype, True), self.strides, strict=True):
            places = places + steps * dtype(stride) if steps.size > 1 else places
        return places

    @functools.cached_property
    def overlaps_itself(self) -> bool:
        count, reach = math.prod(self.shape), 0
        if count > len(self.extent):
            return True
        for stride, length in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if length > 1 and stride <= reach:  # the axes interleave, and may yet not collide
                return np.unique(self.places()).size < count
            reach += (length - 1) * stride
        return False

    def overlaps(self, other: "View") -> bool:
        own, theirs = self.extent, other.extent
        is_near = own.start < theirs.stop and theirs.start < own.stop
        return is_near and bool(np.isin(self.places(), other.places()).any())

    def read(self, storage: Array) -> Array:
        with self._mode(storage):
            return _read(self, storage)

    def write(self, storage: Array, values: Array) -> Array:
        """The storage with `values` in their places. It gives its buffer up to the result."""
        with self._mode(storage):
            return _write(self, storage, values)

    def _mode(self, storage: Array) -> Any:
        return x64.mode(x64.needed_for([storage]) or storage.size > 2**31)


def _as_bits(x: Array) -> Array:
    """XLA's scatter goes through float32, which would change a NaN or a subnormal bfloat16."""
    is_narrow = x.dtype.itemsize == 2
    return lax.bitcast_convert_type(x, np.uint16) if is_narrow else x


def _from_bits(bits: Array, dtype: np.dtype) -> Array:
    return bits if bits.dtype == dtype else lax.bitcast_convert_type(bits, dtype)


@functools.partial(jax.jit, static_argnums=0)
def _read(view: View, storage: Array) -> Array:
    return _from_bits(_as_bits(storage).ravel()[view.places(jnp)], storage.dtype)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _write(view: View, storage: Array, values: Array) -> Array:
    flat = _as_bits(storage).ravel().at[view.places(jnp)].set(_as_bits(values), unique_indices=True)
    return _from_bits(flat.reshape(storage.shape), storage.dtype)
