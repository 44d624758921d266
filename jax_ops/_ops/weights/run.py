"""`with_quantized_weights`."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax

from jax_ops import _record
from jax_ops._kernels import compat
from jax_ops._ops import matmul
from jax_ops._ops.quantized_array import like
from jax_ops._ops.weights import meshes, tracing
from jax_ops._ops.weights.survey import is_unchanged, survey
from jax_ops._ops.weights.tracing import Call, is_array, is_quantized
from jax_ops._ops.weights.view import NAME, View
from jax_ops._ops.weights.walk import Walk

_R = TypeVar("_R")


def with_quantized_weights(
    fn: Callable[..., _R], *, activations: str = "float"
) -> Callable[..., _R]:
    """`fn`, taking `QuantizedArray`s wherever it took float arrays.

    A product or a lookup reads the codes, also after a transpose, a reshape or a slice, and inside
    loops and calls. Any other use gets the floats, and a `plan` names it. Each call traces `fn`, so
    put the result under `jit` or `fuse`.

    Args:
        fn: Any function that JAX can trace, or a module that holds its weights.
        activations: What becomes of the other operand of a product, as in `quantized_matmul`.

    >>> w = dynamic_quantize(jnp.array([[127.0, 1], [0, 254]]))
    >>> with_quantized_weights(lambda w, x: jnp.einsum("nk,k", w, x))(w, jnp.ones(2)).tolist()
    [128.0, 254.0]
    """
    tracing.require_callable(NAME, fn)
    walk = Walk(matmul.as_activations(NAME, activations))

    @functools.wraps(fn, updated=())
    def with_codes(*args: Any, **kwargs: Any) -> Any:
        call = Call.of(NAME, fn, args, kwargs)
        is_coded = [any(map(is_quantized, leaves)) for leaves in call.leaves]
        if not any(is_coded):
            return fn(*args, **kwargs)
        operands = {
            (i, j): View.of(x, call.dtype_of(i, x)) if is_quantized(x) else x
            for i, leaves in enumerate(call.leaves)
            for j, x in enumerate(leaves)
            if isinstance(x, jax.Array) or (is_coded[i] and (is_quantized(x) or is_array(x)))
        }
        types = {at: tracing.type_of(x) for at, x in operands.items()}
        jaxpr, build = call.trace(types, keeps_state=True)
        if record := _record.current():
            names = call.names(fn)
            _report(record, jaxpr, {names[i][j]: x for (i, j), x in operands.items()})
        given = {id(x): call.leaves[i][j] for (i, j), x in operands.items()}
        results = walk.run(jaxpr, list(operands.values()))
        return build([given[id(x)] if id(x) in given else _as_result(walk, x) for x in results])

    return with_codes


def _as_result(walk: Walk, x: Any) -> Any:
    """A weight that is handed back stays quantised."""
    if not (isinstance(x, View) and is_unchanged(x)):
        return walk.floats(x, "it is a result")
    mesh, spec = x.aval.sharding.mesh, x.aval.sharding.spec
    if jax.typeof(x.array.values).sharding.mesh == mesh:
        return x.array
    split = meshes.automatically(x.aval, lambda array: meshes.split(array, mesh, spec), x.array)
    return like(x.array, meshes.placed(split, mesh, spec))


def _report(record: _record.Record, jaxpr: Any, operands: dict[str, Any]) -> None:
    """Tell a plan which weights are dequantised."""
    own = [
        replace(x, leaf=i) if isinstance(x, View) else x for i, x in enumerate(operands.values())
    ]
    uses = survey(compat.without_dead_code(jaxpr), lambda: own, len(own))
    for name, use in zip(operands, uses, strict=True):
        record.dequantized.update(dict.fromkeys((name, reason) for reason in use.dequantized))
