"""Keeping XLA from handing a kernel anything but whole buffers of its own."""

from collections.abc import Callable
from typing import Any

from jax import Array, lax


def on_own_buffers(kernel: Callable[..., Any], *operands: Array) -> Any:
    """`kernel(*operands)`, with no slice around it folded into the call.

    For `kernel(x[1:])` XLA would pass a pointer into `x`, where Mosaic needs 256-byte alignment.
    It would run `b.at[1].set(kernel(b[1]))` in place, and tiles that overlap would then read what
    their neighbours wrote.
    """
    return lax.optimization_barrier(kernel(*lax.optimization_barrier(operands)))
