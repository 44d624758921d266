"""`x @ q` and `q @ x`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jax_ops._errors import ShapeError
from jax_ops._kernels.formats import FLOAT32
from jax_ops._ops import arguments
from jax_ops._ops.quantized_array import QuantizedArray
from jax_ops._ops.weights.tracing import as_operand, type_of
from jax_ops._ops.weights.walk import Walk

_NAME = "QuantizedArray.__matmul__"


def matmul(left: Any, right: Any) -> Array:
    """`jnp.matmul`, in the dtype of the floats."""
    operands = [
        x if isinstance(x, QuantizedArray) else arguments.as_array(_NAME, "x", x, arguments.FLOATS)
        for x in (left, right)
    ]
    dtype = next((x.dtype for x in operands if not isinstance(x, QuantizedArray)), FLOAT32)
    return _run(*(as_operand(x, dtype) if isinstance(x, QuantizedArray) else x for x in operands))


@jax.jit
def _run(*operands: Any) -> Array:
    types = list(map(type_of, operands))
    try:
        jaxpr = jax.make_jaxpr(jnp.matmul)(*types)
    except (TypeError, ValueError) as error:
        shapes = " by ".join(str(x.shape) for x in types)
        raise ShapeError(f"{_NAME}: cannot multiply {shapes}: {error}") from None
    return Walk("float").run(jaxpr, operands)[0]
