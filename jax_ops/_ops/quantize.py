"""Quantisation with given scales."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_ops._errors import ArgumentError, ShapeError
from jax_ops._kernels.formats import CODES, FLOAT32
from jax_ops._kernels.jobs.quantization import refuse_gradient
from jax_ops._kernels.xla import quantize as xla
from jax_ops._ops import arguments, eager, scalars
from jax_ops._ops.arguments import FLOATS, INTEGERS, OFFSETS
from jax_ops._ops.scheme import as_format
from jax_ops._record import admit

_VALUES = tuple(dict.fromkeys((*INTEGERS, *CODES)))


def quantize(
    x: ArrayLike, scale: ArrayLike, offset: ArrayLike | None = None, *, dtype: DTypeLike = jnp.int8
) -> Array:
    """The codes `x / scale + offset`, computed in float32, rounded to even and saturated.

    Args:
        x: Floats.
        scale: The step between codes. It broadcasts against `x`.
        offset: Where 0 lies among the codes, if not at 0. It broadcasts too.
        dtype: A code type of 8 or 4 bits. Those that have no NaN take 0 for it.

    >>> quantize(jnp.array([45.5, 1e4]), 7.0).tolist()
    [6, 127]
    """
    array = arguments.as_array("quantize", "x", x, FLOATS)
    form = as_format("quantize", dtype)
    if form.block:
        raise ArgumentError(
            f"quantize: {form} makes its own scales. Use dynamic_quantize, or dtype='{form.codes}'."
        )
    codes = form.codes
    parameters = as_parameters("quantize", array, scale, offset)
    admit("quantize", array, *parameters, dtype=codes)
    return _statically(_without_gradient, array, *parameters, codes)


def dequantize(
    values: ArrayLike,
    scale: ArrayLike,
    offset: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Array:
    """`(values - offset) * scale`, computed in float32.

    Args:
        values: Codes, or integers of any width.
        scale: The step between codes. It broadcasts against `values`.
        offset: Where 0 lies among the codes, if not at 0. It broadcasts too.
        dtype: A float type, by default that of `scale`.

    >>> dequantize(jnp.array([127, -128], "int8"), 0.5, -128).tolist()
    [127.5, 0.0]
    """
    array = arguments.as_array("dequantize", "values", values, _VALUES)
    parameters = as_parameters("dequantize", array, scale, offset)
    if dtype is None:
        dtype = parameters[0].dtype
    result = arguments.as_dtype("dequantize", dtype, FLOATS)
    admit("dequantize", array, *parameters, dtype=result)
    return _statically(xla.dequantize, array, *parameters, result)


def as_parameters(operator: str, x: Any, scale: Any, offset: Any) -> tuple[Any, Any]:
    """A scale and perhaps an offset, as arrays that broadcast to the shape of `x`."""

    def parameter(name: str, value: Any, dtypes: tuple[np.dtype, ...]) -> Any:
        if isinstance(value, int | float | np.int64) or getattr(value, "weak_type", False):
            value = scalars.as_scalar(operator, name, value, FLOAT32).astype(FLOAT32)
        else:
            value = arguments.as_array(operator, name, value, dtypes)
        if arguments.broadcast_shape(operator, input=x, **{name: value}) != x.shape:
            raise ShapeError(
                f"{operator}: {name} has shape {value.shape}, which would enlarge the input's "
                f"shape {x.shape}. It must broadcast to that shape."
            )
        return value

    scale = parameter("scale", scale, FLOATS)
    return scale, None if offset is None else parameter("offset", offset, OFFSETS)


@eager.jit(0, 4)
def _statically(formula: Any, x: Array, scale: Array, offset: Any, dtype: np.dtype) -> Array:
    parameters = jax.tree.map(lambda p: arguments.with_rank(p, x.ndim), (scale, offset))
    return formula(x, *parameters, dtype)


_without_gradient = jax.custom_jvp(xla.quantize, nondiff_argnums=(3,))
_without_gradient.defjvp(lambda *_: refuse_gradient("quantize"))
