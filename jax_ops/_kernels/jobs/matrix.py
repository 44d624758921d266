"""When the slices of a job are rows, which one pass of a row kernel serves."""

from typing import Any

import jax

from jax_ops._kernels.xla.collapse import collapse

TWO_PASSES = "two passes serve these slices better than one"


def as_matrix(x: Any, axes: tuple[int, ...]) -> jax.ShapeDtypeStruct | None:
    """The type of `x` as a matrix, if the slices over `axes` are its rows and it is not empty."""
    rows, width, *rest = collapse(x.shape, axes)
    return jax.ShapeDtypeStruct((rows, width), x.dtype) if rest == [1] and x.size else None


def leaves_gpu_idle(matrix: jax.ShapeDtypeStruct) -> bool:
    """One block serves a row, where the split reduction fills the chip."""
    rows, width = matrix.shape
    return rows < 128 and width > 2**16
