"""A note in the jaxpr for each operator call, which vmap turns into the call on the whole array.

An operator sees only one example, and under `vmap(jit(f))` nothing tells it otherwise.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from jax_ops._chips import check
from jax_ops._chips.call import Call
from jax_ops._chips.product import Product
from jax_ops._kernels import compat

mark_p = Primitive("jax_ops_mark")
mark_p.multiple_results = True


def require_so_far(call: Call, product: Product | None) -> None:
    """Raise if `product` refuses the call, unless a vmap around it may yet give it more axes."""
    if product is not None:
        check.require(call, product, spare_axes=compat.enclosing_vmaps())


def bind(call: Call, product: Product | None, operands: Sequence[Any]) -> None:
    traced = {i: x for i, x in enumerate(operands) if isinstance(x, jax.core.Tracer)}
    mark_p.bind(*traced.values(), places=tuple(traced), call=call, made_as=call, product=product)


def _run(*_: Any, call: Call, product: Product | None, **__: Any) -> list[Any]:
    require_so_far(call, product)
    return []


def _batch(operands: Sequence[Any], axes: Sequence[int | None], call: Call, **params: Any) -> Any:
    for place, x, axis in zip(params["places"], operands, axes, strict=True):
        call = call if axis is None else call.with_axis(place, axis, x.shape[axis])
    require_so_far(call, params["product"])
    return mark_p.bind(*operands, call=call, **params), []


def _keep_if_refused(*arguments: Any) -> tuple[list[bool], Any]:
    """A call that was let through for a vmap's sake may be reused from JAX's cache without one."""
    equation = arguments[-1]  # versions of JAX differ in what comes before it
    call, product = equation.params["call"], equation.params["product"]
    is_refused = product is not None and check.refusal(call, product) is not None
    kept = equation.replace(invars=[], params=equation.params | {"places": ()})
    return [False] * len(equation.invars), kept if is_refused else None


def _lower(_ctx: Any, *_: Any, call: Call, product: Product | None, **__: Any) -> list[Any]:
    if product is not None:
        check.require(call, product)
    return []


mark_p.def_impl(_run)
mark_p.def_abstract_eval(lambda *_, **__: [])
batching.primitive_batchers[mark_p] = _batch
ad.primitive_jvps[mark_p] = lambda operands, _, **params: (mark_p.bind(*operands, **params), [])
ad.primitive_transposes[mark_p] = lambda _, *operands, **__: [None] * len(operands)
partial_eval.dce_rules[mark_p] = _keep_if_refused
mlir.register_lowering(mark_p, _lower)
