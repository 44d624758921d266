"""The FFI calls of the C++ kernels."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax_ops._kernels.cpu import library
from jax_ops._kernels.xla.reduce import Kind

_Types = Sequence[tuple[tuple[int, ...], np.dtype]]


def reduce(x: Array, kind: Kind) -> Array:
    """Reduce the odd axes of an array with three or five."""
    return _call_shaped("jax_ops_reduce", x, [(x.shape[::2], x.dtype)], kind=kind)[0]


def locate(x: Array, kind: Kind, dtype: np.dtype) -> Array:
    """Where the extremes first lie along the middle one of three axes."""
    return _call_shaped("jax_ops_locate", x, [(x.shape[::2], dtype)], kind=kind)[0]


def _call_shaped(target: str, x: Array, results: _Types, **attributes: Any) -> list[Array]:
    attributes.update(shape=np.array(x.shape, np.int64), isa=library.forced_instruction_set())
    return call(target, [x], results, **attributes)


def call(
    target: str,
    operands: Sequence[Array],
    results: _Types,
    aliases: dict[int, int] | None = None,
    **attributes: Any,
) -> list[Array]:
    """Call a kernel on arrays that have lost their axes of length 1, and keep the others.

    Given bfloat16 [8192, 4096, 1], jax 0.10.2 copies it to move the last axis. And XLA takes seven
    times as long to transpose a flat result, as it does for the gradient of a matmul's weights.

    `aliases` has the result that overwrites each such operand, and that has its shape meanwhile.
    """
    aliases = aliases or {}
    operands = [x if i in aliases else jnp.squeeze(x) for i, x in enumerate(operands)]
    squeezed = [jax.ShapeDtypeStruct([n for n in shape if n != 1], t) for shape, t in results]
    for operand, result in aliases.items():
        squeezed[result] = squeezed[result].update(shape=operands[operand].shape)
    kernel = jax.ffi.ffi_call(target, squeezed, input_output_aliases=aliases)
    arrays = kernel(*operands, **attributes)
    return [array.reshape(shape) for array, (shape, _) in zip(arrays, results, strict=True)]
