"""The matrix product of quantised operands."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_ops._errors import ArgumentError, DTypeError, ShapeError
from jax_ops._kernels.dispatch import primitive
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.formats import CODES, FLOAT32, FORMATS
from jax_ops._kernels.jobs.matmul import Matmul
from jax_ops._kernels.xla.coded import Coded
from jax_ops._kernels.xla.rounding import convert
from jax_ops._ops import arguments, dynamic, scalars
from jax_ops._ops.arguments import FLOATS
from jax_ops._ops.quantized_array import QuantizedArray, blocks, checked, parts
from jax_ops._ops.scheme import Scheme, as_scheme
from jax_ops._record import admit

_NAME = "quantized_matmul"
_ACTIVATIONS = ("per_row", "per_group", "float")
_GROUP = 32


def quantized_matmul(
    x: ArrayLike | QuantizedArray,
    w: QuantizedArray,
    bias: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
    activations: str = "per_row",
    transposed: bool = False,
    implementation: str | None = None,
) -> Array:
    """`x @ w + bias`, reading the codes of `w` as they are stored.

    Args:
        x: Floats or a `QuantizedArray`, of shape [..., K].
        w: [K, N], quantised along K. With `activations="float"`, along any axis.
        bias: Floats that broadcast against the result, added in float32.
        dtype: Of the result. The default is that of `x`, or float32 for a quantised `x`.
        activations: What becomes of a float `x`. "per_row" quantises each row, and "per_group"
            each group of `w`, or else each 32 values. The codes are symmetric: fp8 beside fp8
            weights, and int8 beside any other. Both pass the gradient straight through. "float"
            multiplies `x` as it is, in float32.
        transposed: Whether `w` is [N, K], as checkpoints and tied embeddings hold it.
        implementation: "native" or "xla", or None for the faster one.

    >>> w = dynamic_quantize(jnp.array([[127.0, 1], [0, 254]]))
    >>> quantized_matmul(jnp.array([1.0, 2]), w, activations="float", transposed=True).tolist()
    [129.0, 508.0]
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
    transposed = arguments.as_flag(_NAME, "transposed", transposed)
    _check_shapes(rows, w, transposed)
    activations = as_activations(_NAME, activations)
    _check_codes(rows, w, activations, transposed)
    scheme = scheme_of_rows(rows, w, activations, transposed)
    if bias is not None:
        bias = _as_bias(bias, (*rows.shape[:-1], w.shape[not transposed]))
    result = arguments.as_dtype(_NAME, default if dtype is None else dtype, FLOATS)
    backend = arguments.as_implementation(_NAME, implementation)
    if scheme:
        dynamic.admit_scheme(rows, scheme)
    values = rows.values if isinstance(rows, QuantizedArray) else rows
    admit(_NAME, values, w.values, dtype=result, transposed=transposed)
    return _jitted(rows, w, bias, result, scheme, transposed, backend)


def _check_shapes(x: Any, w: QuantizedArray, transposed: bool) -> None:
    k = int(transposed)
    if w.ndim != 2 or x.shape[-1:] != (w.shape[k],) or w.shape[k] == 0:
        fits_other = w.ndim == 2 and x.shape[-1:] == (w.shape[1 - k],) != (0,)
        hint = (
            f"Pass transposed={not k}." if fits_other else "For a stack of matrices use jax.vmap."
        )
        raise ShapeError(
            f"{_NAME}: x has shape {x.shape} and w has shape {w.shape}, but they must be [..., K] "
            f"and {'[N, K]' if k else '[K, N]'} with K at least 1. {hint}"
        )


def as_activations(operator: str, activations: Any) -> str:
    if not isinstance(activations, str) or activations.lower() not in _ACTIVATIONS:
        raise ArgumentError(
            f"{operator}: activations must be one of {', '.join(map(repr, _ACTIVATIONS))}, but got "
            f"{activations!r}."
        )
    return activations.lower()


def scales_each_term(operand: QuantizedArray, axis: int) -> bool:
    """Whether its codes cannot be added up along this axis."""
    return operand.scale.shape[axis] == operand.shape[axis] > 1


def _check_codes(x: Any, w: QuantizedArray, activations: str, transposed: bool) -> None:
    if isinstance(x, QuantizedArray) and activations != "per_row":
        raise ArgumentError(
            f"{_NAME}: activations={activations!r} says what becomes of a float x, but x is "
            "already quantised. Leave the option out, or pass the floats."
        )
    for name, operand, axis in (("x", x, -1), ("w", w, int(transposed))):
        is_added = isinstance(operand, QuantizedArray) and activations != "float"
        if is_added and scales_each_term(operand, axis):
            raise ShapeError(
                f"{_NAME}: {name} of shape {operand.shape} has scales of shape "
                f"{operand.scale.shape}, one for each term of the sum, so its codes cannot be "
                f"added up. Quantise it along the contracted axis: dynamic_quantize({name}, "
                f"axis={axis}), with a group_size above 1 if any. Or pass a float x and "
                "activations='float'."
            )


def scheme_of_rows(x: Any, w: QuantizedArray, activations: str, transposed: bool) -> Scheme | None:
    """How `x` is to be quantised, if at all."""
    if isinstance(x, QuantizedArray) or activations == "float":
        return None
    k = -1 if transposed else -2
    group = blocks(w)[k] if w.scale.shape[k] > 1 else _GROUP
    form = FORMATS[CODES[w.dtype].activations]
    return as_scheme(_NAME, x, -1, form, None, group if activations == "per_group" else None)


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


def _coded(x: Any) -> Coded:
    if isinstance(x, QuantizedArray):
        return Coded(*parts(x), blocks(x))
    return Coded(convert(x, FLOAT32), None, None, None, (*[1] * (x.ndim - 1), x.shape[-1]))


def _job(
    x: Any, w: QuantizedArray, picks: Any, transposed: bool, backend: Backend | None
) -> tuple[Matmul, list[Array]]:
    weights = _coded(w)
    for _ in range(x.ndim + 1 - w.ndim):
        weights = weights.with_axis(0)
    picks = None if picks is None else picks[..., None, None]
    return Matmul.of(_coded(x).with_axis(-1 - transposed), weights, picks, transposed, backend)


def multiply(
    x: Any,
    w: QuantizedArray,
    picks: Array | None,
    scheme: Scheme | None,
    transposed: bool,
    backend: Backend | None,
) -> Array:
    """The product in float32. The stack of `w`, or of its `picks`, broadcasts against the rows."""
    rows = dynamic.quantized(lax.stop_gradient(x), scheme, backend) if scheme else x
    job, operands = _job(rows, w, picks, transposed, backend)
    result = jnp.squeeze(primitive.bind(job, backend, *operands)[0], job.contracted)
    return _straight_through(result, x, w, picks, transposed, backend) if scheme else result


@functools.partial(jax.jit, static_argnums=(3, 4, 5, 6))
def _jitted(
    x: Any,
    w: QuantizedArray,
    bias: Array | None,
    dtype: np.dtype,
    scheme: Scheme | None,
    transposed: bool,
    backend: Backend | None,
) -> Array:
    result = multiply(x, w, None, scheme, transposed, backend)
    if bias is not None:
        bias = arguments.with_rank(bias.astype(jnp.float32), result.ndim)
        sharding = jax.typeof(result).sharding
        if sharding.mesh.explicit_axes and bias.ndim:
            pairs = zip(sharding.spec, bias.shape, strict=True)
            fitting = PartitionSpec(*(None if n == 1 else entry for entry, n in pairs))
            bias = jax.sharding.reshard(bias, NamedSharding(sharding.mesh, fitting))
        result = result + bias
    return convert(result, dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(4, 5))
def _straight_through(
    result: Array, x: Array, w: QuantizedArray, picks: Any, transposed: bool, backend: Any
) -> Array:
    """`result`, which also moves with `x` as `x @ w.dequantize()` does."""
    return result


@functools.partial(_straight_through.defjvp, symbolic_zeros=True)
def _straight_through_jvp(
    transposed: bool, backend: Any, primals: Any, tangents: Any
) -> tuple[Array, Array]:
    (result, x, w, picks), (result_dot, x_dot, *_) = primals, tangents
    terms = [] if isinstance(result_dot, SymbolicZero) else [result_dot]
    if not isinstance(x_dot, SymbolicZero):
        job, operands = _job(x, w, picks, transposed, backend)
        rows = jnp.expand_dims(x_dot.astype(FLOAT32), job.columns)
        terms.append(jnp.squeeze(job.times_weights(rows, operands, result), job.contracted))
    return _straight_through(*primals, transposed, backend), sum(terms, jnp.zeros_like(result))
