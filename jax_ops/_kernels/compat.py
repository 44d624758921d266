"""Everything that differs between JAX versions, and the only imports from `jax._src`."""

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import jax
from jax._src import checkify, config, source_info_util
from jax._src import effects as effect_types
from jax._src.ad_util import zeros_like_aval as zeros_like_aval
from jax._src.core import InternalMutableArrayEffect, NamedAxisEffect, trace_ctx, trace_state_clean
from jax._src.dispatch import prim_requires_devices_during_lowering
from jax._src.interpreters import mlir
from jax._src.interpreters import partial_eval as pe
from jax._src.interpreters.ad import jvp_jaxpr as jvp_jaxpr
from jax._src.interpreters.batching import BatchTrace
from jax._src.interpreters.batching import batch_jaxpr2 as batch_jaxpr2
from jax._src.interpreters.mlir import core_call_lowering
from jax._src.interpreters.mlir import full_like_aval as full_like_aval
from jax._src.interpreters.mlir import iota as iota
from jax._src.interpreters.partial_eval import (
    partial_eval_jaxpr_nounits as partial_eval_jaxpr_nounits,
)
from jax._src.lib import _jax
from jax._src.util import weakref_lru_cache as weakref_lru_cache
from jax.extend.core import Jaxpr, Primitive, Var, new_jaxpr_eqn
from jaxlib.mlir import ir

HAS_MOSAIC_GPU = jax.__version_info__ >= (0, 11, 2)
# XLA segfaults on `(w[..., None, None, None, None] * t).sum(2)` with this many axes or more.
RANK_OF_CRASHING_SUMS = 7 if jax.__version_info__ < (0, 11) else math.inf
# The `inline` with which a jitted function leaves its equations in its caller's jaxpr.
INLINE_WHEN_TRACED = getattr(getattr(jax, "Inline", None), "JAX_EARLY", True)
# The parameter that holds the body of the primitive `eval_jaxpr`.
EVALUATED = "call_jaxpr" if jax.__version_info__ >= (0, 11) else "jaxpr"


def show_devices_to_lowering(primitive: Primitive) -> None:
    """Let the primitive's lowering rule call `custom_partitioning`, which needs real devices."""
    prim_requires_devices_during_lowering.add(primitive)


def checkify_as(primitive: Primitive, body: Callable[..., Any]) -> None:
    """Have `checkify` replace the primitive by the closed jaxpr that `body` finds in its params."""

    def rule(*args: Any, **params: Any) -> Any:
        jaxpr = body(**params)
        split = len(args) - len(jaxpr.in_avals)
        *context, error, enabled = args[:split]  # jax 0.10.2 has no context
        arguments = *context, jaxpr, enabled, error, *args[split:]
        return checkify.checkify_jaxpr(*arguments)

    checkify.error_checks[primitive] = rule


@contextlib.contextmanager
def in_place_of(equation: Any, stack: Any) -> Iterator[None]:
    """What is bound inside gets the names and the context of an equation, and this stack."""
    names = source_info_util.current_name_stack() + equation.source_info.name_stack
    with source_info_util.user_context(stack, name_stack=names), equation.ctx.manager:
        yield


def bind_again(equation: Any, operands: Any, stack: Any) -> list[Any]:
    """One equation of a jaxpr on other operands, as `eval_jaxpr` would run it."""
    primitive = equation.primitive
    with in_place_of(equation, stack):
        results = primitive.bind(*operands, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def as_a_call(
    primitive: Primitive, split: Callable[..., Any], under_remat: Callable[..., Any]
) -> None:
    """Give the primitive JAX's own rules for a call of the closed jaxpr in its `call_jaxpr`.

    `split` is its rule of partial evaluation. `under_remat` takes how many values a checkpoint
    saves, and the parameters of the part that runs at once and of the repeated one. It gives both.
    """
    pe.dce_rules[primitive] = pe.dce_jaxpr_closed_call_rule
    pe.custom_partial_eval_rules[primitive] = split
    pe.partial_eval_jaxpr_custom_rules[primitive] = functools.partial(
        pe.closed_call_partial_eval_custom_rule, "call_jaxpr", lambda *xs: under_remat(*xs[-3:])
    )


def acts(effects: Iterable[Any]) -> bool:
    """Whether any of these is a side effect. JAX also lists the use of a named axis."""
    return any(not isinstance(effect, NamedAxisEffect) for effect in effects)


def has_state(jaxpr: Any) -> bool:
    """Whether a closed jaxpr uses refs, or takes or gives anything else that is no array."""
    kinds = effect_types.JaxprInputEffect, InternalMutableArrayEffect
    own = open_jaxpr(jaxpr)[0]
    avals = (x.aval for x in (*own.constvars, *own.invars, *own.outvars))
    return any(isinstance(effect, kinds) for effect in jaxpr.effects) or not all(
        isinstance(aval, jax.core.ShapedArray) for aval in avals
    )


def without_hijax(jaxpr: Any) -> Any:
    """A closed jaxpr of arrays, with primitives such as that of `jax_remat3` spelt out."""
    return pe.lower_jaxpr2(jaxpr)


def closed(jaxpr: Any) -> Any:
    return jaxpr if hasattr(jaxpr, "consts") else pe.close_jaxpr(jaxpr)


def as_one_equation(jaxpr: Any, primitive: Primitive, **params: Any) -> Any:
    """A jaxpr like this one, closed or not, that only binds a primitive to all its arguments.

    Tracing would need the mesh and the named axes of the place where it runs.
    """
    own = open_jaxpr(jaxpr)[0]
    inputs, outputs = ([Var(x.aval) for x in xs] for xs in (own.invars, own.outvars))
    first = own.eqns[0]
    only = new_jaxpr_eqn(
        inputs, outputs, primitive, params, own.effects, first.source_info, first.ctx
    )
    new = Jaxpr((), inputs, outputs, [only], own.effects, own.debug_info)
    return closed(new) if hasattr(jaxpr, "consts") else new


def argument_of_program(value: Any) -> Any:
    """The attributes of the argument of the whole program that an MLIR value is, or None."""
    if not isinstance(value.owner, ir.Block) or not _is_main(function := value.owner.owner):
        return None
    if "arg_attrs" not in function.attributes:
        return {}
    each: Any = function.attributes["arg_attrs"]
    return {entry.name: entry.attr for entry in each[ir.BlockArgument(value).arg_number]}


def program_results() -> list[Any] | None:
    """The MLIR types of the whole program's results, if its own body is being lowered."""
    function = ir.InsertionPoint.current.block.owner
    return list(function.attributes["function_type"].value.results) if _is_main(function) else None


def _is_main(operation: Any) -> bool:
    return "sym_name" in operation.attributes and operation.attributes["sym_name"].value == "main"


def lower_call(ctx: Any, operands: Any, jaxpr: Any) -> Any:
    """Lower a closed jaxpr as it stands. `mlir.lower_fun` would trace it again."""
    return core_call_lowering(ctx, *operands, name="fuse", call_jaxpr=jaxpr)


def wrap_lowering(primitive: Primitive, wrapper: Callable[..., Any]) -> None:
    """Have one of JAX's primitives lowered by `wrapper`, which first takes JAX's own rule."""
    for rules in (mlir._lowerings, *mlir._platform_specific_lowerings.values()):
        if entry := rules.get(primitive):
            rules[primitive] = replace(entry, rule=functools.partial(wrapper, entry.rule))


def with_lowering(ctx: Any, primitive: Primitive, rule: Callable[..., Any]) -> Any:
    """A context that has another rule for a primitive, and so shares no cached lowering."""
    module = ctx.module_context
    rules = (primitive, rule), *(module.lowering_parameters.override_lowering_rules or ())
    parameters = replace(module.lowering_parameters, override_lowering_rules=rules)
    caches: dict[str, Any] = {"lowering_cache": {}, "cached_primitive_lowerings": {}}
    return ctx.replace(module_context=module.replace(lowering_parameters=parameters, **caches))


def has_other_lowering(ctx: Any, primitive: Primitive) -> bool:
    """Whether a context comes from `with_lowering` for this primitive."""
    return primitive in dict(ctx.module_context.lowering_parameters.override_lowering_rules or ())


def expanded(equation: Any) -> Any:
    """The closed jaxpr that a `call_hi_primitive` stands for, as `jax_remat3` makes them."""
    run = functools.partial(equation.primitive.to_lojax, **equation.params)
    return jax.make_jaxpr(lambda *xs: run(*xs))(*(atom.aval for atom in equation.invars))


def register_on_cpu(handlers: dict[str, Any], types: dict[str, Any]) -> None:
    """Register FFI handlers at once, or raise.

    `jax.ffi` waits for the CPU back end to start, which a refused handler then keeps from starting.
    """
    for name, description in types.items():
        _jax.register_custom_type(name, description)
    for name, handler in handlers.items():
        _jax.register_custom_call_target(name, handler, "cpu", 1)


def is_asked_by_matmul() -> bool:
    """Whether the `__jax_array__` that calls this was called by the `@` of a JAX array.

    That operator converts its other operand first, and only then may leave the product to it.
    """
    return sys._getframe(2).f_code.co_name == "_operator_matmul"


def without_dead_code(jaxpr: Any) -> Any:
    """A closed jaxpr with the same arguments and results, and only the equations that they need."""
    inner, constants = without_constants(jaxpr)
    live, _ = pe.dce_jaxpr(inner, [True] * len(inner.outvars), instantiate=True)
    run = functools.partial(jax.core.eval_jaxpr, live, (), *constants)
    return jax.make_jaxpr(run)(*jaxpr.in_avals)


def is_sharding_error(error: Exception) -> bool:
    """Whether an explicit mesh refused some shardings. JAX does not export these classes."""
    return type(error).__name__ in ("ShardingTypeError", "DuplicateSpecError")


def constants_and_carry(params: Any) -> tuple[int, int]:
    """How many of each a scan with these parameters has."""
    if "ft_in" not in params:
        return params["num_consts"], params["num_carry"]
    constants, carry, _ = params["ft_in"].unpack()
    return len(constants), len(carry)


def without_constants(jaxpr: Any) -> tuple[Any, list[Any]]:
    """A closed jaxpr as an open one whose first arguments are its constants, and those."""
    inner, constants = open_jaxpr(jaxpr)
    return pe.convert_constvars_jaxpr(inner), constants


def runs_at_once() -> bool:
    """Whether a jitted function that is called now is compiled and run, under no transformation."""
    return trace_state_clean() and not (jit_is_off() or _debugs())


def jit_is_off() -> bool:
    return config.disable_jit.value


def seeks_culprit() -> bool:
    """Whether JAX may be running a function again step by step, to name what made a NaN."""
    return trace_state_clean() and _debugs()


def _debugs() -> bool:
    return jax.debug_nans.value or jax.debug_infs.value


def enclosing_vmaps() -> int:
    """How many vmaps are being traced around this call, also beyond a jit or a scan."""
    trace, count = trace_ctx.trace, 0
    while trace is not None:
        trace, count = getattr(trace, "parent_trace", None), count + isinstance(trace, BatchTrace)
    return count


def open_jaxpr(jaxpr: Any) -> tuple[Any, list[Any]]:
    """A jaxpr and its constants, whether or not this JAX wraps them in a `ClosedJaxpr`."""
    return getattr(jaxpr, "jaxpr", jaxpr), list(getattr(jaxpr, "consts", ()))


def load_in_layout(ref: Any, layout: Any) -> Any:
    """Load in a Mosaic GPU kernel. On jax 0.10.2, which runs none, `load` has another signature."""
    from jax.experimental.pallas import mosaic_gpu as plgpu  # importing Pallas is slow

    return plgpu.load(ref, layout=layout, optimized=False)  # type: ignore[call-arg, unused-ignore]


def store_to_global(ref: Any, values: Any) -> None:
    """Store from a Mosaic GPU kernel. On jax 0.12.1 `ref[...] =` rejects less than full sectors."""
    from jax.experimental.pallas import mosaic_gpu as plgpu  # importing Pallas is slow

    if hasattr(plgpu, "store") and values.shape:
        plgpu.store(ref, values, optimized=False)
    else:
        ref[...] = values
