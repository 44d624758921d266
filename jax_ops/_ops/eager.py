"""An element-wise operator that has no neighbours for XLA to fuse it with is a chain of one."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax import Array

from jax_ops._kernels import compat
from jax_ops._ops.fuse import fuse

# With fewer elements a call takes as long either way.
_FEWEST_ELEMENTS = 2**12


def worth_a_kernel(arrays: Iterable[Any]) -> bool:
    return any(math.prod(x.shape) >= _FEWEST_ELEMENTS for x in arrays)


def runs_alone(args: Iterable[Any]) -> bool:
    """Whether a call with these arguments runs at once, on arrays that are worth a kernel."""
    return compat.runs_at_once() and worth_a_kernel(x for x in args if hasattr(x, "size"))


def jit(
    *static_argnums: int, tells: bool = False
) -> Callable[[Callable[..., Array]], Callable[..., Array]]:
    """`jax.jit`, but `fuse` for a call that `runs_alone`. It `tells` which in a last argument."""

    def decorate(function: Callable[..., Array]) -> Callable[..., Array]:
        plain = jax.jit(function, static_argnums=static_argnums)
        fused = fuse(function, static_argnums=static_argnums)

        @functools.wraps(function)
        def call(*args: Any) -> Array:
            alone = runs_alone(args)
            return (fused if alone else plain)(*args, *[alone] * tells)

        return call

    return decorate
