"""Quantisation with given scales."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_ops._errors import ArgumentError, ShapeError
from jax_ops._kernels.formats import CODES, E8M0, FLOAT32
from jax_ops._kernels.jobs.quantization import refuse_gradient
from jax_ops._kernels.xla import quantize as xla
from jax_ops._ops import arguments, block_sizes, eager, scalars
from jax_ops._ops.arguments import FLOATS, INTEGERS, OFFSETS, Axes
from jax_ops._ops.in_groups import in_groups
from jax_ops._ops.scheme import as_format, as_size, check_shards
from jax_ops._record import admit

_VALUES = tuple(dict.fromkeys((*INTEGERS, *CODES)))
_SCALES = (*FLOATS, E8M0)
_DTypes = tuple[np.dtype, ...]
_Blocks = tuple[int, ...] | None


def quantize(
    x: ArrayLike,
    scale: ArrayLike,
    offset: ArrayLike | None = None,
    *,
    dtype: DTypeLike = jnp.int8,
    group_size: Axes = None,
) -> Array:
    """The codes `x / scale + offset`, computed in float32, rounded to even and saturated.

    Args:
        x: Floats.
        scale: The step between codes. It broadcasts against `x`.
        offset: Where 0 lies among the codes, if not at 0. It broadcasts too.
        dtype: A code type of 8 or 4 bits. Those that have no NaN take 0 for it.
        group_size: For a scale and an offset with a number for each group: one length for the axes
            on which they have several groups, or one for each axis. The last group may be short.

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
    parameters, blocks = _in_groups("quantize", array, scale, offset, group_size)
    _admit("quantize", array, parameters, codes, blocks)
    return _statically("quantize", array, *parameters, codes, blocks)


def dequantize(
    values: ArrayLike,
    scale: ArrayLike,
    offset: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    group_size: Axes = None,
) -> Array:
    """`(values - offset) * scale`, computed in float32.

    Args:
        values: Codes, or integers of any width.
        scale: The step between codes. It broadcasts against `values`.
        offset: Where 0 lies among the codes, if not at 0. It broadcasts too.
        dtype: A float type, by default that of `scale`, or float32 if that is E8M0.
        group_size: For a scale and an offset with a number for each group: one length for the axes
            on which they have several groups, or one for each axis. The last group may be short.

    >>> dequantize(jnp.array([127, -128], "int8"), 0.5, -128).tolist()
    [127.5, 0.0]
    """
    array = arguments.as_array("dequantize", "values", values, _VALUES)
    parameters, blocks = _in_groups("dequantize", array, scale, offset, group_size)
    if dtype is None:
        dtype = FLOAT32 if parameters[0].dtype == E8M0 else parameters[0].dtype
    result = arguments.as_dtype("dequantize", dtype, FLOATS)
    _admit("dequantize", array, parameters, result, blocks)
    return _statically("dequantize", array, *parameters, result, blocks)


def _admit(operator: str, x: Any, parameters: Any, dtype: np.dtype, blocks: _Blocks) -> None:
    groups: dict[str, Any] = {"group_size": blocks} if blocks else {}
    admit(operator, x, *parameters, dtype=dtype, **groups)


def _as_parameter(operator: str, name: str, value: Any, dtypes: _DTypes) -> Any:
    if isinstance(value, int | float | np.int64) or getattr(value, "weak_type", False):
        return scalars.as_scalar(operator, name, value, FLOAT32).astype(FLOAT32)
    return arguments.as_array(operator, name, value, dtypes)


def as_parameters(
    operator: str, x: Any, scale: Any, offset: Any, scales: _DTypes = FLOATS
) -> tuple[Any, Any]:
    """A scale and perhaps an offset, as arrays that broadcast to the shape of `x`."""

    def parameter(name: str, value: Any, dtypes: _DTypes) -> Any:
        value = _as_parameter(operator, name, value, dtypes)
        if arguments.broadcast_shape(operator, input=x, **{name: value}) != x.shape:
            raise ShapeError(
                f"{operator}: {name} has shape {value.shape}, which would enlarge the input's "
                f"shape {x.shape}. It must broadcast to that shape."
            )
        return value

    scale = parameter("scale", scale, scales)
    return scale, None if offset is None else parameter("offset", offset, OFFSETS)


def _in_groups(
    operator: str, x: Any, scale: Any, offset: Any, group_size: Any
) -> tuple[tuple[Any, Any], _Blocks]:
    """The scale and the offset, and with a `group_size` the length of a block on each axis."""
    if group_size is None:
        try:
            return as_parameters(operator, x, scale, offset, _SCALES), None
        except ShapeError as error:
            raise ShapeError(f"{error} With a number for each group, pass group_size.") from None
    given = {"scale": _as_parameter(operator, "scale", scale, _SCALES)}
    if offset is not None:
        given["offset"] = _as_parameter(operator, "offset", offset, OFFSETS)
    counts = arguments.broadcast_shape(operator, **given)
    counts = (1,) * (x.ndim - len(counts)) + counts
    if arguments.is_several(group_size) and len(group_size) == len(counts):
        sizes = [size if size is None else as_size(operator, size) for size in group_size]
        # A single number broadcasts against the groups.
        group_size = [None if n == 1 else size for n, size in zip(counts, sizes, strict=True)]
    known = block_sizes.stated(x, jax.ShapeDtypeStruct(counts, FLOAT32), group_size, operator)
    blocks = block_sizes.resolve(operator, x.shape, counts, known)
    for axis, size in enumerate(blocks):
        check_shards(operator, x, axis, max(size, 1))
    return (given["scale"], given.get("offset")), blocks


@eager.jit(0, 4, 5, 6, tells=True)
def _statically(
    operator: str,
    x: Array,
    scale: Array,
    offset: Any,
    dtype: np.dtype,
    blocks: _Blocks,
    alone: bool,
) -> Array:
    sizes = blocks or x.shape
    return in_groups(operator, _formula, (operator, dtype), x, (scale, offset), sizes, alone)


def _formula(operator: str, dtype: np.dtype, *arrays: Any) -> Array:
    formula: Any = _without_gradient if operator == "quantize" else xla.dequantize
    return formula(*arrays, dtype)


_without_gradient = jax.custom_jvp(xla.quantize, nondiff_argnums=(3,))
_without_gradient.defjvp(lambda *_: refuse_gradient("quantize"))
