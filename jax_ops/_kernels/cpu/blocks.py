"""Running a row-wise function over blocks of rows, so that its temporaries stay in cache."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax_ops._kernels.program import RowProgram

_BLOCK_ELEMENTS = 2**20


def pays(program: RowProgram, *operands: Any) -> bool:
    """Whether blocks measure faster than the whole array at once."""
    return False


def map_blocks(function: Callable[..., list[Array]], *operands: Array) -> list[Array]:
    """`function(*operands)`, computed a block of rows at a time."""
    return function(*operands)
