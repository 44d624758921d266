"""The matrix product of quantised operands."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_ops._errors import DTypeError, ShapeError
from jax_ops._kernels.dispatch import primitive
from jax_ops._kernels.dispatch.sharding import mesh_axes
from jax_ops._kernels.formats import CODES, FLOAT32, FORMATS
from jax_ops._kernels.jobs.quantization import Quantization
from jax_ops._kernels.xla import matmul as xla
from jax_ops._kernels.xla.quantize import whole_scale
from jax_ops._kernels.xla.rounding import convert
from jax_ops._ops import arguments, scalars
from jax_ops._ops.arguments import FLOATS
from jax_ops._ops.quantized_array import QuantizedArray, blocks, checked
from jax_ops._products.target import admit

_NAME = "quantized_matmul"


def quantized_matmul(
    x: ArrayLike | QuantizedArray,
    w: QuantizedArray,
    bias: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Array:
    """`x @ w + bias` for `x` of shape [..., K] and `w` of shape [K, N], quantised with `axis=0`.

    A float `x` is quantised per row, symmetrically, to the code type of `w` (int8 for uint8 and
    4-bit codes), and gets a straight-through gradient. Integer codes are summed in int32, in pieces
    where K is long enough to overflow it. fp8 codes, scales and the bias are computed in float32.
    `dtype` defaults to that of `x`, or float32 for a quantised `x`.
    """
    if not isinstance(w, QuantizedArray):
        raise DTypeError(
            f"{_NAME}: w must be a QuantizedArray, but got {type(w).__name__}. Quantise float "
            "weights once with dynamic_quantize(w, axis=0)."
        )
    w = checked(_NAME, w)
    rows: Any
    if isinstance(x, QuantizedArray):
        rows, default = checked(_NAME, x), FLOAT32
    else:
        rows = arguments.as_array(_NAME, "x", x, FLOATS)
        default = rows.dtype
    _check_shapes(rows, w)
    if bias is not None:
        bias = _as_bias(bias, (*rows.shape[:-1], w.shape[1]))
    result = arguments.as_dtype(_NAME, default if dtype is None else dtype, FLOATS)
    admit(_NAME, rows.values if isinstance(rows, QuantizedArray) else rows, w.values, dtype=result)
    return _jitted(rows, w, bias, result)


def _check_shapes(x: Any, w: QuantizedArray) -> None:
    if len(w.shape) != 2 or x.shape[-1:] != w.shape[:1] or w.shape[0] == 0:
        raise ShapeError(
            f"{_NAME}: x has shape {x.shape} and w has shape {w.shape}, but they must be [..., K] "
            "and [K, N] with K at least 1. For a stack of matrices use jax.vmap."
        )
    for name, operand, axis in (("x", x, -1), ("w", w, 0)):
        if isinstance(operand, QuantizedArray) and operand.scale.shape[axis] == w.shape[0] > 1:
            raise ShapeError(
                f"{_NAME}: {name} of shape {operand.shape} has scales of shape "
                f"{operand.scale.shape}, one for each term of the sum, so its codes cannot be "
                f"added up. Quantise it along the contracted axis: dynamic_quantize({name}, "
                f"axis={axis}), with a group_size above 1 if any."
            )


def _as_bias(bias: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(bias, int | float):
        return scalars.as_scalar(_NAME, "bias", bias, FLOAT32)
    bias = arguments.as_array(_NAME, "bias", bias, FLOATS)
    aligned = zip(bias.shape[::-1], shape[::-1], strict=False)
    if bias.ndim > len(shape) or any(have not in (1, want) for have, want in aligned):
        raise ShapeError(
            f"{_NAME}: bias has shape {bias.shape}, but must be {shape[-1:]} or broadcast to the "
            f"result's shape {shape}."
        )
    return bias


@functools.partial(jax.jit, static_argnums=3)
def _jitted(x: Any, w: QuantizedArray, bias: Array | None, dtype: np.dtype) -> Array:
    floats = None
    if not isinstance(x, QuantizedArray):
        # The job is bound directly: to a target this is one call, not a quantisation as well.
        job = Quantization((x.ndim - 1,), FORMATS[CODES[w.dtype].activations])
        floats, x = x, QuantizedArray(*primitive.bind(job, None, lax.stop_gradient(x)))

    left, right = jax.typeof(x.values).sharding, jax.typeof(w.values).sharding
    mesh = right.mesh if left.mesh.empty else left.mesh
    contracted = {*mesh_axes(left.spec[-1]), *mesh_axes(right.spec[0]), *mesh.auto_axes}
    shards = math.prod(mesh.shape[axis] for axis in contracted)
    rows = tuple(left.spec)[:-1]
    taken = {axis for entry in rows for axis in mesh_axes(entry)}
    spec = (*rows, tuple(axis for axis in mesh_axes(right.spec[1]) if axis not in taken) or None)
    product = functools.partial(xla.product, blocks=(blocks(x), blocks(w)), shards=shards)
    coded = (xla.Coded(q.values, whole_scale(q.scale, q.divisor), q.offset) for q in (x, w))
    result = _sharded_by_xla(product, mesh, spec)(*coded)
    if floats is not None:
        result = _straight_through(result, floats, w)
    if bias is not None:
        bias = arguments.with_rank(bias.astype(jnp.float32), result.ndim)
        if mesh.explicit_axes and bias.ndim:
            fitting = (None if n == 1 else entry for entry, n in zip(spec, bias.shape, strict=True))
            bias = jax.sharding.reshard(bias, NamedSharding(mesh, PartitionSpec(*fitting)))
        result = result + bias
    return convert(result, dtype)


def _sharded_by_xla(function: Callable[..., Array], mesh: Any, spec: Any) -> Callable[..., Array]:
    """`function`, free of the rules of an explicit mesh, and with a result sharded as `spec`.

    JAX's own dot asks how to shard its result when K is split, and has no rule for groups. Nothing
    that `x` or the bias move belongs inside: JAX cannot transpose it on a partly manual mesh.
    """
    if not mesh.explicit_axes:
        return function
    sharding = NamedSharding(mesh, PartitionSpec(*spec))
    return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=sharding)


@jax.custom_jvp
def _straight_through(result: Array, x: Array, w: QuantizedArray) -> Array:
    """`result`, which also moves with `x` as `x @ w.dequantize()` does."""
    return result


@functools.partial(_straight_through.defjvp, symbolic_zeros=True)
def _straight_through_jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
    (result, x, w), (result_dot, x_dot, _) = primals, tangents
    terms = [] if isinstance(result_dot, SymbolicZero) else [result_dot]
    if not isinstance(x_dot, SymbolicZero):
        sharding = jax.typeof(result).sharding
        explicit = sharding if sharding.mesh.explicit_axes else None
        spec = jax.typeof(w.values).sharding.spec
        weights = _sharded_by_xla(QuantizedArray.dequantize, sharding.mesh, spec)(w)
        terms.append(xla.dot(x_dot.astype(jnp.float32), weights, jnp.float32, explicit))
    return _straight_through(result, x, w), sum(terms, jnp.zeros_like(result))
