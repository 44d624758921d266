"""The primitives that run other jaxprs, made again so that views reach their bodies."""

import functools
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jax_ops._kernels import compat
from jax_ops._kernels.chains import call as fused
from jax_ops._kernels.ir import jaxprs, source
from jax_ops._ops.weights import meshes, moves
from jax_ops._ops.weights.view import View

if TYPE_CHECKING:
    from jax_ops._ops.weights.walk import Walk


def _in_floats(walk: "Walk", equation: Any, body: Any, operands: Sequence[Any]) -> list[Array]:
    reason = f"it is a result of {equation.primitive.name}"
    return [walk.floats(x, reason, equation) for x in walk.run(body, operands)]


def _inline(walk: "Walk", equation: Any, *operands: Any) -> list[Any]:
    return walk.run(jaxprs.body_of(equation), operands)


@compat.weakref_lru_cache
def _shared(body: Any, walk: "Walk", run: Callable[..., Any], options: Any) -> Any:
    """One jitted function for all the calls of a body, so that layers are compiled once."""
    held = weakref.ref(body)

    def call(*operands: Any) -> Any:
        return run(walk, held(), options, operands)

    call.__name__ = compat.open_jaxpr(body)[0].debug_info.func_name
    return call


def _as_jitted(walk: "Walk", body: Any, is_placed: Sequence[bool], operands: Any) -> Any:
    pairs = zip(walk.run(body, operands), is_placed, strict=True)
    return tuple(walk.floats(x, "it has an out_sharding") if own else x for x, own in pairs)


def _jit(walk: "Walk", equation: Any, *operands: Any) -> Sequence[Any]:
    params = equation.params
    before, after = (
        tuple(s if isinstance(s, jax.sharding.Sharding) else None for s in params[key])
        for key in ("in_shardings", "out_shardings")
    )
    is_placed, body = tuple(s is not None for s in after), params["jaxpr"]
    is_users = source.is_users(compat.open_jaxpr(body)[0].debug_info.func_filename)
    if walk.watches or not (is_users or any(is_placed)):
        return _as_jitted(walk, body, is_placed, operands)
    is_array = [not isinstance(x, View) for x in operands]
    return jax.jit(
        _shared(body, walk, _as_jitted, is_placed),
        in_shardings=tuple(s if own else None for s, own in zip(before, is_array, strict=True)),
        out_shardings=after,
        donate_argnums=np.flatnonzero(np.logical_and(params["donated_invars"], is_array)).tolist(),
        compiler_options=dict(params["compiler_options_kvs"]),
    )(*operands)


def _traced(run: Callable[..., Any], operands: Any) -> tuple[Any, list[Any], Any]:
    """The closed jaxpr of a function of these pytrees, its arguments and its results' tree."""
    jaxpr, results = jax.make_jaxpr(run, return_shape=True)(operands)
    return jaxpr, jax.tree.leaves(operands), jax.tree.structure(results)


def _as_fused(walk: "Walk", body: Any, compiler: Any, operands: Any) -> Any:
    jaxpr, leaves, results = _traced(functools.partial(walk.run, body), operands)
    return results.unflatten(fused.bind(jaxpr, compiler, *leaves))


def _fused(walk: "Walk", equation: Any, *operands: Any) -> list[Any] | str:
    body, compiler = equation.params["call_jaxpr"], equation.params["compiler"]
    if compiler.implementation:
        return f"a fused function with implementation={compiler.implementation!r}"
    if walk.watches:
        return walk.run(body, operands)
    call = _shared(body, walk, _as_fused, compiler)
    return jax.jit(call, inline=compat.INLINE_WHEN_TRACED)(*operands)


def _opened(walk: "Walk", equation: Any, body: Any, operands: Any) -> tuple[Any, list[Any]]:
    """A body with no constants for the leaves of these operands, and its arguments."""
    jaxpr, leaves, _ = _traced(functools.partial(_in_floats, walk, equation, body), operands)
    jaxpr, constants = compat.without_constants(jaxpr)
    return jaxpr, [*constants, *leaves]


def _remat(walk: "Walk", equation: Any, *operands: Any) -> list[Any]:
    if walk.watches:
        return _inline(walk, equation, *operands)
    jaxpr, arguments = _opened(walk, equation, equation.params["jaxpr"], operands)
    changed = {"jaxpr": jaxpr, "prevent_cse": bool(np.any(equation.params["prevent_cse"]))}
    return equation.primitive.bind(*arguments, **equation.params | changed)


def _carried(walk: "Walk", equation: Any, carry: Sequence[Any]) -> list[Any]:
    """JAX has already made constants of what a loop hands on unchanged."""
    return [walk.floats(x, "a loop changes it", equation) for x in carry]


def _while(walk: "Walk", equation: Any, *operands: Any) -> list[Any]:
    params = equation.params
    first, second = np.cumsum([params["cond_nconsts"], params["body_nconsts"]])
    carry, changed, constants = _carried(walk, equation, operands[second:]), dict[str, Any](), []
    for part, own in (("cond", operands[:first]), ("body", operands[first:second])):
        types = [var.aval for var in compat.open_jaxpr(params[f"{part}_jaxpr"])[0].invars]
        given = [*own, *types[len(own) :]]
        jaxpr, arguments = _opened(walk, equation, params[f"{part}_jaxpr"], given)
        count = len(arguments) - len(carry)
        changed |= {f"{part}_jaxpr": compat.closed(jaxpr), f"{part}_nconsts": count}
        constants += arguments[:count]
    return equation.primitive.bind(*constants, *carry, **params | changed)


def _scan(walk: "Walk", equation: Any, *operands: Any) -> list[Any]:
    params, body = equation.params, equation.params["jaxpr"]
    first, second = np.cumsum(compat.constants_and_carry(params))
    stacks, types = operands[second:], body.in_avals[second:]

    def step(carry: list[Any], sliced: Any) -> tuple[list[Any], list[Any]]:
        position, arrays = sliced
        elements = [
            replace(meshes.automatically(aval, moves.element, stack, position), aval=aval)
            if isinstance(stack, View)
            else array
            for stack, array, aval in zip(stacks, arrays, types, strict=True)
        ]
        results = _in_floats(walk, equation, body, [*operands[:first], *carry, *elements])
        return results[: len(carry)], results[len(carry) :]

    arrays = [None if isinstance(x, View) else x for x in stacks]
    carry, stacked = lax.scan(
        step,
        _carried(walk, equation, operands[first:second]),
        (lax.iota(np.int32, params["length"]), arrays),
        reverse=params["reverse"],
        unroll=params["unroll"],
    )
    return [*carry, *stacked]


def _cond(walk: "Walk", equation: Any, index: Array, *operands: Any) -> list[Any] | None:
    if equation.params.get("branches_platforms"):
        return None
    bodies = equation.params["branches"]
    return lax.switch(
        index, [functools.partial(_in_floats, walk, equation, body, operands) for body in bodies]
    )


def _shard_map(walk: "Walk", equation: Any, *operands: Any) -> Sequence[Any] | None:
    params, body = equation.params, equation.params["jaxpr"]
    if any(isinstance(x, View) and x.fill for x in operands):
        return None
    views = {i: x for i, x in enumerate(operands) if isinstance(x, View)}
    arrays, specs = list(operands), list(params["in_specs"])
    for i, view in views.items():

        def split(view: View, spec: Any = specs[i]) -> Any:
            return meshes.split(view.settled().array, params["mesh"], spec)

        array = meshes.automatically(view.aval, split, view)
        arrays[i] = meshes.placed(array, view.aval.sharding.mesh, specs[i])
        specs[i] = meshes.specs_of(array, specs[i])

    def on_shard(*shards: Any) -> tuple[Array, ...]:
        given = [
            views[i].of_array(x, body.invars[i].aval) if i in views else x
            for i, x in enumerate(shards)
        ]
        return tuple(_in_floats(walk, equation, body, given))

    return jax.shard_map(
        on_shard,
        mesh=params["mesh"],
        in_specs=tuple(specs),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(*arrays)


def _custom_derivative(walk: "Walk", equation: Any, *operands: Any) -> list[Any] | None:
    """The value comes from the codes. The user's rule for the derivative takes floats."""
    if not all(isinstance(var.aval, jax.core.ShapedArray) for var in equation.invars):
        return None
    if walk.watches:
        return _in_floats(walk, equation, jaxprs.body_of(equation), operands)

    @jax.custom_jvp
    def call(*operands: Any) -> list[Array]:
        return _in_floats(walk, equation, jaxprs.body_of(equation), operands)

    @functools.partial(call.defjvp, symbolic_zeros=True)
    def derivative(primals: Any, tangents: Any) -> Any:
        leaves, structure = jax.tree.flatten(primals)
        dots = enumerate(jax.tree.leaves(tangents))
        moving = {i: dot for i, dot in dots if not isinstance(dot, SymbolicZero)}

        def as_written(own: dict[int, Array]) -> list[Array]:
            given = jax.tree.unflatten(structure, [own.get(i, x) for i, x in enumerate(leaves)])
            arrays = [walk.floats(x, "a custom derivative takes floats") for x in given]
            return compat.bind_again(equation, arrays, equation.source_info.traceback)

        return jax.jvp(as_written, ({i: leaves[i] for i in moving},), (moving,))

    return call(*operands)


RULES: dict[str, Any] = {
    "jit": _jit,
    jaxprs.FUSED_CALL: _fused,
    **dict.fromkeys(("closed_call", "eval_jaxpr"), _inline),
    **dict.fromkeys(("remat2", "checkpoint"), _remat),
    **dict.fromkeys(("custom_jvp_call", "custom_vjp_call", jaxprs.HI_CALL), _custom_derivative),
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "shard_map": _shard_map,
}
