"""Running a row-wise function over blocks of rows, so that its temporaries stay in cache."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax

from jax_ops._kernels import compat
from jax_ops._kernels.rows.program import JobStep, RowProgram

_BLOCK_ELEMENTS = 2**19
# From this size on, glibc maps fresh pages for every allocation.
_COSTLY_TEMPORARY_BYTES = 32 * 2**20


def pays(program: RowProgram, *operands: Any) -> bool:
    """Whether blocks measure faster than the whole array at once.

    XLA writes the operand of a kernel job to memory, and blocks keep that temporary small. They
    cost a copy of the results, so the temporary must be the larger of the two.
    """
    written = {step.operands[0] for step in program.steps if isinstance(step, JobStep)}
    temporary, results = (
        sum(value.dtype.itemsize for value in values & program.wide)
        for values in (written - {*program.inputs, *program.outputs}, set(program.outputs))
    )
    elements = math.prod(np.broadcast_shapes(*(x.shape for x in operands)))
    costly = temporary * elements >= _COSTLY_TEMPORARY_BYTES
    return compat.HAS_FAST_CPU_LOOPS and costly and temporary > results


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
        return [
            lax.dynamic_update_slice_in_dim(whole, part.view(whole.dtype), index * size, axis)
            for whole, part in zip(results, block(index * size), strict=True)
        ]

    types = jax.eval_shape(block, 0)
    empty = [
        lax.empty((*x.shape[:axis], length, *x.shape[axis + 1 :]), _updatable(x.dtype))
        for x in types
    ]
    results = lax.fori_loop(0, math.ceil(length / size), step, empty)
    return [whole.view(x.dtype) for whole, x in zip(results, types, strict=True)]


def _updatable(dtype: np.dtype) -> np.dtype:
    """To update a slice of fp8, XLA:CPU converts the whole array to float16 and back."""
    return np.dtype(np.uint8) if dtype.name.startswith("float8") else dtype
