"""JAX's 64-bit mode: which values need it, and entering it for them."""

import contextlib
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

_DTYPES = frozenset(map(np.dtype, ("int64", "uint64", "float64", "complex128")))


def needed_for(arrays: Iterable[Any]) -> bool:
    """Whether JAX would narrow one of these outside its 64-bit mode."""
    return any(x.dtype in _DTYPES for x in arrays)


def mode(needed: bool) -> contextlib.AbstractContextManager[Any]:
    """64-bit mode for this thread if `needed`, else whichever mode it is in."""
    return jax.enable_x64(True) if needed else contextlib.nullcontext()


def mode_for(arrays: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
    """The mode that keeps these whole. What was traced in it may be lowered after it was left."""
    return mode(needed_for(arrays))
