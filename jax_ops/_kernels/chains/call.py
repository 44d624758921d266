"""The call of a fused function. It holds the user's own jaxpr, and is compiled when it is lowered.

So each transformation does here what it does under `jax.jit`, and the kernels are chosen for what
finally runs: on its platform, with its batch, and without the results that nothing uses.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax import Array, lax
from jax.extend.core import Primitive, jaxpr_as_fun
from jax.interpreters import ad, batching, mlir

from jax_ops._kernels import compat
from jax_ops._kernels.chains import blocking, derivative, site, thresholds
from jax_ops._kernels.chains.compiler import Compiler, compiled
from jax_ops._kernels.chains.outline import Outline
from jax_ops._kernels.dispatch import bodies, devices
from jax_ops._kernels.ir import jaxprs

fused_call_p = Primitive(jaxprs.FUSED_CALL)
fused_call_p.multiple_results = True
compat.show_devices_to_lowering(fused_call_p)


def bind(jaxpr: Any, compiler: Compiler, *operands: Any) -> list[Array]:
    """The results of a closed jaxpr."""
    if compat.has_state(jaxpr):
        compiler.log.leave_to_xla("a ref, or another value that is no array")
        return jaxpr_as_fun(jaxpr)(*operands)
    if not (jaxpr.out_avals or jaxpr.effects):
        return []
    return fused_call_p.bind(*operands, call_jaxpr=jaxpr, compiler=compiler)


def _transformed(compiler: Compiler) -> Compiler:
    return replace(compiler, role=compiler.role or "forward")


def _batch(
    axis_data: Any, operands: Sequence[Array], axes: Any, call_jaxpr: Any, compiler: Compiler
) -> tuple[list[Array], Sequence[int | None]]:
    if all(axis is None for axis in axes) and not call_jaxpr.effects:
        return bind(call_jaxpr, compiler, *operands), [None] * len(call_jaxpr.out_avals)
    batched, result_axes = compat.batch_jaxpr2(call_jaxpr, axis_data, tuple(axes))
    return bind(batched, _transformed(compiler), *operands), result_axes


def _jvp(
    operands: Sequence[Array], tangents: Sequence[Any], call_jaxpr: Any, compiler: Compiler
) -> tuple[list[Array], list[Any]]:
    # Only what is really differentiated is perturbed: a quantised side input must not raise.
    moving = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    jvp, moved = compat.jvp_jaxpr(call_jaxpr, moving, False)
    before = compiler.role or "forward", derivative.arithmetic(call_jaxpr)
    given = (tangent for tangent, moves in zip(tangents, moving, strict=True) if moves)
    flat = bind(jvp, replace(compiler, role="tangents", before=before), *operands, *given)
    results, found = flat[: len(moved)], iter(flat[len(moved) :])
    zeros = (ad.Zero(aval.to_tangent_aval()) for aval in call_jaxpr.out_avals)
    return results, [next(found) if m else zero for m, zero in zip(moved, zeros, strict=True)]


def _forward(compiler: Compiler, jaxpr: Any) -> Compiler:
    """For the known part of a call. A custom rule may give it arithmetic of its own."""
    if not compiler.before:
        return compiler
    role, arithmetic = compiler.before
    by_rule = derivative.arithmetic(jaxpr) - arithmetic
    return replace(compiler, role="forward rule" if by_rule else role, before=None)


def _partial_eval(trace: Any, *tracers: Any, call_jaxpr: Any, compiler: Compiler) -> list[Any]:
    unknowns = tuple(not tracer.is_known() for tracer in tracers)
    options = compiler.implementation, bool(compiler.before), compiler.limit(call_jaxpr)
    split = derivative.split(call_jaxpr, unknowns, *options)
    compiler = replace(
        compiler,
        thresholds=compiler.thresholds or split.thresholds,
        is_compared=compiler.is_compared or split.is_compared,
    )
    known = [tracer.pval.get_known() for tracer in tracers if tracer.is_known()]
    results = bind(split.known, _forward(compiler, split.known), *known)
    available, later = [*known, *results], []
    if split.later.out_avals or split.later.effects:
        operands = [*(available[i] for i in split.saved), *(t for t in tracers if not t.is_known())]
        params = {"call_jaxpr": split.later, "compiler": replace(compiler, before=None)}
        later = trace.default_process_primitive(fused_call_p, operands, params)
    sources = iter(results), iter(later)
    return [next(sources[is_later]) for is_later in split.is_later]


def _under_remat(residuals: int, known: Any, staged: Any) -> tuple[dict[str, Any], ...]:
    compiler, forward = staged["compiler"], known["call_jaxpr"]
    if residuals and thresholds.are_saved(forward):
        later, outline = staged["call_jaxpr"], Outline(None, lowered=True)
        steps, _ = jaxprs.flatten(later, jaxprs.inputs_for(later))
        is_compared = compiler.is_compared or blocking.compares_arrays(steps, outline)
        compiler = replace(compiler, thresholds=True, is_compared=is_compared)
    return known | {"compiler": _forward(compiler, forward)}, staged | {"compiler": compiler}


def _transpose(
    cotangents: Sequence[Any], *operands: Any, call_jaxpr: Any, compiler: Compiler
) -> list[Any]:
    is_linear = tuple(map(ad.is_undefined_primal, operands))
    live = {i: x for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)}
    if not live:
        return [None] * len(operands)
    types = tuple((i, jax.typeof(x)) for i, x in live.items())
    jaxpr, is_zero = derivative.transposed(call_jaxpr, is_linear, types)
    known = (x for x in operands if not ad.is_undefined_primal(x))
    backward = replace(compiler, role="backward", before=None)
    found = zip(bind(jaxpr, backward, *known, *live.values()), is_zero, strict=True)
    results = (None if zero else x for x, zero in found)
    return [next(results) if own else None for own in is_linear]


def _for_checkify(call_jaxpr: Any, compiler: Compiler) -> Any:
    compiler.log.leave_to_xla("checkify, which takes the function as it was written")
    return call_jaxpr


def _as_one_call(body: Any, compiler: Compiler) -> Any:
    if not compat.open_jaxpr(body)[0].eqns or compat.has_state(compat.closed(body)):
        return body
    return compat.as_one_equation(
        body, fused_call_p, call_jaxpr=compat.closed(body), compiler=compiler
    )


def _lower(ctx: Any, *operands: Any, call_jaxpr: Any, compiler: Compiler) -> Any:
    own = site.of_module(ctx, "body") if compiler.is_body else site.of_call(ctx, operands)
    fast = compiled(call_jaxpr, compiler, own, _as_one_call)
    return compat.lower_call(ctx, operands, fast or call_jaxpr)


def _lower_as_written(ctx: Any, *operands: Any, call_jaxpr: Any, compiler: Compiler) -> Any:
    compiler.log.leave_to_xla("the body of a scatter or a reduction, which takes no kernel")
    return compat.lower_call(ctx, operands, call_jaxpr)


def _lower_loop(usual: Any, ctx: Any, *operands: Any, body_jaxpr: Any, **params: Any) -> Any:
    """JAX lowers a scan as this loop too. A body that calls a fused function is compiled whole.

    A call alone cannot tell what the loop carries, what is invariant, or who its neighbours are.
    """
    calls = (e for e in jaxprs.equations_in(body_jaxpr) if e.primitive is fused_call_p)
    is_fused = any(call.params["compiler"].implementation is None for call in calls)
    if is_fused and not compat.has_other_lowering(ctx, fused_call_p):
        constants, count = params["body_nconsts"], len(body_jaxpr.out_avals)
        # With a batch of conditions, the old values are needed after the body.
        is_batched = params["cond_jaxpr"].out_avals[0].shape
        homes = () if is_batched else tuple((i, constants + i) for i in range(count))
        own = site.of_module(ctx, "loop", homes=homes, invariant=constants)
        body_jaxpr = compiled(body_jaxpr, None, own, _as_one_call) or body_jaxpr
    return usual(ctx, *operands, body_jaxpr=body_jaxpr, **params)


_jitted_bind = jax.jit(bind, static_argnums=(0, 1))


@fused_call_p.def_impl
def _run_eagerly(*operands: Array, call_jaxpr: Any, compiler: Compiler) -> list[Array]:
    if compat.seeks_culprit():
        return jaxpr_as_fun(call_jaxpr)(*operands)
    if not compat.jit_is_off():
        return _jitted_bind(call_jaxpr, compiler, *operands)
    own = site.Site(devices.default_platform(), is_exported=False, is_sharded=True, tuned=False)
    return jaxpr_as_fun(compiled(call_jaxpr, compiler, own, _as_one_call) or call_jaxpr)(*operands)


fused_call_p.is_high = lambda *_, call_jaxpr, **__: call_jaxpr.is_high  # type: ignore
fused_call_p.to_lojax = lambda *operands, call_jaxpr, compiler: bind(  # type: ignore
    compat.without_hijax(call_jaxpr), compiler, *operands
)
fused_call_p.def_effectful_abstract_eval(
    lambda *_, call_jaxpr, **__: (call_jaxpr.out_avals, call_jaxpr.effects)
)
batching.fancy_primitive_batchers[fused_call_p] = _batch
ad.primitive_jvps[fused_call_p] = _jvp
ad.primitive_transposes[fused_call_p] = _transpose
compat.as_a_call(fused_call_p, _partial_eval, _under_remat)
compat.checkify_as(fused_call_p, _for_checkify)
# A cached rule would see stand-ins for its operands, and not the program's arguments.
mlir.register_lowering(fused_call_p, _lower, cacheable=False)
bodies.lower_inside_as(fused_call_p, _lower_as_written)
compat.wrap_lowering(lax.while_p, _lower_loop)
