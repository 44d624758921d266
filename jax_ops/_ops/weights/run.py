"""`with_quantized_weights`."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import jax

from jax_ops import _record
from jax_ops._kernels import compat
from jax_ops._ops import arguments, matmul
from jax_ops._ops.quantized_array import like
from jax_ops._ops.weights import meshes
from jax_ops._ops.weights.survey import survey
from jax_ops._ops.weights.tracing import Call, Place, is_quantized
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
    arguments.require_callable(NAME, fn)
    walk = Walk(matmul.as_activations(NAME, activations))

    @functools.wraps(fn, updated=())
    def with_codes(*args: Any, **kwargs: Any) -> Any:
        call = Call.of(NAME, fn, args, kwargs)
        if not any(is_quantized(x) for leaves in call.leaves for x in leaves):
            return fn(*args, **kwargs)
        operands = call.operands()
        jaxpr, build = call.trace(operands, keeps_state=True)
        if record := _record.current():
            _report(record, call, jaxpr, operands)

        def run(operands: list[Any]) -> list[Any]:
            return [_as_result(walk, x) for x in walk.run(jaxpr, operands)]

        # Views on an explicit mesh have automatic types, which JAX cannot mix with others eagerly.
        if any(aval.sharding.mesh.explicit_axes for aval in jaxpr.in_avals):
            run = jax.jit(run, inline=compat.INLINE_WHEN_TRACED)
        return build(run(list(operands.values())))

    return with_codes


def _as_result(walk: Walk, x: Any) -> Any:
    """A weight that is handed back stays quantised."""
    if not (isinstance(x, View) and x.is_as_given):
        return walk.floats(x, "it is a result")
    mesh, spec = x.aval.sharding.mesh, x.aval.sharding.spec
    if x.is_plain and jax.typeof(x.array.values).sharding.mesh == mesh:
        return x.array
    split = meshes.automatically(x.aval, lambda x: meshes.split(x.settled().array, mesh, spec), x)
    return like(x.array, meshes.placed(split, mesh, spec))


def _report(record: _record.Record, call: Call, jaxpr: Any, operands: dict[Place, Any]) -> None:
    """Tell a plan which weights are dequantised."""
    own = [
        replace(x, leaf=i) if isinstance(x, View) else x for i, x in enumerate(operands.values())
    ]
    paths = list(map(call.paths, range(len(call.parts))))
    uses = survey(compat.without_dead_code(jaxpr), lambda: own, len(own))
    for (i, j), use in zip(operands, uses, strict=True):
        record.dequantized.update(
            ((call.name(i, paths[i][j]), why), None) for why in use.dequantized
        )
