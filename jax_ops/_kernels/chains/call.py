"""A call that runs one jaxpr and is transformed as another, which gives the same results.

`fast` holds kernels. `plain` is the user's function, with its custom derivatives and its checks,
so each transformation does here what it does under `jax.jit`. What it makes of `plain` is a chain
again, which `recompile` gives kernels of its own.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
from jax import Array
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jax_ops._kernels import compat
from jax_ops._kernels.chains import derivative
from jax_ops._kernels.dispatch.job import Backend
from jax_ops._kernels.ir.jaxprs import FUSED_CALL
from jax_ops._kernels.jobs.fusion import Role

fused_call_p = Primitive(FUSED_CALL)
fused_call_p.multiple_results = True


class Recompile(Protocol):
    def __call__(self, jaxpr: Any, *operands: Array, role: Role | None = None) -> list[Array]:
        """The results of a closed jaxpr, as a fused call that keeps its role or has this one."""

    def lowered(self) -> None:
        """Learn that a call which it made is a part of a program."""

    def bypassed(self, transformation: str) -> None:
        """Learn that a transformation has dropped such a call's kernels."""


def bind(
    *operands: Array, plain: Any, fast: Any, implementation: Backend | None, recompile: Recompile
) -> list[Array]:
    """The results of two closed jaxprs of the same types."""
    params = {
        "plain": plain,
        "fast": fast,
        "implementation": implementation,
        "recompile": recompile,
    }
    return fused_call_p.bind(*operands, **params)


def _batch(
    axis_data: Any, operands: Sequence[Array], axes: Any, **params: Any
) -> tuple[list[Array], Sequence[int | None]]:
    if all(axis is None for axis in axes):
        results = bind(*operands, **params)
        return results, [None] * len(results)
    batched, result_axes = compat.batch_jaxpr2(params["plain"], axis_data, tuple(axes))
    return params["recompile"](batched, *operands), result_axes


def _jvp(
    operands: Sequence[Array],
    tangents: Sequence[Any],
    *,
    plain: Any,
    implementation: Backend | None,
    recompile: Recompile,
    **_: Any,
) -> tuple[list[Array], list[Any]]:
    """Two calls, of which only the second takes tangents. So reverse mode stages that one whole."""
    # Only what is really differentiated is perturbed: a quantised side input must not raise.
    moving = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    split = derivative.split(plain, moving, implementation)
    forward = recompile(split.forward, *operands, role="forward rule" if split.by_rule else None)
    known = [*operands, *forward]
    arguments = *(known[i] for i in split.saved), *(t for t in tangents if type(t) is not ad.Zero)
    linear = recompile(split.linear, *arguments, role="tangents") if split.linear.out_avals else []
    sources = iter(forward), iter(linear)
    flat = [next(sources[is_linear]) for is_linear in split.is_linear]
    results, found = flat[: len(split.moved)], iter(flat[len(split.moved) :])
    zeros = (ad.Zero(aval.to_tangent_aval()) for aval in plain.out_avals)
    return results, [next(found) if m else zero for m, zero in zip(split.moved, zeros, strict=True)]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, plain: Any, recompile: Recompile, **_: Any
) -> list[Any]:
    linear = {i: x.aval for i, x in enumerate(operands) if ad.is_undefined_primal(x)}
    known = {i: x for i, x in enumerate(operands) if i not in linear}
    live = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}
    if not live:
        return [None] * len(operands)

    def transposed(known: dict[int, Array], live: dict[int, Array]) -> dict[int, Array]:
        def of_linear(values: dict[int, Array]) -> dict[int, Array]:
            results = jaxpr_as_fun(plain)(*(x for _, x in sorted((known | values).items())))
            return {i: results[i] for i in live}

        return jax.linear_transpose(of_linear, linear)(live)[0]

    jaxpr = jax.make_jaxpr(transposed)(known, live)
    results = recompile(jaxpr, *known.values(), *live.values(), role="backward")
    found = dict(zip(linear, results, strict=True))
    return [found.get(i) for i in range(len(operands))]


def _for_checkify(plain: Any, recompile: Recompile, **_: Any) -> Any:
    recompile.bypassed("checkify")
    return plain


def _lower(ctx: Any, *operands: Any, fast: Any, recompile: Recompile, **_: Any) -> Any:
    recompile.lowered()
    return compat.lower_call(ctx, operands, fast)


@fused_call_p.def_impl
def _run_eagerly(*operands: Array, plain: Any, fast: Any, **_: Any) -> list[Array]:
    return jaxpr_as_fun(plain if compat.seeks_culprit() else fast)(*operands)


fused_call_p.to_lojax = lambda *operands, fast, **_: jaxpr_as_fun(fast)(*operands)  # type: ignore
fused_call_p.def_abstract_eval(lambda *_, plain, **__: plain.out_avals)
batching.fancy_primitive_batchers[fused_call_p] = _batch
ad.primitive_jvps[fused_call_p] = _jvp
ad.primitive_transposes[fused_call_p] = _transpose
compat.checkify_as(fused_call_p, _for_checkify)
mlir.register_lowering(fused_call_p, _lower)
