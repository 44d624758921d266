"""Static and dynamic quantisation."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jax_ops._errors import ArgumentError, ShapeError
from jax_ops._kernels.dispatch import primitive
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.dispatch.sharding import mesh_axes
from jax_ops._kernels.formats import FORMATS
from jax_ops._kernels.jobs.quantization import Quantization, refuse_gradient
from jax_ops._kernels.xla import quantize as xla
from jax_ops._ops import alone, arguments, scalars
from jax_ops._ops.arguments import FLOAT8S, FLOATS, INTEGERS, NUMBERS, Axes
from jax_ops._ops.quantized_array import QuantizedArray
from jax_ops._products.target import admit

_FLOAT32 = np.dtype(np.float32)


def quantize(
    x: ArrayLike, scale: ArrayLike, offset: ArrayLike | None = None, *, dtype: DTypeLike = jnp.int8
) -> Array:
    """The codes `x / scale + offset`, computed in float32, rounded to even and saturated.

    `scale` and `offset` broadcast against `x`. For integer codes NaN gives 0.
    """
    array = arguments.as_array("quantize", "x", x, FLOATS)
    codes = arguments.as_dtype("quantize", dtype, FORMATS)
    parameters = _parameters("quantize", array, scale, offset)
    admit("quantize", array, *parameters, dtype=codes)
    return _statically(_without_gradient, array, *parameters, codes)


def dequantize(
    values: ArrayLike,
    scale: ArrayLike,
    offset: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Array:
    """`(values - offset) * scale`, computed in float32. `dtype` defaults to that of `scale`."""
    array = arguments.as_array("dequantize", "values", values, INTEGERS + FLOAT8S)
    parameters = _parameters("dequantize", array, scale, offset)
    if dtype is None:
        dtype = parameters[0].dtype
    result = arguments.as_dtype("dequantize", dtype, FLOATS)
    admit("dequantize", array, *parameters, dtype=result)
    return _statically(xla.dequantize, array, *parameters, result)


def _parameters(operator: str, x: Any, scale: Any, offset: Any) -> tuple[Any, Any]:
    def parameter(name: str, value: Any, dtypes: tuple[np.dtype, ...]) -> Any:
        if isinstance(value, int | float | np.int64) or getattr(value, "weak_type", False):
            value = scalars.as_scalar(operator, name, value, _FLOAT32).astype(_FLOAT32)
        else:
            value = arguments.as_array(operator, name, value, dtypes)
        if arguments.broadcast_shape(operator, input=x, **{name: value}) != x.shape:
            raise ShapeError(
                f"{operator}: {name} has shape {value.shape}, which would enlarge the input's "
                f"shape {x.shape}. It must broadcast to that shape."
            )
        return value

    scale = parameter("scale", scale, FLOATS)
    return scale, None if offset is None else parameter("offset", offset, NUMBERS)


@alone.jit(0, 4)
def _statically(formula: Any, x: Array, scale: Array, offset: Any, dtype: np.dtype) -> Array:
    parameters = jax.tree.map(lambda p: arguments.with_rank(p, x.ndim), (scale, offset))
    return formula(x, *parameters, dtype)


_without_gradient = jax.custom_jvp(xla.quantize, nondiff_argnums=(3,))
_without_gradient.defjvp(lambda *_: refuse_gradient("quantize"))


def dynamic_quantize(
    x: ArrayLike,
    axis: Axes = -1,
    *,
    asymmetric: bool = False,
    dtype: DTypeLike = jnp.int8,
    group_size: int | None = None,
    implementation: str | None = None,
) -> QuantizedArray:
    """Quantise each slice over `axis` with a scale taken from its own values, in float32.

    `axis` may be several axes, or None for one scale. `group_size` splits a single axis into
    groups with a scale each. uint8 codes are asymmetric only, and fp8 codes symmetric only.
    A slice that holds NaN or an infinity gets zero codes and a NaN scale.
    """
    return quantize_as("dynamic_quantize", x, axis, asymmetric, dtype, group_size, implementation)


def quantize_as(
    operator: str,
    x: ArrayLike,
    axis: Axes,
    asymmetric: bool,
    dtype: DTypeLike,
    group_size: int | None,
    implementation: str | None,
) -> QuantizedArray:
    """`dynamic_quantize`, with errors in the name of the operator that the user called."""
    array = arguments.as_array(operator, "x", x, FLOATS)
    axes = arguments.as_axes(operator, axis, array.shape)
    asymmetric = arguments.as_flag(operator, "asymmetric", asymmetric)
    codes = arguments.as_dtype(operator, dtype, FORMATS)
    backend = arguments.as_implementation(operator, implementation)
    if not asymmetric and not FORMATS[codes].symmetric:
        raise ArgumentError(f"{operator}: {codes} has no negative codes; pass asymmetric=True.")
    if asymmetric and not FORMATS[codes].asymmetric:
        raise ArgumentError(f"{operator}: {codes} is symmetric only; asymmetric takes int8, uint8.")
    if group_size is not None:
        group_size = _group_size(operator, group_size, array, axes)
    admit(
        "dynamic_quantize",
        array,
        axes=axes,
        asymmetric=asymmetric,
        dtype=codes,
        group_size=group_size,
    )
    return _dynamically(array, axes, asymmetric, codes, group_size, backend)


def _group_size(operator: str, value: Any, x: Any, axes: tuple[int, ...]) -> int:
    shape = x.shape
    size = arguments.as_integer(operator, "group_size", value)
    if size < 1:
        raise ArgumentError(f"{operator}: group_size must be positive, but got {size}.")
    if len(axes) != 1:
        raise ArgumentError(f"{operator}: group_size needs a single axis, but got axes {axes}.")
    if shape[axes[0]] % size:
        raise ShapeError(
            f"{operator}: group_size {size} does not divide the length {shape[axes[0]]} of axis "
            f"{axes[0]} in shape {shape}."
        )
    sharding = jax.typeof(x).sharding  # its own `shard_shape` fails inside `shard_map`
    names = mesh_axes(sharding.spec[axes[0]])
    on_device = shape[axes[0]] // math.prod(sharding.mesh.shape[name] for name in names)
    if size != shape[axes[0]] and on_device % size:
        raise ShapeError(
            f"{operator}: group_size {size} does not divide the {on_device} elements of axis "
            f"{axes[0]} that each device holds. On an explicit mesh, choose a size that does or "
            "shard another axis."
        )
    return size


@functools.partial(jax.jit, static_argnums=(1, 2, 3, 4, 5))
def _dynamically(
    x: Array,
    axes: tuple[int, ...],
    asymmetric: bool,
    dtype: np.dtype,
    group_size: int | None,
    backend: Backend | None,
) -> QuantizedArray:
    if group_size is None or group_size == x.shape[axes[0]]:
        return QuantizedArray(*primitive.bind(Quantization(axes, asymmetric, dtype), backend, x))
    (axis,) = axes
    groups = x.reshape(
        *x.shape[:axis], x.shape[axis] // group_size, group_size, *x.shape[axis + 1 :]
    )
    job = Quantization((axis + 1,), asymmetric, dtype)
    codes, *parameters = primitive.bind(job, backend, groups)
    return QuantizedArray(codes.reshape(x.shape), *(p.squeeze(axis + 1) for p in parameters))
