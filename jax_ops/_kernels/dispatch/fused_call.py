"""A call that runs one jaxpr and is transformed as another, which gives the same results.

`fast` holds a kernel. `plain` is the user's function, with its custom derivatives and its checks,
so each transformation does here what it does under `jax.jit`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jax_ops._kernels import compat

fused_call_p = Primitive("jax_ops_fused_call")
fused_call_p.multiple_results = True


def bind(
    *operands: Array, plain: Any, fast: Any, insist: bool, on_plain: Callable[[str], None]
) -> list[Array]:
    """The results of two closed jaxprs of the same types.

    A derivative needs the plain values, so a kernel would compute them a second time, and does so
    only if `insist` is set. `on_plain` is told what has made `plain` run.
    """
    return fused_call_p.bind(*operands, plain=plain, fast=fast, insist=insist, on_plain=on_plain)


def _batch(
    axis_data: Any, operands: Sequence[Array], axes: Any, *, plain: Any, fast: Any, **params: Any
) -> tuple[list[Array], list[int | None]]:
    if all(axis is None for axis in axes):
        results = bind(*operands, plain=plain, fast=fast, **params)
        return results, [None] * len(results)
    own, natural = (compat.batch_jaxpr2(j, axis_data, tuple(axes))[1] for j in (plain, fast))
    of_fast = [p if f is None else f for p, f in zip(own, natural, strict=True)]
    wanted = [None if p is None else f for p, f in zip(own, of_fast, strict=True)]
    plain, _ = compat.batch_jaxpr_axes(plain, axis_data, axes, wanted)
    kernel, _ = compat.batch_jaxpr_axes(fast, axis_data, axes, of_fast)

    # A kernel batches all its results, also those that no batched operand reaches.
    def mixed(*arrays: Array) -> list[Array]:
        results = zip(wanted, *(jaxpr_as_fun(j)(*arrays) for j in (plain, kernel)), strict=True)
        return [p if axis is None else f for axis, p, f in results]

    if wanted != of_fast:
        params["on_plain"]("a result that is the same for the whole batch")
    fast = kernel if wanted == of_fast else jax.make_jaxpr(mixed)(*plain.in_avals)
    return bind(*operands, plain=plain, fast=fast, **params), wanted


def _jvp(operands: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    params["on_plain"]("its derivative, for which there is no kernel")
    # Only what is really differentiated is perturbed: a quantised side input must not raise.
    moving = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    jaxpr, moved = compat.jvp_jaxpr(params["plain"], moving, False)
    flat = jaxpr_as_fun(jaxpr)(*operands, *(t for t in tangents if not isinstance(t, ad.Zero)))
    results, found = flat[: len(moved)], iter(flat[len(moved) :])
    zeros = (ad.Zero(aval.to_tangent_aval()) for aval in params["plain"].out_avals)
    out_tangents = [next(found) if m else zero for m, zero in zip(moved, zeros, strict=True)]
    if params["insist"]:
        results = _instead_of(results, operands, **params)
    return results, out_tangents


def _instead_of(
    results: Sequence[Array], operands: Sequence[Array], *, plain: Any, fast: Any, **params: Any
) -> list[Array]:
    """What `fast` gives, transformed as `results` are. A `custom_vjp` among them counts once."""
    count, arrays = len(operands), (*operands, *results)
    plain = jax.make_jaxpr(lambda *xs: xs[count:])(*arrays)
    kernel = jax.make_jaxpr(lambda *xs: jaxpr_as_fun(fast)(*xs[:count]))(*arrays)
    return bind(*arrays, plain=plain, fast=kernel, **params)


def _transpose(cotangents: Sequence[Any], *operands: Any, plain: Any, **_: Any) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    live = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}

    def of_linear(values: dict[int, Array]) -> dict[int, Array]:
        results = jaxpr_as_fun(plain)(*(values.get(i, x) for i, x in enumerate(operands)))
        return {i: results[i] for i in live}

    found = jax.linear_transpose(of_linear, linear)(live)[0] if live else dict.fromkeys(linear)
    return [found.get(i) for i in range(len(operands))]


fused_call_p.def_impl(lambda *operands, fast, **_: jaxpr_as_fun(fast)(*operands))
fused_call_p.def_abstract_eval(lambda *_, plain, **__: plain.out_avals)
batching.fancy_primitive_batchers[fused_call_p] = _batch
ad.primitive_jvps[fused_call_p] = _jvp
ad.primitive_transposes[fused_call_p] = _transpose
compat.checkify_as(fused_call_p, "plain")
mlir.register_lowering(
    fused_call_p, lambda ctx, *operands, fast, **_: compat.lower_call(ctx, operands, fast)
)
