"""Running a row-wise function over blocks of rows, so that its temporaries stay in cache."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jax_ops._kernels.program import RowProgram

_BLOCK_ELEMENTS = 2**20


def pays(program: RowProgram, *operands: Any) -> bool:
    """Whether blocks measure faster than the whole array at once."""
    return False


def map_blocks(function: Callable[..., list[Array]], *operands: Array) -> list[Array]:
    """`function(*operands)`, computed a block of rows at a time."""
    shape = np.broadcast_shapes(*(x.shape for x in operands))
    if len(shape) < 2 or math.prod(shape) <= _BLOCK_ELEMENTS:
        return function(*operands)
    axis = int(np.argmax(shape[:-1]))
    length = shape[axis]
    count = min(length, math.ceil(math.prod(shape) / _BLOCK_ELEMENTS))
    size = math.ceil(length / count)

    def block(start: Any) -> list[Array]:
        return function(
            *(
                lax.dynamic_slice_in_dim(x, start, size, axis) if x.shape[axis] > 1 else x
                for x in operands
            )
        )

    def step(index: Array, results: list[Array]) -> list[Array]:
        # Both calls move a start that is too late back, so the last block overlaps the one before.
        pairs = zip(results, block(index * size), strict=True)
        return [lax.dynamic_update_slice_in_dim(r, part, index * size, axis) for r, part in pairs]

    empty = [
        lax.empty((*x.shape[:axis], length, *x.shape[axis + 1 :]), x.dtype)
        for x in jax.eval_shape(block, 0)
    ]
    return lax.fori_loop(0, math.ceil(length / size), step, empty)
